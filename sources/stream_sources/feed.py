"""Reading a source ahead, in a thread of its own, into uint8 batches of the model's size."""

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stream_sources.errors import SourceError
from stream_sources.images import Fit, Image, decode
from stream_sources.labels import UNLABELLED, Classes
from stream_sources.source import Frame, Reading, Source

DROP_REASONS = ("behind", "unreadable")
LIVE_WAIT_SECONDS = 0.1
_FRAMES_PER_DECODE_TASK = 8
_NAMES_TO_WARN_OF = 5


@dataclass(frozen=True)
class FeedOptions:
    fit: Fit
    classes: Classes
    batch_size: int
    max_frames: int | None = None


class Row(NamedTuple):
    """All that is known of a frame but its pixels."""

    frame: int
    time: float | None
    label: int
    path: str | None


@dataclass
class Batch:
    """The frames of one `take`, which may be none, and what has happened since the one before."""

    rows: list[Row] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    decode_seconds: float = 0.0
    last: bool = False
    error: str | None = None


class Feed:
    """A replayable source waits for `take`, and is cut into batches by frame number alone.

    A live source never waits. Its newest frames are kept, and leave when they fill a batch or the oldest
    has waited `LIVE_WAIT_SECONDS`.
    """

    def __init__(self, source: Source, options: FeedOptions, decoders: Executor) -> None:
        self._source, self._options, self._decoders = source, options, decoders
        self._reading = Reading(options.classes, self._warn)
        self._changed = threading.Condition()
        self._ready: deque[tuple[Row, Image]] = deque()
        self._news = Batch()
        self._first_ready_at, self._taken, self._ended = 0.0, 0, False
        self._unknown_names: set[str] = set()
        self._thread = threading.Thread(target=self._read, name=f"read {source.name}", daemon=True)

    def take(self, timeout: float) -> tuple[Batch, Image]:
        """The next batch and its pixels [N, H, W, 3]. With nothing due after `timeout`, it has no rows."""
        if self._thread.ident is None and not self._ended:  # only now, so that the first frames are fresh
            self._thread.start()
        deadline, limit = time.monotonic() + timeout, self._options.max_frames
        with self._changed:
            while (wait := min(deadline, due := self._due_at()) - time.monotonic()) > 0:
                self._changed.wait(wait)
            count = len(self._ready) if due <= deadline else 0
            taken = [
                self._ready.popleft()
                for _ in range(count if limit is None else min(count, limit - self._taken))
            ]
            self._taken += len(taken)
            batch, self._news = self._news, Batch(error=self._news.error)
            batch.last = self._taken == limit or (self._ended and not self._ready)
            self._changed.notify_all()
        if batch.last:
            self.stop()
        batch.rows = [row for row, _ in taken]
        empty = np.empty((0, *self._options.fit.size, 3), np.uint8)
        return batch, np.stack([image for _, image in taken]) if taken else empty

    def stop(self) -> None:
        """Read no more. The next `take` hands over what is ready and is the last."""
        with self._changed:
            self._reading.stopped.set()
            self._ended = True
            self._changed.notify_all()

    def join(self, timeout: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _due_at(self) -> float:
        live = self._source.live
        if self._ended or len(self._ready) >= (self._options.batch_size if live else 1):
            return 0.0
        return self._first_ready_at + LIVE_WAIT_SECONDS if self._ready else float("inf")

    def _warn(self, message: str) -> None:
        with self._changed:
            self._news.warnings.append(message)

    def _read(self) -> None:
        live, group = self._source.live, list[tuple[Row, Frame]]()
        error, started = None, time.perf_counter()
        try:
            try:
                for item in self._numbered():
                    group.append(item)
                    if live or len(group) == self._options.batch_size:
                        full, group = group, []
                        self._deliver(full, started)
                        started = time.perf_counter()
                    if self._reading.stopped.is_set():
                        return
            finally:  # also the frames that came before a fault
                self._deliver(group, started)
        except Exception as fault:  # a user's iterable or plug-in can raise anything
            error = str(fault) if isinstance(fault, SourceError) else f"Reading failed with {fault!r}."
        finally:
            with self._changed:
                self._news.error, self._ended = error, True
                self._changed.notify_all()

    def _numbered(self) -> Iterator[tuple[Row, Frame]]:
        frames = self._source.frames(self._reading)
        limit = None if self._source.live else self._options.max_frames
        for number, frame in enumerate(itertools.islice(frames, limit)):
            row = Row(number, frame.time, self._class_of(frame), frame.path)
            if isinstance(frame.image, np.ndarray):  # at once: it may be large, or a buffer that is reused
                fitted = self._options.fit(frame.image)
                frame = Frame(fitted.copy() if fitted is frame.image else fitted)
            yield row, frame

    def _class_of(self, frame: Frame) -> int:
        if (found := self._options.classes.match(frame.label, frame.label_name)) is not None:
            return found
        name = str(frame.label_name)
        if len(self._unknown_names) < _NAMES_TO_WARN_OF and name not in self._unknown_names:
            self._unknown_names.add(name)
            self._warn(
                f"The label {name!r} is not one of the model's classes. Its frames count as unlabelled."
            )
        return UNLABELLED

    def _decode(self, group: list[tuple[Row, Frame]]) -> list[tuple[Row, Image]]:
        decoded = []
        for row, frame in group:
            try:
                decoded.append((row, self._options.fit(decode(frame.image))))
            except SourceError as error:
                with self._changed:
                    self._news.dropped["unreadable"] += 1
                    self._warn(f"Skipped {row.path or f'frame {row.frame}'}: {error}.")
        return decoded

    def _deliver(self, group: list[tuple[Row, Frame]], started: float) -> None:
        if self._reading.stopped.is_set():
            return
        if self._source.live:  # the time spent waiting for the camera is not decoding
            started = time.perf_counter()
        step = _FRAMES_PER_DECODE_TASK
        tasks = [group[start : start + step] for start in range(0, len(group), step)]
        encoded = len(tasks) > 1 and not isinstance(group[0][1].image, np.ndarray)
        decoded = [
            item for done in (self._decoders.map if encoded else map)(self._decode, tasks) for item in done
        ]
        seconds = time.perf_counter() - started
        with self._changed:
            if not self._source.live:
                self._changed.wait_for(lambda: not self._ready or self._ended)
            if self._ended:
                return
            if not self._ready:
                self._first_ready_at = time.monotonic()
            self._ready.extend(decoded)
            self._news.decode_seconds += seconds
            while len(self._ready) > self._options.batch_size:
                self._ready.popleft()
                self._news.dropped["behind"] += 1
            self._changed.notify_all()
