"""Running means, rates and histograms. The supervisor writes them; other threads only read."""

import time
from bisect import bisect_left
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0, 15.0, float("inf"))
WINDOW, RATE_SECONDS = 1000, 10.0


class Mean:
    """Of all values so far, and of the last `WINDOW`. Either is None until there is one."""

    def __init__(self) -> None:
        self.totals = (0.0, 0)
        """The sum and the count, replaced together so that a reader never sees half a change."""
        self.recent: float | None = None
        self._window = np.empty(0)

    def add(self, values: NDArray[Any]) -> None:
        if len(values):
            self.totals = (self.totals[0] + float(values.sum()), self.totals[1] + len(values))
            self._window = np.concatenate([self._window, values])[-WINDOW:]
            self.recent = float(self._window.sum()) / len(self._window)

    @property
    def overall(self) -> float | None:
        total, count = self.totals
        return total / count if count else None


class Histogram:
    def __init__(self) -> None:
        self.counts, self.seconds = [0] * len(BUCKETS), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.seconds += seconds


class Rate:
    """Frames a second, from the first `start` on."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()
        self._started: float | None = None

    def start(self) -> None:
        if self._started is None:
            self._started = time.monotonic()
            self._marks.append((self._started, 0))

    def reach(self, frames: int) -> None:
        self.start()
        self._marks.append((now := time.monotonic(), frames))
        while self._marks[1][0] < now - RATE_SECONDS:
            self._marks.popleft()

    @property
    def recent(self) -> float:
        """Over about the last `RATE_SECONDS`; 0 after so long a silence."""
        marks, now = tuple(self._marks), time.monotonic()
        if len(marks) < 2:
            return 0.0
        (first, before), (last, after) = marks[0], marks[-1]
        silent = now - last > max(RATE_SECONDS, 2 * (last - marks[-2][0]))
        return 0.0 if silent else (after - before) / (last - first)

    @property
    def overall(self) -> float:
        last, frames = self._marks[-1] if self._marks else (0.0, 0)
        return frames / (last - self._started) if frames and self._started else 0.0
