"""Running figures for one stream. The supervisor writes them; other threads only read."""

import time
from bisect import bisect_left
from collections import Counter, deque

import numpy as np

from stream_engine.runtime.adapter import Answers, GuardReport, Learned
from stream_sources.feed import DROP_REASONS, Batch
from stream_sources.labels import UNLABELLED

STAGES = ("decode", "infer", "learn", "total")
BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, float("inf"))
WINDOW_FRAMES, RATE_SECONDS = 1000, 10.0


class Latency:
    def __init__(self) -> None:
        self.counts, self.seconds = [0] * len(BUCKETS), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.seconds += seconds


class StreamStats:
    def __init__(self, method: str, total: int | None) -> None:
        self.method, self.total = method, total
        self.running = False
        self.frames = self.updates = 0
        self.score = (0, 0)
        """Correct and labelled frames, replaced together so that a reader never sees half a change."""
        self.dropped = Counter(dict.fromkeys((*DROP_REASONS, "failed"), 0))
        self.latency = {stage: Latency() for stage in STAGES}
        self.guard: GuardReport | None = None
        self.last_class: int | None = None
        self._recent_hits, self._recent_confidence = np.empty(0, bool), np.empty(0, np.float32)
        self._arrivals: deque[tuple[float, int]] = deque()
        self._started: float | None = None

    def taken(self, batch: Batch) -> None:
        self.dropped.update(batch.dropped)
        if batch.rows:
            self.latency["decode"].observe(batch.decode_seconds)
            if self._started is None:
                self._started = time.monotonic()
                self._arrivals.append((self._started, 0))

    def answered(self, batch: Batch, answers: Answers, age: float) -> None:
        classes, labels = answers.columns["class_id"], np.array([row.label for row in batch.rows])
        hits = (classes == labels)[labels != UNLABELLED]
        self.frames += len(classes)
        self.score = (self.score[0] + int(hits.sum()), self.score[1] + len(hits))
        self.last_class = int(classes[-1])
        self._recent_hits = np.append(self._recent_hits, hits)[-WINDOW_FRAMES:]
        self._recent_confidence = np.append(self._recent_confidence, answers.columns["confidence"])[
            -WINDOW_FRAMES:
        ]
        self.latency["infer"].observe(answers.seconds)
        self.latency["total"].observe(max(0.0, age))
        self._arrivals.append((now := time.monotonic(), self.frames))
        while self._arrivals[1][0] < now - RATE_SECONDS:
            self._arrivals.popleft()

    def learned(self, learned: Learned) -> None:
        if learned.version != self.updates:
            self.latency["learn"].observe(learned.seconds)
        self.updates, self.guard = learned.version, learned.guard

    @property
    def accuracy(self) -> float | None:
        correct, labelled = self.score
        return correct / labelled if labelled else None

    @property
    def recent_accuracy(self) -> float | None:
        return float(self._recent_hits.mean()) if len(self._recent_hits) else None

    @property
    def recent_confidence(self) -> float | None:
        return float(self._recent_confidence.mean()) if len(self._recent_confidence) else None

    @property
    def rate(self) -> float:
        """Frames a second over about the last `RATE_SECONDS`; 0 after so long a silence."""
        arrivals, now = tuple(self._arrivals), time.monotonic()
        if len(arrivals) < 2:
            return 0.0
        (first, before), (last, after) = arrivals[0], arrivals[-1]
        silent = now - last > max(RATE_SECONDS, 2 * (last - arrivals[-2][0]))
        return 0.0 if silent else (after - before) / (last - first)

    @property
    def mean_rate(self) -> float:
        """Frames a second from the first batch to the latest answer."""
        return self.frames / (self._arrivals[-1][0] - self._started) if self.frames and self._started else 0.0
