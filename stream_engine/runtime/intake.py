"""The source's side of a lane: one call at a time, which opens the source or takes its next batches."""

import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from stream_engine.runtime.job import Stream
from stream_engine.runtime.workers import Pixels, Workers
from stream_sources.feed import Batch, Position


class Intake:
    def __init__(
        self, name: str, stream: Stream, workers: Workers, wake: threading.Event, start: Position
    ) -> None:
        self._name, self._stream, self._workers, self._wake = name, stream, workers, wake
        self._call: Future[Any] | None = None
        self.asked_at, self.frames = 0.0, 0
        self.flowing = False
        """Whether it is live and its last batch had frames. It then asks only when given its turn."""
        self.seek(start)

    def seek(self, position: Position, *, lost: bool = False) -> None:
        """Open the source again. Unless its actor is `lost`, a call under way must end first, unheeded."""
        self.position = position
        """Where the source would resume after the batches handed over so far."""
        self.ended, self._opened, self._heeded = False, False, False
        self._call = None if lost else self._call

    @property
    def busy(self) -> bool:
        return self._call is not None

    def arrived(self) -> tuple[list[Batch], Pixels] | None:
        if self._call is None or not self._call.done() or self._workers.is_lost(self._call):
            return None
        call, self._call = self._call, None
        if not self._heeded or (taken := call.result()) is None:
            return None
        batches, pixels = taken
        batch = batches[-1]
        self.position, self.ended = batch.position, batch.last
        self.flowing = self._stream.source.live and bool(batch.rows) and not batch.last
        self.frames = len(batch.rows)
        return batches, pixels

    def ask(self, stop: bool, most: int = 1) -> None:
        """With `stop`, a source that could not give them again hands over the frames that it has ready."""
        if self._call is not None or self.ended:
            return
        if stop and (self._stream.source.seekable or not self._opened):
            self.ended = True
            return
        if self._opened:
            self._call = self._workers.take(self._name, stop, most)
        else:
            feed = replace(self._stream.feed, start=self.position)
            self._call = self._workers.open_source(self._name, self._stream, feed)
        self._opened, self._heeded, self.asked_at = True, True, time.monotonic()
        self._call.add_done_callback(lambda _: self._wake.set())
