"""What a stream asks of its source, and what it gets: uint8 batches of the model's size."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stream_sources.errors import SourceError
from stream_sources.images import Fit, Image, Samples
from stream_sources.labels import UNLABELLED, Classes
from stream_sources.region import Region
from stream_sources.source import Frame, Source

DROP_REASONS = ("behind", "rate_limit", "unreadable")
_NAMES_TO_WARN_OF = 5


class Position(NamedTuple):
    """The number of the next frame, and text that only the feed which gave it understands."""

    frame: int = 0
    cursor: str | None = None


@dataclass(frozen=True)
class FeedOptions:
    fit: Fit
    classes: Classes
    batch_size: int
    max_frames: int | None = None
    """A seekable source ends before the frame of this number; any other, this many frames after `start`."""
    start: Position = Position()
    fps: float | None = None
    """At most this many frames a second are kept, of sources that are live or whose frames have times."""
    region: Region | None = None


class Row(NamedTuple):
    """All that is known of a frame but its pixels."""

    frame: int
    time: float | None
    label: int
    path: str | None
    label_name: str | None = None
    """The label as the source gave it in words, whether or not it is one of the model's classes."""
    size: tuple[int, int] = (0, 0)
    """The width and height of the picture as it came."""


@dataclass
class Batch:
    """The frames of one `take`, which may be none, and what has happened since the one before."""

    rows: list[Row] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    decode_seconds: float = 0.0
    last: bool = False
    error: str | None = None
    position: Position = Position()
    """Where to resume after this batch. Its rows and drops lie before that, and no later batch's do."""
    gap: float | None = None
    """The seconds of an outage that ended just before the first row."""
    connected: bool = True
    """False while a live source has given no frame yet, or is in an outage."""


class Feed(ABC):
    """One stream's view of a source. Reading starts with the first `take`, so that live frames are fresh."""

    def __init__(self, source: Source, options: FeedOptions) -> None:
        self._source, self._options = source, options
        self._changed = threading.Condition()
        self._warnings = list(source.remarks)
        self._unknown_names: set[str] = set()
        self._ended = False
        self._error: str | None = None

    def take(self, timeout: float) -> tuple[Batch, Image]:
        """The next batch and its pixels [N, H, W, 3]. With nothing due after `timeout`, it has no rows."""
        batch, images = self._next(timeout)
        with self._changed:
            batch.warnings, self._warnings = self._warnings + batch.warnings, []
        if batch.last:
            batch.error = self._error
            self.stop()
        return batch, np.stack(images) if images else np.empty((0, *self._options.fit.size, 3), np.uint8)

    @abstractmethod
    def _next(self, timeout: float) -> tuple[Batch, list[Image]]: ...

    @abstractmethod
    def stop(self) -> None:
        """Read no more. What is ready is still handed over."""

    @abstractmethod
    def join(self, timeout: float) -> None: ...

    def end(self, fault: Exception | None = None) -> None:
        with self._changed:
            if fault is not None and not self._ended:
                known = isinstance(fault, SourceError)
                self._error = str(fault) if known else f"Reading failed with {fault!r}."
            self._ended = True
            self._changed.notify_all()

    def warn(self, message: str) -> None:
        with self._changed:
            self._warnings.append(message)

    def _fitted(self, samples: Samples) -> Samples:
        """Never a view: the original may be large, or a buffer that is reused."""
        region = self._options.region
        fitted = self._options.fit(part := region(samples) if region else samples)
        return fitted.copy() if fitted is part else fitted

    def _row(self, number: int, frame: Frame) -> Row:
        classes, labels = self._options.classes, self._source.frame_labels
        name = frame.label_name if labels is None else labels.get(number)
        found = classes.match(frame.label, name) if labels is None else classes.read(name or "")
        unknown = found is None and classes.other_names == "ignored"
        if unknown and len(self._unknown_names) < _NAMES_TO_WARN_OF and name not in self._unknown_names:
            self._unknown_names.add(str(name))
            self.warn(
                f"The label {name!r} is not one of the model's classes. Its frames count as unlabelled."
            )
        if labels is not None and found is not None and classes.find(name or "") is None:
            name = None  # the cell held a class id
        return Row(number, frame.time, UNLABELLED if found is None else found, frame.path, name)


def unfit(row: Row, error: SourceError) -> str:
    return f"{row.path or f'frame {row.frame}'}: {error}."
