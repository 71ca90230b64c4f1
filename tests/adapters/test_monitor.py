import io
import math
from functools import cache
from itertools import accumulate, cycle, pairwise, takewhile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from stream_adapters import AdapterError, Output, adapt, load_model
from stream_adapters.monitor import Monitor
from stream_adapters.monitor.monitor import ROUND
from stream_adapters.monitor.sample import Sample
from support import PLAIN, RESNET20, cifar, frames, needs_shared, same, tensors_in, tiny_net

quick = settings(max_examples=12, deadline=None, derandomize=True, database=None)


@cache
def frozen(classes=5):
    return adapt(tiny_net(classes), "frozen", **PLAIN)


def answers(logits):
    return Output(logits, logits.softmax(1), logits.argmax(1))


def watch(monitor, images, logits=None, sizes=(ROUND,)):
    """The signals of each batch. The frozen model answers unless there are logits."""
    logits = frozen().predict(images).logits if logits is None else logits
    bounds = takewhile(lambda pair: pair[0] < len(images), pairwise(accumulate(cycle(sizes), initial=0)))
    return [monitor.observe(images[start:end], answers(logits[start:end])) for start, end in bounds]


def events(images):
    signals = watch(Monitor(frozen().source, 0), images)
    return [ROUND * number for number, signal in enumerate(signals, 1) if signal.shifted]


def dimmed(images, factor=0.1):
    return (images * factor).byte()


@quick
@given(st.floats(0.001, 1), st.integers(0, 10**12), st.integers(0, 3000))
def test_a_sample_has_its_share_however_the_frames_are_cut(share, first, cut):
    sample = Sample(share, "test")
    rows = sample.rows(first, 3000)
    assert rows == sorted(set(rows)) and abs(len(rows) - 3000 * share) <= 2
    assert rows == sample.rows(first, cut) + [cut + row for row in sample.rows(first + cut, 3000 - cut)]


@pytest.mark.parametrize("period", [2, 3, 8, 16, 17, 32])
def test_a_sample_meets_every_phase_of_a_period_evenly(period):
    counts = np.bincount(np.array(Sample(1 / 16, "shadow").rows(0, 100_000)) % period, minlength=period)
    assert np.abs(counts - counts.mean()).max() < 4 * math.sqrt(counts.mean())


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_the_shadow_gives_the_frozen_class_on_its_share_of_frames(share):
    images, learner = frames(64), adapt(tiny_net(), "tent", **PLAIN)
    output, expected = learner.step(images), frozen().predict(images).classes.numpy()
    found = Monitor(learner.source, share).observe(images, output).frozen_classes
    assert found.dtype == np.int64 and (found >= 0).sum() == 64 * share
    assert ((found == expected) | (found == -1)).all() and (output.classes.numpy() != expected).any()


def test_frozen_answers_at_hand_save_the_pass():
    images, learner, passes = frames(32), adapt(tiny_net(), "frozen", **PLAIN), []
    output = learner.step(images)
    learner.source.quick.net.register_forward_hook(lambda *_: passes.append(1))
    found = Monitor(learner.source, 0.5).observe(images, output, output).frozen_classes
    assert found.tolist() == output.classes.tolist() and not passes


def test_the_shadow_and_the_estimate_follow_a_threshold():
    net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1))
    nn.init.zeros_(net[2].weight), nn.init.constant_(net[2].bias, 1)  # always 0.73 for class 1
    learner, images = adapt(net, "frozen", threshold=0.9, **PLAIN), frames(5 * ROUND)
    signals = Monitor(learner.source, 1).observe(images, learner.step(images))
    assert not signals.frozen_classes.any() and signals.accuracy_estimate > 0.95


def test_scores_wait_for_evidence():
    signals = watch(Monitor(frozen().source), frames(4 * ROUND))
    assert [signal.shift_score is None for signal in signals] == [True, False, False, False]
    assert [signal.accuracy_estimate is None for signal in signals] == [True, True, True, False]


def test_a_change_and_its_end_make_one_event_each():
    images = frames(2400)
    images[800:1600] = dimmed(images[800:1600])
    start, end = events(images)
    assert 800 < start <= 800 + 3 * ROUND and 1600 < end <= 1600 + 3 * ROUND


def test_a_still_camera_is_quiet_until_its_picture_changes():
    scene = frames(1).expand(1000, -1, -1, -1)
    assert len(events(scene)) == 0
    assert len(events(torch.cat([scene, dimmed(scene)]))) == 1


def test_a_slow_fade_is_noticed():
    assert events(dimmed(frames(8000), torch.logspace(0, -1, 8000).view(-1, 1, 1, 1)))


def test_a_short_blackout_is_no_change_and_a_long_one_is():
    images = frames(2400)
    images[600:630] = images[1600:] = 0
    [event] = events(images)
    assert event > 1600


def test_blank_frames_give_no_estimate():
    signals = watch(Monitor(frozen().source), torch.cat([frames(1000), frames(1100) * 0]))
    assert signals[8].accuracy_estimate is not None and signals[-1].accuracy_estimate is None
    assert math.isfinite(signals[-1].shift_score)


@pytest.mark.parametrize("value", [math.nan, math.inf, 0.0])
def test_useless_logits_leave_the_estimate_a_number(value):
    signals = watch(Monitor(frozen().source), frames(5 * ROUND), torch.full((5 * ROUND, 5), value))
    assert 0 <= signals[-1].accuracy_estimate <= 1


@pytest.mark.parametrize(("classes", "norm"), [(2, nn.Identity()), (1200, nn.GroupNorm(1, 4))])
def test_any_model_and_changing_sizes_are_taken(classes, norm):
    net = nn.Sequential(
        nn.Conv2d(3, 4, 1), norm, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, classes)
    )
    learner = adapt(net, "frozen", **PLAIN)
    monitor = Monitor(learner.source)
    for seed, size in enumerate([(1, 1), (2, 40), (9, 5), (24, 24)] * 5):
        images = frames(45, seed, size)
        signals = monitor.observe(images, learner.step(images))
    assert 0 <= signals.accuracy_estimate <= 1 and math.isfinite(signals.shift_score)


def test_the_learner_the_inputs_and_global_randomness_are_left_alone():
    watched, alone = (adapt(tiny_net(), "auto", **PLAIN) for _ in range(2))
    monitor, random_state = Monitor(watched.source, 0.5), torch.get_rng_state()
    for seed in range(4):
        images = frames(64, seed)
        output, pending = watched.infer(images)
        monitor.observe(pending.images, output)
        watched.learn(pending)
        assert torch.equal(images, frames(64, seed)) and torch.equal(output.logits, alone.step(images).logits)
    assert same(watched.state_dict(), alone.state_dict()) and torch.equal(random_state, torch.get_rng_state())


def test_a_caller_may_reuse_its_buffers():
    images, reusing, plain = frames(2 * ROUND), Monitor(frozen().source), Monitor(frozen().source)
    logits = frozen().predict(images).logits
    watch(plain, images, logits)
    for batch, rows in zip(images.split(7), logits.split(7), strict=True):
        batch, output = batch.contiguous(memory_format=torch.channels_last), answers(rows.clone())
        reusing.observe(batch, output)
        batch.zero_(), output.logits.zero_(), output.classes.zero_()
    assert same(reusing.state_dict(), plain.state_dict())


@quick
@given(st.lists(st.integers(1, 300), min_size=1, max_size=4), st.integers(0, 900))
def test_neither_batching_nor_resuming_changes_anything(sizes, cut):
    images = torch.cat([frames(450), dimmed(frames(450))])
    logits = frozen().predict(images).logits
    whole, first, second = (Monitor(frozen().source) for _ in range(3))
    expected = whole.observe(images, answers(logits))
    signals = watch(first, images[:cut], logits[:cut], sizes)
    state, file = first.state_dict(), io.BytesIO()
    watch(first, frames(2 * ROUND, 1))  # The state is a copy.
    torch.save(state, file)
    file.seek(0)
    with torch.inference_mode():
        second.load_state_dict(torch.load(file, weights_only=True))
        signals += watch(second, images[cut:], logits[cut:], sizes)
    assert same(second.state_dict(), whole.state_dict())
    assert np.array_equal(np.concatenate([s.frozen_classes for s in signals]), expected.frozen_classes)
    assert expected.shifted and sum(signal.shifted for signal in signals) == 1
    assert signals[-1].shift_score == expected.shift_score
    assert signals[-1].accuracy_estimate == expected.accuracy_estimate


def test_gaps_neither_starve_the_scores_nor_hide_a_change():
    monitor, signals = Monitor(frozen().source), []
    for batch in torch.cat([frames(600), dimmed(frames(600))]).split(20):
        monitor.gap()
        signals += watch(monitor, batch)
    assert sum(signal.shifted for signal in signals) == 1 and signals[-1].accuracy_estimate is not None


def test_memory_levels_off():
    monitor, sizes = Monitor(frozen().source, 0), []
    for seed in range(2):
        watch(monitor, frames(20 * ROUND, seed))
        sizes.append(sum(tensor.numel() for tensor in tensors_in(monitor.state_dict())))
    assert sizes[0] == sizes[1]


def test_bad_input_is_refused_and_changes_nothing():
    monitor = Monitor(frozen().source)
    watch(monitor, frames(300))
    before, output = monitor.state_dict(), frozen().predict(frames(4))
    for share in (-0.1, 10, math.nan):
        with pytest.raises(AdapterError, match="from 0 to 1"):
            Monitor(frozen().source, share)
    with pytest.raises(AdapterError, match="for 3 images"):
        monitor.observe(frames(3), output)
    with pytest.raises(AdapterError, match="5 classes"):
        monitor.observe(frames(4), output, frozen(3).predict(frames(4)))
    with pytest.raises(AdapterError, match="uint8"):
        monitor.observe(frames(4).float(), output)
    with pytest.raises(AdapterError, match="3 classes, not 5"):
        monitor.load_state_dict(Monitor(frozen(3).source).state_dict())
    with pytest.raises(AdapterError, match="damaged"):
        monitor.load_state_dict(before | {"frames": 0, "estimator": {}})
    assert same(monitor.state_dict(), before)


@needs_shared
def test_the_estimate_tells_a_collapse_from_a_scene_of_one_class():
    learner = adapt(load_model("cifar-resnet20", RESNET20), "frozen")
    mixed = cifar("clean", 5 * ROUND)
    logits = learner.predict(mixed).logits
    rows = np.resize(np.flatnonzero(logits.argmax(1) == 8), len(mixed))
    collapsed = logits + 100 * torch.eye(10)[8]

    def estimate(images, logits):
        return watch(Monitor(learner.source, 0), images, logits)[-1].accuracy_estimate

    assert estimate(mixed, logits) > 0.8 and estimate(mixed[rows], logits[rows]) > 0.8
    assert estimate(mixed, collapsed) < 0.35


@needs_shared
def test_the_estimate_falls_under_a_shift_that_leaves_confidence_high():
    learner = adapt(load_model("cifar-resnet20", RESNET20), "frozen")
    images = cifar("contrast", 5 * ROUND)
    output = learner.predict(images)
    estimate = Monitor(learner.source, 0).observe(images, output).accuracy_estimate
    assert estimate < 0.5 and output.probs.amax(1).mean() > 0.7
