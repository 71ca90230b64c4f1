"""Reading a replayable source ahead, in a thread of its own."""

import itertools
import json
import math
import threading
import time
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stream_sources.errors import OutsidePicture, SourceError
from stream_sources.feed import Batch, Feed, FeedOptions, Position, Row, unfit
from stream_sources.images import Fleeting, Image, Samples, Stored, bits_of, eight_bits, load, size_of
from stream_sources.source import Frame, Reading, Source

FRAMES_TO_SETTLE_DEPTH = 8
_FRAMES_PER_DECODE_TASK = 8
_TIMESTAMP_ROUNDING = 0.001


class _Fitted(NamedTuple):
    samples: Samples
    bits: int
    original_size: tuple[int, int]


Decoded = _Fitted | SourceError


@dataclass
class _Group:
    """The frames of the batch that is being read, and the last frame seen, whether or not it was kept."""

    started: float = field(default_factory=time.perf_counter)
    rows: list[Row] = field(default_factory=list)
    images: list[Decoded | Image | Stored] = field(default_factory=list)
    left_out: int = 0
    last: Frame | None = None
    cursor: str | None = None


class ReplayableFeed(Feed):
    """Waits for `take`, and cuts batches by counting frames.

    All that it remembers from one batch to the next is in the cursor, so resuming changes nothing.
    """

    def __init__(self, source: Source, options: FeedOptions, decoders: Executor) -> None:
        super().__init__(source, options)
        self._decoders, self._reading = decoders, Reading(options.classes, self.warn)
        self._ready: tuple[Batch, list[Image]] | None = None
        self._position, self._number = options.start, options.start.frame
        self._time: float | None = None
        self._deep_frames, self._warned_of_depth = 0, False
        self._thread = threading.Thread(target=self._read, name=f"read {source.name}", daemon=True)

    def _next(self, timeout: float) -> tuple[Batch, list[Image]]:
        with self._changed:
            if self._thread.ident is None and not self._ended:
                self._thread.start()
            self._changed.wait_for(lambda: self._ready or self._ended, timeout)
            (batch, images), self._ready = self._ready or (Batch(position=self._position), []), None
            self._position, batch.last = batch.position, self._ended
            self._changed.notify_all()
        return batch, images

    def stop(self) -> None:
        self.end()
        self._reading.stopped.set()

    def join(self, timeout: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _read(self) -> None:
        options, group, cursor = self._options, _Group(), None
        skipped = self._number if self._source.seekable else 0
        left = None if options.max_frames is None else max(0, options.max_frames - skipped)
        try:
            if options.start.cursor is not None:
                cursor, self._time, self._deep_frames = json.loads(options.start.cursor)
            try:
                for frame in itertools.islice(self._source.resume(self._reading, skipped, cursor), left):
                    self._add(group, frame)
                    if frame.flush or len(group.rows) == options.batch_size:
                        full, group = group, _Group()
                        self._deliver(full)
                        group.started = time.perf_counter()
                    if self._ended:
                        return
            finally:  # also the frames that came before a fault
                self._deliver(group)
        except Exception as fault:  # a user's iterable or plug-in can raise anything
            self.end(fault)
        finally:
            self.end()

    def _add(self, group: _Group, frame: Frame) -> None:
        at_once = isinstance(frame.image, np.ndarray | Fleeting)  # the next frame may overwrite these
        if self._within_rate(frame.time):
            row = self._row(self._number, frame)
            image = self._decode(frame.image) if at_once else frame.image
            if isinstance(image, OutsidePicture) and self._source.video and not self._number:
                raise SourceError(f"Cannot use {unfit(row, image)}")
            group.rows.append(row)
            group.images.append(image)
        else:
            group.left_out += 1
        group.last, group.cursor = frame, self._source.cursor(frame) if at_once else None
        self._number, self._time = self._number + 1, frame.time

    def _within_rate(self, now: float | None) -> bool:
        """The first frame of each interval is kept."""
        if (fps := self._options.fps) is None or now is None or self._time is None:
            return True
        before, after = (math.floor((moment + _TIMESTAMP_ROUNDING) * fps) for moment in (self._time, now))
        return before != after

    def _decode(self, image: Decoded | Image | Stored) -> Decoded:
        if isinstance(image, Decoded):
            return image
        try:
            return _Fitted(self._fitted(samples := load(image)), bits_of(samples), size_of(samples))
        except SourceError as error:
            return error

    def _deliver(self, group: _Group) -> None:
        if self._ended or group.last is None:
            return
        step, batch, images = _FRAMES_PER_DECODE_TASK, Batch(), []
        tasks = [group.images[start : start + step] for start in range(0, len(group.images), step)]
        run = self._decoders.map if len(tasks) > 1 and group.cursor is None else map
        decoded = itertools.chain.from_iterable(run(lambda task: list(map(self._decode, task)), tasks))
        for row, result in zip(group.rows, decoded, strict=True):
            if isinstance(result, SourceError):
                batch.dropped["unreadable"] += 1
                batch.warnings.append(f"Skipped {unfit(row, result)}")
            else:
                batch.rows.append(row._replace(size=result.original_size))
                images.append(
                    eight_bits(result.samples, self._steady_depth(row, result.samples, result.bits))
                )
        if group.left_out:
            batch.dropped["rate_limit"] = group.left_out
        memory = [group.cursor or self._source.cursor(group.last), self._time, self._deep_frames]
        batch.position = Position(self._number, json.dumps(memory, default=float))
        batch.decode_seconds = time.perf_counter() - group.started
        with self._changed:
            self._changed.wait_for(lambda: not self._ready or self._ended)
            if not self._ended:
                self._ready = batch, images
                self._changed.notify_all()

    def _steady_depth(self, row: Row, samples: Samples, bits: int) -> int:
        """A dark frame of a 16-bit sensor looks like 12-bit data, but must stay dark."""
        if bits == 16 and samples.any():
            self._deep_frames = min(self._deep_frames + 1, FRAMES_TO_SETTLE_DEPTH)
        elif bits == 12 and self._deep_frames:
            bits = 16 if self._deep_frames == FRAMES_TO_SETTLE_DEPTH else 12
            if not self._warned_of_depth:
                self._warned_of_depth = True
                self.warn(
                    f"{row.path or f'Frame {row.frame}'} has no value above 4,095, unlike earlier images, "
                    f"and is read as {bits}-bit. Give each kind of sensor a stream of its own."
                )
        return bits
