"""New classes beside a label-free learner."""

import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_adapters import AdapterError, Teachable, adapt, load_model, taught_examples, usefulness
from stream_adapters.teaching import examples
from stream_adapters.teaching.templates import Templates, standardised
from support import PLAIN, QUICKER, RESNET20, cifar, frames, needs_shared, same, tiny_net


def make(method="auto", net=None, **keywords):
    return adapt(net or tiny_net(), method, **PLAIN, **QUICKER.get(method, {}), **{"teach": True} | keywords)


def coloured(colour, count=5, seed=0):
    return frames(count, seed) // 16 + torch.tensor(colour, dtype=torch.uint8).view(1, 3, 1, 1)


RED, BLUE = (235, 0, 0), (0, 0, 235)


@pytest.mark.parametrize("method", ["auto", "tent", "lame", "vinil"])
def test_the_wrapped_learner_is_not_disturbed(method):
    taught, plain = make(method, guard=True), make(method, guard=True, teach=False)
    for seed in range(2):
        images = frames(40, seed)
        assert same(vars(taught.step(images, [seed] * 40)), vars(plain.step(images)))
    taught.teach(coloured(RED), ["red"] * 5)
    output, pending = taught.infer(images := frames(40, 5))
    taught.learn(pending, ["blue"] * 3 + [None] * 37)
    expected = plain.step(images)
    assert torch.equal(output.logits[:, :5], expected.logits)
    assert same(vars(Teachable.own(pending)), vars(expected))
    assert same(taught.learner.state_dict(), plain.state_dict())


def test_a_new_name_is_a_class_at_once():
    learner = make()
    assert learner.teach(torch.cat([coloured(RED), coloured(BLUE)]), ["red"] * 5 + ["blue"] * 5) == 1
    assert learner.class_names == [*"01234", "red", "blue"] and learner.taught == {"red": 5, "blue": 5}
    images = torch.cat([coloured(BLUE, 3, 1), coloured(RED, 3, 1)])
    for out in (learner.predict(images), learner.glance(images), learner.step(images)):
        assert out.classes.tolist() == [6, 6, 6, 5, 5, 5]
        torch.testing.assert_close(out.probs, out.logits.softmax(1))
    assert torch.equal(out.smoothed, out.classes)


def test_a_class_that_fills_the_stream_is_not_taken_for_its_background():
    learner = make("frozen")
    learner.step(coloured(RED, 128, 1))
    learner.teach(coloured(RED), ["red"] * 5)
    assert all((learner.step(coloured(RED, 64, seed)).classes == 5).all() for seed in range(2, 5))


@pytest.mark.parametrize("share", [0, 0.1, 0.5])
def test_the_threshold_parts_a_class_from_lookalikes_whatever_its_share_of_the_stream(share):
    generator = torch.Generator().manual_seed(0)
    scene, product, *own = torch.randn(12, 256, generator=generator)

    def draw(centre, count):
        return standardised(centre + 0.5 * torch.randn(count, 256, generator=generator))

    new, old = draw(scene + product, 405), draw(scene, 800)
    templates = Templates(standardised(torch.stack(own)), new[:0], [new[:5]], torch.ones(1, 5))
    threshold = templates.thresholds(
        torch.cat([new[5 : 5 + int(400 * share)], old[: int(400 - 400 * share)]])
    )
    new, old = (templates.likeness(part) - templates.rival(part) for part in (new[205:], old[400:]))
    assert (old > templates.least_margin).all()
    assert (old > threshold).float().mean() <= 0.01 and (new > threshold).float().mean() > 0.95


def test_naming_a_claimed_frame_as_an_own_class_corrects_it():
    learner, others = make("frozen"), coloured((170, 60, 60), 8, 1)
    learner.step(coloured(RED, 32, 2))
    learner.teach(coloured(RED), ["red"] * 5)
    assert (learner.predict(others).classes == 5).all()
    assert learner.teach(others[:2], [0, 0]) == 1
    assert not (learner.predict(others).classes == 5).any()


def test_a_forgotten_class_keeps_its_id_and_is_never_answered():
    learner = make()
    learner.teach(torch.cat([coloured(RED), coloured(BLUE)]), ["rde"] * 5 + ["blue"] * 5)
    with pytest.raises(AdapterError, match="Did you mean 'rde'"):
        learner.forget("rdee")
    learner.forget("rde")
    assert learner.predict(coloured(RED)).probs[:, 5].max() < 1e-9 and learner.taught == {"blue": 5}
    assert (learner.predict(coloured(BLUE, seed=1)).classes == 6).all()
    learner.forget("blue")
    assert learner.step(frames(40)).probs.shape == (40, 7)


def test_an_image_is_kept_once_under_its_last_name():
    learner, images = make(), coloured(RED)
    learner.teach(images, ["rde"] * 5)
    assert learner.teach(images, ["rde"] * 5) == 0
    assert learner.teach(images, ["red"] * 4 + [0]) == 1 and learner.taught == {"red": 4}


@pytest.mark.parametrize(("labels", "message"), [(["a", 7], "no class 7"), (["a", " "], "no name")])
def test_a_bad_label_changes_nothing(labels, message):
    learner = make()
    with pytest.raises(AdapterError, match=message):
        learner.step(frames(2), labels)
    assert same(learner.state_dict(), make().state_dict())


def test_examples_stay_within_their_limits_and_keep_the_unusual(monkeypatch):
    learner, odd = make("frozen"), coloured(BLUE, 1)
    learner.teach(torch.cat([odd, coloured(RED, 99)]), ["thing"] * 100)
    assert learner.taught == {"thing": 32} and torch.equal(learner.examples()[0][:1], odd)
    monkeypatch.setattr(examples, "MEGABYTES", 6 * odd.numel() / 2**20)
    learner.teach(frames(2), ["small"] * 2)
    assert learner.taught == {"thing": 4, "small": 2}
    before = learner.state_dict()
    with pytest.raises(AdapterError, match="7 classes do not fit"):
        learner.teach(frames(5, 1), list("abcde"))
    assert same(learner.state_dict(), before)


def test_classes_move_to_another_model_and_size():
    learner, other = make(), make(net=tiny_net(classes=3, seed=1), size=16)
    assert taught_examples(learner.state_dict()) is None is taught_examples(learner.learner.state_dict())
    learner.teach(torch.cat([coloured(RED), coloured(BLUE), coloured(RED, 1, 7)]), [*"rrrrrbbbbbr"])
    assert same(taught_examples(learner.state_dict()), learner.examples())
    other.teach(*learner.examples())
    assert other.taught == {"r": 6, "b": 5} and (other.predict(coloured(BLUE, seed=2)).classes == 4).all()


def test_keys_follow_a_moving_backbone_and_a_rollback():
    learner = make("vinil", guard=True, lr=0.05)
    learner.teach(coloured(RED), ["red"] * 5)
    first = learner.embed(coloured(RED))
    for seed in range(4):
        learner.step(frames(64, seed))
    keys = learner.state_dict()["taught"]["keys"]
    torch.testing.assert_close(keys, learner.embed(coloured(RED)))
    assert not torch.allclose(keys, first, atol=0.05)
    learner.model.parameters[0].data.fill_(torch.nan)
    learner.step(frames(64, 9))
    assert learner.learner.counts["non_finite"]
    torch.testing.assert_close(learner.state_dict()["taught"]["keys"], first)
    assert (learner.predict(coloured(RED, seed=1)).classes == 5).all()


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(
    method=st.sampled_from(["auto", "tent"]),
    script=st.lists(
        st.tuples(st.integers(1, 50), st.sampled_from([None, 1, "a", "b"])), min_size=2, max_size=6
    ),
)
def test_resumed_equals_uninterrupted_and_reset_equals_fresh(method, script):
    def play(learner, steps):
        return [vars(learner.step(frames(n, n), [name] + [None] * (n - 1))) for n, name in steps]

    original, resumed, file = make(method, guard=True), make(method, guard=True), io.BytesIO()
    play(original, script[::2])
    torch.save(original.state_dict(), file)
    play(resumed, [(9, "other")])
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert same(play(resumed, script), play(original, script))
    assert same(resumed.state_dict(), original.state_dict())
    resumed.reset()
    assert same(resumed.state_dict(), make(method, guard=True).state_dict())


def test_takes_over_the_state_of_a_run_without_teaching():
    plain, learner = make(teach=False), make()
    plain.step(frames(40))
    learner.teach(coloured(RED), ["red"] * 5)
    learner.load_state_dict(plain.state_dict())
    assert same(vars(learner.step(frames(9, 1))), vars(plain.step(frames(9, 1)))) and learner.frames == 49


def test_a_two_class_model_keeps_its_threshold():
    net, images = tiny_net(classes=1), frames(64)
    learner, expected = (
        make("frozen", net, threshold=0.001),
        make("frozen", net, threshold=0.001).predict(images),
    )
    learner.teach(coloured(RED), ["red"] * 5)
    found = learner.predict(images).classes
    assert (found < 2).any() and torch.equal(found[found < 2], expected.classes[found < 2])


def test_a_method_with_its_own_use_for_labels_is_refused():
    with pytest.raises(AdapterError, match="label-free one"):
        make("vinil-labels")


@needs_shared
def test_five_shots_cost_the_old_classes_little_and_spoiled_frames_are_offered_first():
    learner, images = adapt(load_model("cifar-resnet20", RESNET20), "frozen", teach=True), cifar("clean", 400)
    before, stripes = learner.step(images), images[:40].clone()
    stripes[:, :, ::4] = 255 - stripes[:, :, :1, :1]
    assert usefulness(learner.predict(stripes)).mean() > 2 * usefulness(before).mean()
    learner.teach(stripes[:5], ["striped"] * 5)
    assert (learner.predict(images).classes == 10).float().mean() <= 0.01
    assert (learner.predict(stripes[5:]).classes == 10).float().mean() > 0.3
