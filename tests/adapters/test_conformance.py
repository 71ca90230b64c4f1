"""The checks that every registered method faces."""

import copy
import io
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_adapters import adapt, find_method, method_names
from support import PLAIN, QUICKER, frames, normalised, same, tensors_in, tiny_net

# (method, check): the reason. Exempt single checks, never a method.
EXEMPT = {
    ("frozen", "test_learns_from_single_frames"): "it never learns",
    ("lame", "test_learns_from_single_frames"): "it refines answers and never changes the model",
}
# Options that let the class-incremental methods' memories fill, in few steps.
SMALLER = {name: {"batch": 64} for name in ("finetune", "lwf", "ewc")}
SMALLER |= {name: {"batch": 64, "memory": 96} for name in ("replay", "icarl", "wa", "der", "memo", "ssil")}
SMALLER |= {"foster": {"batch": 64, "memory": 96, "compress": 2}, "adam": {"first": 96, "epochs": 1}}


@pytest.fixture(params=method_names(), scope="module")
def method(request):
    return request.param


@pytest.fixture(autouse=True)
def exemptions(request, method):
    if reason := EXEMPT.get((method, request.node.originalname)):
        pytest.skip(f"{method}: {reason}")


def make(method, net=None, **keywords):
    return adapt(net or tiny_net(), method, **PLAIN, **(QUICKER | SMALLER).get(method, {}), **keywords)


def feed(learner, sizes, first_seed=0, size=(12, 12)):
    return [answers(learner, frames(n, first_seed + i, size)) for i, n in enumerate(sizes)]


def labels_of(images):
    """Two of the model's own classes by id, and others by name."""
    return [value if value < 2 else f"new {value}" for value in (images[:, 0, 0, 0] // 32).tolist()]


def answers(learner, images):
    out = learner.step(images, labels_of(images))
    return out.logits, out.features


def test_describes_itself(method):
    kind = find_method(method)
    assert kind.__doc__ and kind.needs
    assert all(field.metadata["help"] for field in kind.options_type.__dataclass_fields__.values())


def test_output_is_a_distribution_and_its_argmax(method):
    out = make(method).step(frames(20))
    assert out.logits.shape == out.probs.shape == (20, 5)
    assert not out.logits.requires_grad
    torch.testing.assert_close(out.probs, out.logits.softmax(1))
    assert torch.equal(out.classes, out.logits.argmax(1))


@pytest.mark.parametrize("count", [1, 32])
def test_predict_and_infer_are_pure(method, count):
    learner = make(method)
    feed(learner, [64, 5])
    before, images = learner.state_dict(), frames(count, 9)
    first = learner.predict(images).logits
    learner.infer(images)
    assert same(learner.state_dict(), before)
    assert torch.equal(learner.predict(images).logits, first)
    torch.testing.assert_close(learner.step(images).logits, first, atol=1e-4, rtol=1e-4)


def test_a_probe_between_infer_and_learn_changes_nothing(method):
    probed, plain = make(method), make(method)
    for seed in range(2):
        _, pending = probed.infer(frames(64, seed))
        probed.predict(frames(32, 7))
        probed.learn(pending, labels_of(pending.images))
    feed(plain, [64, 64])
    assert same(probed.state_dict(), plain.state_dict())


def test_leaves_the_model_the_input_and_global_randomness_alone(method):
    net, images = tiny_net().train(), frames(64)
    weights, pixels, random_state = copy.deepcopy(net.state_dict()), images.clone(), torch.get_rng_state()
    learner = make(method, net)
    for _ in range(3):
        answers(learner, images)
    assert same(net.state_dict(), weights) and torch.equal(images, pixels)
    assert net.training and all(p.requires_grad and p.grad is None for p in net.parameters())
    assert type(net[1]) is torch.nn.BatchNorm2d
    assert torch.equal(torch.get_rng_state(), random_state)


def test_keeps_no_reference_to_the_callers_buffer(method):
    reusing, plain, buffer = make(method), make(method), frames(8).to(memory_format=torch.channels_last)
    for seed in range(18):
        answers(reusing, buffer.copy_(frames(8, seed)))
    feed(plain, [8] * 18)
    assert same(reusing.state_dict(), plain.state_dict())


def test_equal_seeds_agree_whatever_the_callers_gradient_mode(method):
    expected = feed(make(method, seed=3), [64, 64, 64])
    with torch.inference_mode():
        learner = make(method, seed=3)
        found = feed(learner, [64, 64, 64])
    assert same(found, expected)


def test_labels_count_only_where_the_method_says_so_and_may_come_late(method):
    labelled, late, bare = make(method), make(method), make(method)
    for seed in range(2):
        images = frames(64, seed)
        answers(labelled, images)
        bare.step(images, [None, -1] * 32)
        late.step(images)
        assert bool(late.teach(images, labels_of(images))) == late.uses_labels
    assert same(late.state_dict(), labelled.state_dict())
    assert same(bare.state_dict(), labelled.state_dict()) != labelled.uses_labels


def test_gives_features_and_gauges_and_takes_boundaries_and_gaps(method):
    learner, images = make(method), frames(3, 9)
    for seed in range(3):
        learner.boundary()
        learner.gap()
        ((_, features),) = feed(learner, [64], seed)
    before = learner.state_dict()
    assert features.shape == (64, learner.feature_size) and not features.requires_grad
    torch.testing.assert_close(learner.embed(images), learner.predict(images).features, atol=0.05, rtol=0.05)
    assert all(type(value) is float and math.isfinite(value) for value in learner.gauges().values())
    assert same(learner.state_dict(), before)


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(
    before=st.lists(st.integers(1, 90), min_size=1, max_size=4),
    after=st.lists(st.integers(1, 90), max_size=2),
)
def test_resumed_equals_uninterrupted(method, before, after):
    original, resumed, file = make(method, seed=1), make(method, seed=2), io.BytesIO()
    feed(original, before)
    original.boundary()
    state = original.state_dict()
    expected = feed(original, [*after, 64, 64], 50)  # the saved state must not follow these
    torch.save(state, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    feed(resumed, [70, 3], 99)
    resumed.load_state_dict(loaded)
    assert same(feed(resumed, [*after, 64, 64], 50), expected)
    assert same(resumed.state_dict(), original.state_dict())
    assert same(loaded, state)


def test_reset_equals_fresh(method):
    learner = make(method)
    feed(learner, [64, 70, 3])
    learner.reset()
    assert same(learner.state_dict(), make(method).state_dict())
    assert same(feed(learner, [64, 64, 1]), feed(make(method), [64, 64, 1]))


def test_only_declared_tensors_move(method):
    net = tiny_net()
    learner = make(method, net)
    feed(learner, [64, 64, 64])
    source, adapted = net.state_dict(), learner.model.net.state_dict()
    moved = {name for name in source.keys() & adapted.keys() if not torch.equal(source[name], adapted[name])}
    assert moved <= learner.model.state_dict().keys()
    assert same(learner.source.net.state_dict(), source)


def test_memory_levels_off(method):
    learner, sizes = make(method), []
    for lap in range(3):
        feed(learner, [64] * 8, lap * 8)
        torch.save(learner.state_dict(), file := io.BytesIO())
        sizes.append(file.tell())
    assert sizes[2] <= sizes[1] * 1.02


def test_learns_from_single_frames(method):
    learner = make(method)
    feed(learner, [1] * 130)
    assert learner.version > 0 and learner.frames == 130


@pytest.mark.parametrize(
    "images",
    [
        frames(1),
        frames(1).expand(64, -1, -1, -1),
        frames(64) * 0,
        frames(64, size=(9, 17)),
        frames(64, size=(2, 2)),
    ],
    ids=["one", "identical", "black", "non-square", "one-pixel-maps"],
)
def test_stays_finite(method, images):
    learner = make(method)
    assert all(part.isfinite().all() for _ in range(3) for part in answers(learner, images))
    assert learner.step(frames(33)).logits.isfinite().all()
    assert all(tensor.isfinite().all() for tensor in tensors_in(learner.state_dict()))


def test_takes_a_single_logit_and_a_threshold(method):
    learner = make(method, tiny_net(classes=1), threshold=0.3)
    for seed in range(3):
        out = learner.step(frames(64, seed))
        assert out.probs.shape == (64, 2) and out.probs.isfinite().all()
        assert torch.equal(out.classes, (out.probs[:, 1] >= 0.3).long())


def test_starts_from_the_users_weights(method):
    net, images = tiny_net(), frames(4)
    torch.testing.assert_close(
        make(method, net).source(images), net(normalised(images)), atol=1e-4, rtol=1e-4
    )
