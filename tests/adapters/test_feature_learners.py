"""The learners of features: their losses worked out again, and what they must not harm."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import stream_adapters.learner
from stream_adapters import AdapterError, FeatureLearner, Guard, adapt, find_method, method_names
from stream_adapters.export import export
from stream_adapters.guard import SNAPSHOT_EVERY
from stream_adapters.parts import whitening
from stream_adapters.parts.objectives import barlow_twins, standardised
from support import PLAIN, QUICKER, frames, normalised, same, tensors_in, tiny_net

METHODS = [name for name in method_names() if issubclass(find_method(name), FeatureLearner)]
VARIANTS = [(name, {}) for name in METHODS] + [
    (name, {"strategy": strategy}) for name in ("vinil", "vinil-labels") for strategy in ("plain", "ewc")
]
NO_VIEWS = {"crop": 1, "colour": 0, "mirror": False}


def make(method, net=None, **options):
    return adapt(net or tiny_net(), method, **PLAIN, **QUICKER[method] | options)


def feed(learner, batches, first_seed=0):
    for seed in range(first_seed, first_seed + batches):
        images = frames(32, seed)
        learner.step(images, images[:, 0, 0, 0] // 32)
    return learner


def own_loss(learner, images):
    projections = learner.objective.projector(learner.model.embed(images))
    return barlow_twins(standardised(projections), standardised(projections), learner.options.redundancy)


def check_loss(learner, images, expected):
    torch.testing.assert_close(learner.loss(images, random.Random(0)), expected, atol=1e-3, rtol=1e-3)


def test_vinil_replay_weighs_two_separate_losses():
    learner, new = feed(make("vinil", weight=0.7, **NO_VIEWS), 1), frames(32, 5)
    check_loss(learner, new, 0.7 * own_loss(learner, new) + 0.3 * own_loss(learner, frames(32, 0)))


def test_vinil_with_labels_is_cross_entropy_over_the_labels_so_far():
    learner, images = make("vinil-labels", strategy="plain", **NO_VIEWS), frames(32)
    learner.step(images, ["cup", 7, "3", 3] * 8)  # "3" is the name of the model's class 3
    assert list(learner.head.rows) == ["cup", 7, 3] and learner.class_names == list("01234")
    cosines = F.cosine_similarity(learner.model.embed(images)[:, None], learner.head.weight, dim=2)
    check_loss(learner, images, F.cross_entropy(16 * cosines, torch.tensor([0, 1, 2, 2] * 8)))


def test_ssl_replay_learns_from_its_memory_alone():
    learner = feed(make("ssl-replay", objective="barlow", **NO_VIEWS), 1)
    check_loss(learner, frames(32, 5), own_loss(learner, frames(32, 0)))


def test_lump_blends_both_views_in_one_proportion(monkeypatch):
    learner, new, old = make("lump", **NO_VIEWS), frames(32, 5), frames(1)
    learner.step(old.expand(32, -1, -1, -1))
    monkeypatch.setattr(random.Random, "betavariate", lambda *_: 0.8)
    check_loss(learner, new, own_loss(learner, (0.8 * new + 0.2 * old) / 255))


@pytest.mark.parametrize("method", ["cassle", "pfr"])
def test_distillation_starts_at_a_boundary_and_predicts_the_network_of_that_time(method):
    options = {"teacher": "snapshot", "distil": 2, "lr": 0.05, "boundary_every": 3} | NO_VIEWS
    learner, images = feed(make(method, **options), 2), frames(32, 9)
    check_loss(learner, images, own_loss(learner, images))
    past = feed(learner, 1).model.embed(images)
    past_projection = standardised(learner.objective.projector(past))
    now = feed(learner, 2).model.embed(images)
    if method == "pfr":
        distance = 1 - F.cosine_similarity(learner.predictor(now), past).mean()
    else:
        predicted = learner.predictor(standardised(learner.objective.projector(now)))
        distance = barlow_twins(predicted, past_projection, learner.options.redundancy)
    check_loss(learner, images, own_loss(learner, images) + 2 * distance)


def test_an_averaged_teacher_trails_the_student():
    learner = feed(make("cassle", teacher="average", teacher_momentum=0.75, lr=0.1), 1)
    start, student, teacher = (
        m.net[3].weight for m in (learner.source, learner.model, learner.teacher.model)
    )
    torch.testing.assert_close(teacher, 0.75 * start + 0.25 * student)
    assert not torch.allclose(teacher, start)


@pytest.mark.parametrize("method", ["vinil", "vinil-labels"])
def test_ewc_holds_the_weights_after_a_boundary_and_resumes(method):
    def drift(penalty):
        learner, resumed = (make(method, strategy="ewc", penalty=penalty, lr=0.01) for _ in range(2))
        feed(learner, 10).boundary()
        resumed.load_state_dict(learner.state_dict())
        before = [weight.clone() for weight in learner.weights]
        assert same(feed(learner, 30, 10).state_dict(), feed(resumed, 30, 10).state_dict())
        moves = zip(learner.anchor.importances, learner.weights, before, strict=True)
        return sum((importance * (now - then).square()).sum() for importance, now, then in moves)

    assert drift(1000) < drift(0) / 10


@pytest.mark.parametrize(("method", "options"), VARIANTS)
def test_the_features_move_and_the_classes_stay_the_frozen_models(method, options):
    guard, frozen, images = (
        Guard(make(method, **options)),
        adapt(tiny_net(), "frozen", **PLAIN),
        frames(9, 99),
    )
    found, expected = feed(guard, 6).predict(images), frozen.predict(images)
    assert torch.equal(found.logits, expected.logits) and not torch.equal(found.features, expected.features)
    assert not guard.events and guard.version == 6 and {"loss", "effective_rank"} <= guard.gauges().keys()


@pytest.mark.parametrize("method", METHODS)
def test_the_batching_of_a_stream_does_not_change_its_backbone(method):
    whole, pieces, images = make(method), make(method), frames(100)
    whole.step(images, images[:, 0, 0, 0] // 32)
    for part in images.split(7):
        pieces.step(part, part[:, 0, 0, 0] // 32)
    assert torch.equal(whole.model.embed(images), pieces.model.embed(images))


def test_an_export_has_the_embedding_and_a_head_that_followed_it(tmp_path):
    net, exported, images = tiny_net(), tiny_net(), frames(256, 99)
    learner = feed(make("vinil", lr=0.01), 40)
    export(learner, tmp_path / "learned.safetensors")
    exported.load_state_dict(load_file(tmp_path / "learned.safetensors"))
    features = exported[:-1](normalised(images))
    torch.testing.assert_close(features, learner.model.embed(images), atol=1e-4, rtol=1e-4)
    wanted = net(normalised(images))
    assert (exported[-1](features) - wanted).norm() < (net[-1](features) - wanted).norm() / 2


def test_without_steps_the_features_are_the_frozen_ones_whitened():
    learner, images = feed(make("vinil", steps=0), 2), frames(5, 99)
    seen, new = (
        F.normalize(learner.source.embed(x)) for x in (torch.cat([frames(32), frames(32, 1)]), images)
    )
    padded = F.pad(seen, (0, 0, 0, whitening.PRIOR))
    inverse = torch.linalg.inv(padded.T.cov(correction=0) + whitening.FLOOR / 8 * torch.eye(8))
    centred = new - whitening.CENTRING * padded.mean(0)
    products, found = centred @ inverse @ centred.T, learner.embed(images)
    expected = products / products.diagonal().outer(products.diagonal()).sqrt()
    torch.testing.assert_close(found @ found.T, expected, atol=0.01, rtol=0)
    assert not torch.allclose(found @ found.T, new @ new.T, atol=0.03)
    torch.testing.assert_close(feed(make("vinil", steps=0, whiten=False), 2).embed(images), new)


@pytest.mark.parametrize("spoil", [lambda loss: loss * torch.nan, lambda loss: (loss * 0).sqrt()])
def test_a_loss_or_gradient_that_is_not_finite_is_refused(spoil):
    learner = feed(make("vinil"), 1)
    loss, before = learner.loss, learner.state_dict()
    learner.loss = lambda *arguments: spoil(loss(*arguments))
    after = feed(learner, 1, 1).state_dict()
    assert learner.version == 1 and learner.is_finite()
    assert all(same(before[part], after[part]) for part in ("trainer", "objective"))


def test_the_guard_rolls_back_a_collapsed_embedding_and_keeps_the_memory():
    guard, images = Guard(make("vinil", lr=0)), frames(8, 99)
    guard.source.net[4].bias.data -= 0.2  # features that vary enough from frame to frame to judge by
    guard.reset()
    healthy = feed(guard, SNAPSHOT_EVERY // 32).embed(images)
    assert len(tensors_in(guard.state_dict()["guard"]["good"].get("memory"))) == 0
    guard.learner.model.net[4].bias.data += 100
    feed(guard, 4, 50)
    assert [event[1:] for event in guard.events] == [("collapse", "rolled_back")]
    assert torch.equal(guard.embed(images), healthy) and guard.gauges()["memory_fill_ratio"] == 1


def test_a_guarded_step_copies_no_state(monkeypatch):
    guard = feed(Guard(make("vinil")), 1)
    monkeypatch.setattr(stream_adapters.learner, "copy_state", lambda _: pytest.fail("a copy was made"))
    assert feed(guard, 3, 1).version == 4


def test_the_guard_keeps_the_labels_of_blank_and_repeated_frames_from_a_learner():
    guard, images = Guard(make("vinil-labels")), frames(3)
    guard.step(images, ["a", "b", "c"])
    guard.step(images[-1:], ["repeated"])
    guard.teach(torch.cat([images[:1] * 0, images[:1]]), ["blank", "late"])
    guard.gap()
    guard.step(images[-1:], np.array(["after a gap"]))
    assert guard.learner.waiting["labels"] == ["a", "b", "c", "late", "after a gap"]


@pytest.mark.parametrize("labels", [[0.5, 1], [-2, 1], "ab", ["a"], [["a"], ["b"]]])
def test_bad_labels_are_refused_before_anything_is_learned(labels):
    learner = make("vinil-labels")
    with pytest.raises(AdapterError, match="label"):
        learner.step(frames(2), labels)
    assert same(learner.state_dict(), make("vinil-labels").state_dict())
