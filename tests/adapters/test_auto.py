"""`auto` and its parts. The conformance suite covers what it shares with other methods."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from stream_adapters import adapt, load_model
from stream_adapters.parts.contest import Recent
from stream_adapters.parts.pace import SLOWEST, Pace
from stream_adapters.parts.restoration import NATURAL, Restorer, despeckled, spectrum
from stream_adapters.parts.temporal import TemporalFilter
from stream_adapters.parts.tracking import ShiftTracker
from support import DATA, PLAIN, RESNET20, cifar, frames, needs_shared, tiny_net

CPU = torch.device("cpu")


def labels_of(domain, count):
    return torch.tensor(pq.read_table(DATA / "cifar10-c" / f"{domain}.parquet")["label"][:count].to_pylist())


def error(learner, images, labels, batch=64):
    classes = torch.cat([learner.step(part).classes for part in images.split(batch)])
    return float((classes != labels).float().mean())


@pytest.fixture(scope="module")
def resnet20():
    return load_model("cifar-resnet20", RESNET20)


@needs_shared
@pytest.mark.parametrize(("domain", "gain"), [("clean", -0.01), ("impulse_noise", 0.2), ("contrast", 0.2)])
def test_helps_under_shift_and_does_no_harm_when_classes_come_in_runs(resnet20, domain, gain):
    labels, order = labels_of(domain, 512).sort(stable=True)
    images = cifar(domain, 512)[order]
    frozen, auto = (error(adapt(resnet20, method), images, labels) for method in ("frozen", "auto"))
    assert frozen - auto >= gain


@needs_shared
def test_single_frames_do_as_well_as_batches(resnet20):
    images, labels = cifar("defocus_blur", 128), labels_of("defocus_blur", 128)
    singly, batched = (error(adapt(resnet20, "auto"), images, labels, batch) for batch in (1, 64))
    assert singly <= batched + 0.04
    assert singly < error(adapt(resnet20, "frozen"), images, labels) - 0.1


@needs_shared
def test_restoration_undoes_faint_contrast_and_leaves_clean_images_nearly_alone():
    clean = cifar("clean", 128)
    faint = ((clean - 128.0) / 5 + 128).round().byte()

    def distance(images):
        difference = images - clean / 255
        return float((difference - difference.mean((2, 3), keepdim=True)).square().mean().sqrt())

    assert distance(Restorer(CPU)(clean)[0]) < 0.04
    assert distance(Restorer(CPU)(faint)[0]) < distance(faint / 255) / 2
    torch.testing.assert_close(spectrum(clean).mean(0), torch.tensor(NATURAL), atol=0.5, rtol=0)


def test_a_speck_goes_and_a_thin_line_stays():
    clean = torch.full((1, 3, 9, 9), 60, dtype=torch.uint8)
    clean[..., 2] = 220
    specked = clean.clone()
    specked[0, 0, 4, 6], specked[0, 1, 6, 5] = 255, 0
    assert torch.equal(despeckled(specked), clean)


def test_a_model_of_faint_images_keeps_its_answers():
    """Restoration would stretch these fivefold, and the adapted pass would be sure and wrong."""
    images, net = frames(256) // 8 + 110, tiny_net()
    for layer in (net[1], net[4]):
        layer.momentum = 1.0
    net.train()((images / 255 - PLAIN["mean"]) / PLAIN["std"])
    expected = adapt(net, "frozen", **PLAIN).step(images).classes
    assert error(adapt(net, "auto", contest=False, **PLAIN), images, expected) > 0.1
    assert error(adapt(net, "auto", **PLAIN), images, expected) == 0


@pytest.mark.parametrize("norm", [lambda: nn.GroupNorm(2, 6), nn.Identity], ids=["group", "none"])
def test_needs_no_batch_norm(norm):
    net = tiny_net()
    net[1], net[4] = norm(), nn.Identity()
    learner = adapt(net, "auto", **PLAIN)
    for seed in range(2):
        out = learner.step(frames(20, seed))
    assert out.logits.isfinite().all() and out.smoothed.shape == (20,)


def test_with_its_parts_off_it_is_the_frozen_model():
    net, images = tiny_net(), frames(40)
    learner = adapt(net, "auto", restore=False, strength=0, contest=False, **PLAIN)
    learner.step(frames(64, 1))
    torch.testing.assert_close(learner.step(images).logits, adapt(net, "frozen", **PLAIN).step(images).logits)


def test_the_tracker_follows_a_shift_but_not_a_run_of_one_class():
    """Class c has the value (c - 4.5) / 4 in a layer whose stored mean is 0."""
    net = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10))
    tracker = ShiftTracker(adapt(net, "frozen", mean=0, std=1).source, strength=1.0)
    noise = torch.randn(50, 3, 8, 8, generator=torch.Generator().manual_seed(0))

    def estimate(classes, shift, batches):
        for _ in range(batches):
            _, reading = tracker(noise + ((classes - 4.5) / 4 + shift).view(-1, 1, 1, 1))
            tracker.update(reading, tracker.weigh(reading, classes))
        return float(tracker.even @ tracker.effects[:, 0].mean(1))

    assert estimate(torch.arange(50) % 10, 0.0, 20) == pytest.approx(0, abs=0.05)
    assert estimate(torch.full((50,), 9), 0.0, 20) == pytest.approx(0, abs=0.1)  # their own mean is 1.1
    assert estimate(torch.arange(50) % 10, 0.7, 20) == pytest.approx(0.7, abs=0.1)


def noisy_logits(labels, classes):
    noise = torch.randn(len(labels), classes, generator=torch.Generator().manual_seed(0))
    return 2 * noise + (3.5 if classes == 10 else 7) * nn.functional.one_hot(labels, classes)


def test_the_filter_mends_runs():
    labels = torch.arange(600) // 60
    logits = noisy_logits(labels, 10)
    assert (logits.argmax(1) != labels).float().mean() > 0.3
    assert (TemporalFilter(10)(logits)[0] != labels).float().mean() < 0.12


@pytest.mark.parametrize(("classes", "common"), [(10, 0.0), (10, 0.9), (1000, 0.0)])
def test_the_filter_is_idle_without_runs(classes, common):
    rng = np.random.default_rng(0)
    labels = torch.from_numpy(rng.integers(classes, size=1000) * (rng.random(1000) >= common))
    logits = noisy_logits(labels, classes) + 4 * nn.functional.one_hot(labels, classes) * (common > 0)
    assert (TemporalFilter(classes)(logits)[0] != logits.argmax(1))[200:].float().mean() < 0.03


def test_the_filter_is_causal_and_ignores_batching():
    logits, stepwise, found = noisy_logits(torch.arange(200) // 20, 10), TemporalFilter(10), []
    for part in logits.split(7):
        classes, state = stepwise(part)
        stepwise.load_state_dict(state)
        found.append(classes)
    assert torch.equal(torch.cat(found), TemporalFilter(10)(logits)[0])


def test_a_recent_mean_forgets_by_frames_and_not_by_batches():
    means = []
    for batch in (1, 32):
        recent = Recent(1, 64, CPU)
        for part in torch.cat([torch.ones(640, 1), torch.zeros(64, 1)]).split(batch):
            recent.add(part)
        means.append(float(recent.mean))
    assert means == pytest.approx([np.exp(-1)] * 2, abs=1e-3)


def test_frames_of_one_scene_count_for_less():
    assert Pace(CPU)(frames(64))[0] == 1
    scenes = frames(4).repeat_interleave(16, 0) // 2 + frames(64, 1) // 64
    assert Pace(CPU)(scenes)[0] == pytest.approx(SLOWEST)
