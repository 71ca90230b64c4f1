"""Live sources: one reader that never pauses, and for each stream the newest of its frames."""

import threading
import time
from collections import deque
from dataclasses import dataclass
from functools import partial

from stream_sources.errors import OutsidePicture, SourceError
from stream_sources.feed import Batch, Feed, FeedOptions, Position, Row, unfit
from stream_sources.images import Image, bits_of, eight_bits, load, size_of
from stream_sources.labels import Classes
from stream_sources.source import Frame, Reading, Source

LIVE_WAIT_SECONDS = 0.1
RETRYING = " Trying until it answers."
MOST_READERS = 4
"""A thread that is stuck in a driver cannot be ended, so only this many are ever spent on one source."""


class Connection:
    """Reads one live source for all the feeds that look at it, and keeps track of its outages."""

    def __init__(self, source: Source, classes: Classes) -> None:
        self._source, self._classes, self._lock = source, classes, threading.RLock()
        self._feeds: list[LiveFeed] = []
        self._readers: list[threading.Thread] = []
        self._stopped = threading.Event()
        self._heard_at = 0.0
        self._problem: str | None = None
        self.connected = self.closed = False

    def attach(self, feed: LiveFeed) -> bool:
        """False if the connection is over."""
        with self._lock:
            if not self.closed:
                self._feeds = [*self._feeds, feed]
                if self._problem:
                    feed.warn(self._problem)
            return not self.closed

    def detach(self, feed: LiveFeed) -> None:
        with self._lock:
            self._feeds = [other for other in self._feeds if other is not feed]
            if not self._feeds:
                self.closed = True
                self._stopped.set()

    def supervise(self) -> None:
        """Start the reader, and replace one that is silent: a read can block for ever, whatever its limit."""
        with self._lock:
            patience, silence = self._source.patience, time.monotonic() - self._heard_at
            if not self._readers:
                self._heard_at = time.monotonic()
            elif self.connected and patience is not None and silence > patience:
                self._lost(self._stopped, f"The camera has sent nothing for {silence:.0f} s.")
                self._stopped.set()
            elif not self._stopped.is_set():
                return
            self._readers = [reader for reader in self._readers if reader.is_alive()]
            if not self.closed and len(self._readers) < MOST_READERS:
                self._stopped, name = threading.Event(), f"read {self._source.name}"
                self._readers.append(threading.Thread(None, self._read, name, [self._stopped], daemon=True))
                self._readers[-1].start()

    def join(self, timeout: float) -> None:
        if self._readers:
            self._readers[-1].join(timeout)

    def _read(self, stopped: threading.Event) -> None:
        fault, reading = None, Reading(self._classes, self._warn, stopped, partial(self._lost, stopped))
        try:
            for frame in self._source.frames(reading):
                with self._lock:
                    if stopped.is_set():  # what a reader finds after it was given up is stale
                        return
                    now = time.monotonic()
                    gap = now - self._heard_at if self._problem else None
                    self._heard_at, self._problem, self.connected = now, None, True
                if gap is not None:
                    self._warn(f"The camera is back after {gap:.0f} s.")
                for feed in self._feeds:
                    feed.offer(frame, gap)
        except Exception as error:  # a plug-in can raise anything
            fault = error
        with self._lock:
            if not stopped.is_set():
                self.closed = True
                for feed in self._feeds:
                    feed.end(fault)

    def _lost(self, stopped: threading.Event, reason: str) -> None:
        with self._lock:
            if not stopped.is_set() and (problem := reason + RETRYING) != self._problem:
                self._problem, self.connected = problem, False
                self._warn(problem)

    def _warn(self, message: str) -> None:
        for feed in self._feeds:
            feed.warn(message)


@dataclass
class _Kept:
    row: Row
    image: Image
    gap: float | None
    since: float


class LiveFeed(Feed):
    """Keeps the newest frames. They leave when they fill a batch or the oldest has waited long enough."""

    def __init__(self, source: Source, options: FeedOptions, shared: Connection | None) -> None:
        super().__init__(source, options)
        self._ready: deque[_Kept] = deque()
        self._news, self._number, self._taken = Batch(), options.start.frame, 0
        self._started = self._ever_fitted = self._skipping = False
        self._next_due, self._gap, self._bits = 0.0, 0.0, 12
        if shared is None or not shared.attach(self):
            (shared := Connection(source, options.classes)).attach(self)
        self.connection = shared

    def stop(self) -> None:
        self.end()
        self.connection.detach(self)

    def join(self, timeout: float) -> None:
        self.connection.join(timeout)

    def offer(self, frame: Frame, gap: float | None) -> None:
        """Called by the reader. A fault here ends this stream, and no other on the same camera."""
        if not self._started or self._ended:
            return
        self._gap += gap or 0
        started = time.monotonic()
        try:
            kept = self._keep(frame, started) if self._within_rate(started) else "rate_limit"
        except Exception as fault:
            self.end(fault)
            return
        with self._changed:
            if self._ended:
                return
            self._number += 1
            if isinstance(kept, str):
                self._news.dropped[kept] += 1
                return
            self._news.decode_seconds += time.monotonic() - started
            self._ready.append(kept)
            if len(self._ready) > self._options.batch_size:
                self._news.dropped["behind"] += 1
                if earlier := self._ready.popleft().gap:
                    self._ready[0].gap = earlier + (self._ready[0].gap or 0)
            if len(self._ready) in (1, self._options.batch_size):
                self._changed.notify_all()

    def _within_rate(self, now: float) -> bool:
        """Half an interval of slack, so that jitter costs a camera that runs at the limit no frames."""
        if (fps := self._options.fps) is None:
            return True
        if within := now >= self._next_due - 0.5 / fps:
            self._next_due = max(self._next_due, now) + 1 / fps
        return within

    def _keep(self, frame: Frame, now: float) -> _Kept | str:
        row = self._row(self._number, frame)
        try:
            fitted = self._fitted(samples := load(frame.image))
        except SourceError as error:
            if isinstance(error, OutsidePicture) and not self._ever_fitted:
                raise SourceError(f"Cannot use {unfit(row, error)}") from error
            if not self._skipping:
                self.warn(f"Skipping frames, from {unfit(row, error)}")
            self._skipping = True
            return "unreadable"
        if (bits := bits_of(samples)) > 8 and fitted.any():  # one sensor: its depth can only prove greater
            self._bits = bits = max(self._bits, bits)
        gap, self._gap, self._skipping, self._ever_fitted = self._gap, 0.0, False, True
        return _Kept(row._replace(size=size_of(samples)), eight_bits(fitted, bits), gap or None, now)

    def _next(self, timeout: float) -> tuple[Batch, list[Image]]:
        self._started = True
        if not self._ended:
            self.connection.supervise()
        deadline, limit, taken = time.monotonic() + timeout, self._options.max_frames, list[_Kept]()
        with self._changed:
            while (wait := min(deadline, due := self._due_at()) - time.monotonic()) > 0:
                self._changed.wait(wait)
            while due <= deadline and self._ready and self._taken != limit:
                if taken and self._ready[0].gap:
                    break
                taken.append(self._ready.popleft())
                self._taken += 1
            batch, self._news = self._news, Batch()
            batch.last = self._taken == limit or (self._ended and not self._ready)
            batch.position = Position(self._number)
        batch.rows, batch.gap = [kept.row for kept in taken], taken[0].gap if taken else None
        batch.connected = self.connection.connected
        return batch, [kept.image for kept in taken]

    def _due_at(self) -> float:
        if self._ended or len(self._ready) >= self._options.batch_size:
            return 0.0
        return self._ready[0].since + LIVE_WAIT_SECONDS if self._ready else float("inf")
