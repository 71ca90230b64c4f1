"""The parts of the learners of features, against direct statements of their rules."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as T
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_adapters import AdapterError
from stream_adapters.parts import views
from stream_adapters.parts.anchors import ElasticAnchor
from stream_adapters.parts.neighbours import cosines, vote
from stream_adapters.parts.objectives import Objective, barlow_twins
from stream_adapters.parts.replay import MEMORIES, MinimumRedundancy, Replay, Reservoir
from stream_adapters.parts.spread import effective_rank
from support import frames, same

CPU = torch.device("cpu")
seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def numbered(start, count):
    """Frames of one pixel that spell their number."""
    numbers = torch.arange(start, start + count)
    return torch.stack([numbers // 256, numbers % 256, numbers * 0], 1).byte()[..., None, None]


def held(memory):
    pixels = memory.frames.images.long().flatten(1)
    return (pixels[:, 0] * 256 + pixels[:, 1]).tolist()


@pytest.mark.parametrize("count", [8, 50])
def test_barlow_twins_equals_the_full_correlation_matrix(count):
    first, second = (normal(count, 20, seed=seed).double().requires_grad_() for seed in (0, 1))
    a, b = ((z - z.mean(0)) / (z.var(0, correction=0) + 1e-5).sqrt() for z in (first, first + second))
    correlation, eye = a.T @ b / count, torch.eye(20)
    expected = ((correlation - eye).square() * (eye + 0.03 * (1 - eye))).sum() / 20
    found = barlow_twins(first, first + second, 0.03)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, [first, second]) for loss in (found, expected)))


def test_simsiam_stops_the_gradient_at_its_targets():
    objective = Objective("simsiam", [4, 16], 0, torch.Generator().manual_seed(0))
    first, second = (normal(8, 16, seed=seed).requires_grad_() for seed in (0, 1))
    one, other = (
        F.cosine_similarity(objective.predictor(z), target.detach()).mean()
        for z, target in ((first, second), (second, first))
    )
    found, expected = objective(first, second), 1 - (one + other) / 2
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, [first, second]) for loss in (found, expected)))


def test_each_image_gets_its_own_crop_from_inside_it():
    ramp = torch.linspace(0, 1, 64)
    image = torch.stack([ramp.expand(64, 64), ramp[:, None].expand(64, 64), torch.zeros(64, 64)])
    found = views.random_view(
        image.expand(300, -1, -1, -1), random.Random(0), crop=0.3, colour=0, mirror=True
    )
    width, height = found[:, 0, 0, -1] - found[:, 0, 0, 0], found[:, 1, -1, 0] - found[:, 1, 0, 0]
    area = width.abs() * height
    assert 0.29 < area.min() < 0.33 and 0.95 < area.max() <= 1.001 and 0.4 < (width < 0).float().mean() < 0.6
    assert (found[:, 0, 0].diff().abs() > 0).all() and (found[:, 1, :, 0].diff() > 0).all()  # no border shows
    images = frames(3, size=(9, 17))
    torch.testing.assert_close(
        views.random_view(images, random.Random(0), crop=1, colour=0, mirror=False), images / 255
    )


def test_the_colour_matrix_equals_separate_steps(monkeypatch):
    images = frames(2) / 1020 + 0.3  # far enough from black and white that nothing is clipped
    draws = torch.tensor([[1, 0, 1, 0.5, 0, 1], [0.5, 0.5, 0.5, 0.9, 1, 0]]).T
    matrix = views._colour_matrix(draws, 1)
    monkeypatch.setattr(views, "_colour_matrix", lambda *_: matrix)
    found = views.random_view(images, random.Random(0), crop=1, colour=1, mirror=False)
    jittered = T.adjust_saturation(T.adjust_contrast(T.adjust_brightness(images[0], 1.4), 0.6), 1.2)
    torch.testing.assert_close(
        found, torch.stack([jittered, T.rgb_to_grayscale(images[1], 3)]), atol=1e-3, rtol=0
    )


def test_fifo_keeps_the_newest_within_its_bytes():
    memory = Replay(100, 30 / 2**20, CPU)
    for start, count in ((0, 4), (4, 25), (29, 3)):
        memory.offer(numbered(start, count), random.Random(0), torch.arange(start, start + count))
    assert sorted(held(memory)) == list(range(22, 32)) and memory.labels.tolist() == held(memory)
    assert memory.gauges() == {"memory_fill_ratio": 1}
    with pytest.raises(AdapterError, match="too many"):
        Replay(5, 1, CPU).load_state_dict(memory.state_dict())


def test_a_reservoir_holds_every_part_of_the_stream_equally():
    kept = []
    for seed in range(60):
        memory, rng = Reservoir(50, 1, CPU), random.Random(seed)
        for start in range(0, 400, 80):
            memory.offer(numbered(start, 80), rng)
        kept += held(memory)
    assert np.allclose(np.bincount(np.array(kept) // 50) / len(kept), 1 / 8, atol=0.02)


@seeded
@given(seed=st.integers(0, 999), count=st.integers(1, 8), width=st.sampled_from([3, 200]))
def test_minimum_redundancy_drops_what_comparing_all_pairs_would(seed, count, width):
    memory, rng, keys = MinimumRedundancy(90, 1, CPU), random.Random(seed), {}
    memory.offer(numbered(0, 90), rng)
    for start in range(90, 90 + 12 * count, count):
        for _ in range(rng.randrange(3)):
            slots = memory.sample(12, rng)
            memory.describe(slots, embeddings := normal(12, width, seed=rng.getrandbits(30)))
            for slot, new in zip(slots.tolist(), F.normalize(embeddings[:, :128]), strict=True):
                keys[held(memory)[slot]] = F.normalize(new + keys.get(held(memory)[slot], 0), dim=0)
        expected, by_age = set(held(memory)), len(keys) < 2 * count
        for _ in range(count):
            dropped = min(expected)
            if not by_age:
                stacked = torch.stack(list(keys.values()))
                pair = divmod(int((stacked @ stacked.T).fill_diagonal_(-2).argmax()), len(keys))
                dropped = min(list(keys)[index] for index in pair)
            expected.remove(dropped)
            keys.pop(dropped, None)
        memory.offer(numbered(start, count), rng)
        assert set(held(memory)) == expected | set(range(start, start + count))


@pytest.mark.parametrize(("max_age", "survives"), [(0, True), (60, False)])
def test_a_unique_frame_outlasts_duplicates_until_it_is_too_old(max_age, survives):
    memory = MinimumRedundancy(40, 1, CPU, max_age)
    for start in range(0, 200, 8):
        memory.offer(numbered(start, 8), random.Random(0))
        memory.describe(torch.arange(len(memory)), torch.eye(2)[[int(n > 0) for n in held(memory)]])
    assert (0 in held(memory)) == survives
    assert memory.gauges()["memory_redundancy_ratio"] == pytest.approx(1 - survives / 40)


@seeded
@given(policy=st.sampled_from(list(MEMORIES)), counts=st.lists(st.integers(1, 40), min_size=2, max_size=8))
def test_a_memory_resumes_exactly(policy, counts):
    plain, restored = (MEMORIES[policy](24, 1, CPU) for _ in range(2))
    for index, count in enumerate(counts):
        state, restored = restored.state_dict(), MEMORIES[policy](24, 1, CPU)
        restored.load_state_dict(state)
        for memory in (plain, restored):
            memory.offer(numbered(memory.offered, count), rng := random.Random(index))
            memory.describe(memory.sample(16, rng), normal(16, 4, seed=index))
    assert same(plain.state_dict(), restored.state_dict()) and len(plain) == min(24, sum(counts))


def test_the_elastic_anchor_adds_the_gradient_of_its_penalty():
    weight = torch.tensor([1.0, 2.0], requires_grad=True)
    anchor = ElasticAnchor([weight], strength=0.5)
    for gradient in ([3.0, 0.0], [0.0, 1.0]):
        anchor.pull([first_task := torch.tensor(gradient)])
        assert first_task.tolist() == gradient
    anchor.consolidate()
    weight.data += torch.tensor([1.0, -2.0])
    anchor.pull([found := torch.zeros(2)])
    penalty = 0.5 * (torch.tensor([1.8, 0.2]) * (weight - torch.tensor([1.0, 2.0])).square()).sum()
    torch.testing.assert_close(found, torch.autograd.grad(penalty, weight)[0])


def test_one_near_neighbour_outvotes_a_few_far_ones_but_not_many():
    def elected(far):
        keys = torch.tensor([[1.0, 0.0]] + [[0.8, 0.6]] * far)  # exp(10) is 7.4 times exp(8)
        return vote(cosines(torch.tensor([[5.0, 0.0]]), keys), torch.tensor([0] + [1] * far)).item()

    assert (elected(7), elected(8)) == (0, 1)


def test_effective_rank_counts_directions():
    assert effective_rank(torch.eye(9)[:5].repeat(3, 1)) == pytest.approx(5, abs=0.01)
    assert effective_rank(torch.ones(7, 9)) == pytest.approx(1, abs=0.01)
