"""One run: a new learner on one stream, with its answers, time and memory."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from stream_adapters.device import pick_device, release_freed_memory, wait_for
from stream_adapters.models.classifier import Classifier
from stream_engine.bench.plan import Run
from stream_engine.bench.settings import Clock

Fetch = Callable[[Run, int, int], tuple[NDArray[np.int64], NDArray[np.uint8]]]
"""Gives the readable positions from start to stop of a run's stream, and their pixels [N, H, W, 3]."""

UNREADABLE, NOT_FINITE = -1, -2
_FETCH_BYTES = 4 << 20
_WORK_PER_PROBE = 12


@dataclass(frozen=True)
class Measures:
    seconds: float
    """Spent in the learner alone: decoding and generating shifts are left out."""
    cost: float
    peak_bytes: int
    updates: int
    device: str


@dataclass(frozen=True)
class Outcome:
    """By frame: the class (or why there is none), its probability, and whether it was learned from."""

    classes: NDArray[np.int32]
    confidence: NDArray[np.float32]
    adapted: NDArray[np.bool_]
    smoothed: NDArray[np.int32]
    """Negative where the learner gave no smoothed class."""
    measures: Measures


class Trials:
    """A worker: runs one trial at a time on its own copy of the model."""

    def __init__(
        self, model: Classifier, device: str, batch_size: int, clock: Clock | None, fetch: Fetch
    ) -> None:
        self._device, self._batch_size, self._clock, self._fetch = (
            pick_device(device),
            batch_size,
            clock,
            fetch,
        )
        self._model = model.on(self._device)
        self._plain = self._model.plain_net()

    def describe(self) -> str:
        if self._device.type == "cuda":
            return str(torch.cuda.get_device_name(self._device))
        return f"{torch.get_num_threads()} CPU thread" + "s" * (torch.get_num_threads() > 1)

    def run(self, run: Run, resets: list[int], length: int) -> Outcome:
        classes, confidence = np.full(length, UNREADABLE, np.int32), np.zeros(length, np.float32)
        adapted, batches = np.zeros(length, bool), self._batches(run, resets, length)
        smoothed, first = classes.copy(), next(batches)
        self._warm_up(run, first[1])
        memory = _Memory(self._device)
        learner = run.method.learner(self._model, run.seed)
        # F is measured throughout the run, on its own batches, so that both see the same load.
        units, seconds, since_probe, behind, updates = [self._plain_pass(first[1])], 0.0, 0.0, 0.0, 0
        for positions, images, reset in itertools.chain([first], batches):
            if reset:
                updates += learner.version
                learner.reset()
            allowed = self._seconds_per_frame(units) * len(images)
            # A learner that is a whole batch behind the stream answers without learning until it catches up.
            adapted[positions] = learns = behind < allowed
            started = time.perf_counter()
            output = learner.step(images) if learns else learner.glance(images)
            wait_for(self._device)
            spent = time.perf_counter() - started
            seconds, since_probe, behind = (
                seconds + spent,
                since_probe + spent,
                max(0, behind + spent - allowed),
            )
            chosen = output.probs.gather(1, output.classes[:, None])[:, 0].cpu().numpy()
            classes[positions] = np.where(np.isfinite(chosen), output.classes.cpu().numpy(), NOT_FINITE)
            confidence[positions] = np.nan_to_num(chosen)
            if output.smoothed is not None:
                smoothed[positions] = output.smoothed.cpu().numpy()
            memory.sample()
            if len(images) == len(first[1]) and since_probe > _WORK_PER_PROBE * units[-1] * len(images):
                units.append(self._plain_pass(images))
                since_probe = 0.0
        units.append(self._plain_pass(first[1]))
        cost = seconds / np.count_nonzero(classes != UNREADABLE) / statistics.mean(units)
        measures = Measures(seconds, float(cost), memory.peak, updates + learner.version, self.describe())
        return Outcome(classes, confidence, adapted, smoothed, measures)

    def _batches(
        self, run: Run, resets: list[int], length: int
    ) -> Iterator[tuple[NDArray[np.int64], torch.Tensor, bool]]:
        """A batch ends at a reset, and otherwise runs across a change of domain, of which it gets no sign."""
        height, width = self._model.card.size or (0, 0)
        span = self._batch_size * max(1, _FETCH_BYTES // (self._batch_size * height * width * 3))
        for begin, end in itertools.pairwise(sorted({0, *resets, length})):
            reset = begin > 0
            for start in range(begin, end, span):
                positions, pixels = self._fetch(run, start, min(start + span, end))
                images = torch.tensor(pixels).permute(0, 3, 1, 2)
                for at in range(0, len(positions), self._batch_size):
                    yield positions[at : at + self._batch_size], images[at : at + self._batch_size], reset
                    reset = False

    def _warm_up(self, run: Run, images: torch.Tensor) -> None:
        """Pay for lazy imports and kernel set-up outside the measurements, with a learner that is dropped."""
        run.method.learner(self._model, run.seed).step(images)
        self._plain_pass(images)

    @torch.no_grad()
    def _plain_pass(self, images: torch.Tensor) -> float:
        """F: the seconds per frame of an eager float32 pass of the unmodified network."""
        x = (images.to(self._device) / 127.5 - 1).contiguous()
        wait_for(self._device)
        started = time.perf_counter()
        self._plain(x)
        wait_for(self._device)
        return (time.perf_counter() - started) / len(x)

    def _seconds_per_frame(self, units: list[float]) -> float:
        if self._clock is None:
            return float("inf")
        return (1 if self._clock.per_second else statistics.median(units[-9:])) / self._clock.rate


class _Memory:
    """Peak memory above what is in use now. On a CPU freed memory is kept, so sampling finds the peak."""

    def __init__(self, device: torch.device) -> None:
        gc.collect()
        release_freed_memory()
        self._device, self._process = device, psutil.Process()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        self._before, self.peak = self._used(), 0

    def sample(self) -> None:
        self.peak = max(self.peak, self._used() - self._before)

    def _used(self) -> int:
        on_gpu = self._device.type == "cuda"
        return torch.cuda.max_memory_allocated(self._device) if on_gpu else self._process.memory_info().rss
