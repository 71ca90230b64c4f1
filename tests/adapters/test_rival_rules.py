"""The rivals' rules where no trace covers them, and their known ways of failing."""

import math

import pytest
import torch
from torch import nn

from stream_adapters import adapt
from stream_adapters.parts.moving_norms import Balanced, ByClass, Membership, Robust, Unmixing
from stream_adapters.parts.norms import Observation
from stream_adapters.parts.timely_memory import TimelyMemory
from support import PLAIN, RESNET20, cifar, frames, needs_shared, same, tiny_net, unsettle


@pytest.fixture
def source():
    torch.manual_seed(0)
    return unsettle(nn.BatchNorm2d(4))


@pytest.fixture
def x(source):
    return (torch.randn(6, 4, 3, 5) + torch.randn(6, 4, 1, 1)).requires_grad_()


def observed(layer, x, observation=None):
    y = layer.observe(x, observation := observation or Observation())
    observation.commit()
    return y


def agree(found, expected, x):
    """In value, and in the gradient, which the layers work out by hand."""
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(x)
    torch.testing.assert_close(*(torch.autograd.grad((y * weights).sum(), x) for y in (found, expected)))


def standardised(x, mean, var):
    return (x - mean[..., None, None]) / (var[..., None, None] + 1e-5).sqrt()


def test_robust_normalisation(source, x):
    var, mean = torch.var_mean(x, (0, 2, 3), correction=0)
    expected = standardised(x, 0.8 * source.running_mean + 0.2 * mean, 0.8 * source.running_var + 0.2 * var)
    agree(observed(layer := Robust(source, momentum=0.2), x), expected, x)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("sharing", [0, 0.3])
def test_balanced_normalisation_with_an_absent_class(source, x, sharing):
    labels, rate = torch.tensor([0, 0, 0, 0, 2, 0]), 0.5
    means, variances = source.running_mean.repeat(3, 1), source.running_var.repeat(3, 1)
    moves, spreads, pulls = [], [], []
    for k in (0, 2):
        gap = x[labels == k] - source.running_mean[:, None, None]
        weight = min(rate, 1 / len(gap))
        moves.append(weight * gap.mean((2, 3)).sum(0))
        spreads.append(weight * gap.square().mean((2, 3)).sum(0) - moves[-1] ** 2)
        pulls.append(weight * len(gap))
        means[k] += (1 - sharing) * moves[-1]
        variances[k] += (1 - sharing) * (spreads[-1] - pulls[-1] * source.running_var)
    means += sharing * sum(moves) / 2
    variances += sharing * (sum(spreads) - sum(pulls) * source.running_var) / 2
    found = observed(
        Balanced(source, classes=3), x, ByClass(membership=Membership.of(labels, 3, rate, sharing))
    )
    agree(found, standardised(x, means.mean(0), variances.mean(0) + means.var(0)), x)


def test_unmixing(source, x):
    x = x.detach()
    layer = Unmixing(source, components=5, frames=3, generator=torch.Generator().manual_seed(0))
    means, variances, expected, pulls = layer.component_mean.clone(), layer.component_var.clone(), [], []
    for image in x:
        b, a = torch.var_mean(image, (1, 2), correction=0)
        w = (torch.cosine_similarity(a, means) / 0.07).softmax(0)[:, None]
        mixed = (1 - w) * means + w * a
        var = ((1 - w) * variances + w * b).mean(0) + mixed.square().mean(0) - mixed.mean(0) ** 2
        expected.append(standardised(image, mixed.mean(0), var))
        pulls.append(w * (b - variances))
    torch.testing.assert_close(observed(layer, x), torch.stack(expected))
    torch.testing.assert_close(layer.component_var, variances + (1 - 0.9**2) * sum(pulls) / 6)


def test_the_timely_memory_keeps_the_certain_until_they_are_stale():
    memory = TimelyMemory(4, 2, torch.device("cpu"))
    memory.offer(frames(5), [0, 0, 0, 0, 1], [0.0, 0.9, 0.2, 0.8, 0.5])
    assert [item.born for item in memory.items] == [0, 2, 4]
    memory.offer(frames(40), [0] * 40, [0.3] * 40)
    assert sorted(item.born for item in memory.items) == [4, 43, 44]


def test_rdumb_returns_to_the_source():
    learner = adapt(tiny_net(), "eata", **PLAIN, fisher=0, reset_every=3, similarity=1)
    at_source = []
    for seed in range(4):
        learner.step(frames(32, seed))
        at_source.append(same(learner.model.parameters, learner.origin))
    assert at_source == [False, False, True, False]


def test_the_fisher_penalty_holds_the_weights():
    def drift(fisher):
        learner = adapt(tiny_net(), "eata", **PLAIN, fisher=fisher, similarity=1, fisher_frames=32)
        learner.calibrate(frames(32, 99))
        for seed in range(30):
            learner.step(frames(32, seed))
        assert learner.state["weighed"] == 32
        return sum((a - b).abs().sum() for a, b in zip(learner.model.parameters, learner.origin, strict=True))

    assert drift(1e6) < drift(0) / 3


def test_sar_resets_a_collapsing_model_but_not_a_confident_one():
    def resets(**options):
        learner, count = adapt(tiny_net(), "sar", **PLAIN, **options), 0
        for seed in range(30):
            learner.step(frames(32, seed))
            count += same(learner.model.parameters, learner.origin)
        return count

    assert resets() == 0 and resets(lr=0.5, radius=0.001) > 0


@pytest.mark.parametrize("classes", [1, 2, 3])
@pytest.mark.parametrize("size", [12, 96])
@pytest.mark.parametrize("method", ["rotta", "tribe", "roid", "eata", "sar"])
def test_learning_goes_on_with_few_classes(method, size, classes):
    learner, moves = adapt(tiny_net(classes), method, **PLAIN, size=size), 0
    for seed in range(8):
        before = [weight.clone() for weight in learner.trainer.parameters]
        learner.step(frames(64, seed))
        moves += not same(before, learner.trainer.parameters)
    assert moves == 8


def test_lame_refines_single_frames_with_those_before_them():
    net, images = tiny_net(), frames(20)
    learner = adapt(net, "lame", **PLAIN)
    singly = [learner.step(image).probs for image in images.split(1)]
    torch.testing.assert_close(singly[0], adapt(net, "frozen", **PLAIN).step(images[:1]).probs)
    torch.testing.assert_close(
        singly[-1][0], adapt(net, "lame", **PLAIN).step(images).probs[-1], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("affinity", ["knn", "linear"])
def test_lames_answer_is_a_fixed_point(affinity):
    net, images = tiny_net(), frames(20)
    out = adapt(net, "lame", **PLAIN, affinity=affinity, neighbours=3).step(images)
    unit = nn.functional.normalize(out.features)
    pull = unit @ unit.T
    if affinity == "knn":
        pull = torch.zeros(20, 20).scatter(1, pull.fill_diagonal_(-math.inf).topk(3).indices, 1)
    evidence = (adapt(net, "frozen", **PLAIN).step(images).probs + 1e-10).log()
    torch.testing.assert_close(out.probs, (evidence + pull @ out.probs).softmax(1), atol=1e-3, rtol=0)


@needs_shared
def test_roids_probabilities_are_on_the_models_scale():
    from stream_adapters import load_model

    model, images = load_model("cifar-resnet20", RESNET20), cifar("gaussian_noise", 512)[:64]
    roid, norm = (adapt(model, method).step(images).probs.amax(1).mean() for method in ("roid", "norm"))
    assert abs(roid - norm) < 0.05
