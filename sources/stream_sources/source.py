"""What a source is: a named series of frames."""

import itertools
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from stream_sources.errors import SourceError
from stream_sources.images import Image, Stored
from stream_sources.labels import Classes


@dataclass(slots=True)
class Frame:
    """`image` is uint8 RGB [H, W, 3], or something to decode later: file contents, a path or a function."""

    image: Image | Stored
    time: float | None = None
    label: int | None = None
    label_name: str | None = None
    path: str | None = None
    domain: str | None = None
    mark: Any = None
    """What the source's `cursor` needs to know of the frames up to this one."""
    flush: bool = False
    """No further frame is ready, so the batch leaves without waiting to be full."""


@dataclass(frozen=True)
class Reading:
    """What a source may use while it is read: the model's classes, a way to warn, and the stop signal."""

    classes: Classes
    warn: Callable[[str], None]
    stopped: threading.Event = field(default_factory=threading.Event)
    lost: Callable[[str], None] = lambda reason: None
    """A live source calls this, with the reason, when an outage begins. Its next frame ends the outage."""


class Source(ABC):
    """Making one checks what can be checked at once; `frames` opens it, possibly in another process."""

    name: str
    total: int | None = None
    """The number of frames, as a hint for progress."""
    live: bool = False
    """A live source does not wait: frames that the learner has no time for are dropped."""
    video: bool = False
    """Video frames are fitted whole by default."""
    portable: bool = True
    """Whether it can be pickled and read in another process."""
    patience: float | None = None
    """Seconds without a frame or a call of `lost` after which a live source is opened afresh."""
    frame_labels: Mapping[int, str] | None = None
    """Labels by frame number, from a label file. They replace the source's own."""
    remarks: tuple[str, ...] = ()
    """Warnings from when it was opened, which come with the first batch."""

    @property
    def endless(self) -> bool:
        return self.live

    @property
    def seekable(self) -> bool:
        """Whether reading it again gives the same frames. If not, resuming only continues their numbers."""
        return not self.live

    @property
    def identity(self) -> str:
        """Tells this source from others across runs. It is stored and shown, so it holds no secret."""
        return f"{type(self).__name__} {self.name}"

    @property
    def address(self) -> Hashable:
        """Live sources with equal addresses share one connection. It is never stored or shown."""
        return id(self)

    @abstractmethod
    def frames(self, reading: Reading) -> Iterator[Frame]:
        """Yield frames in order. Raise `SourceError` if the source breaks."""

    def frames_from(self, reading: Reading, first: int) -> Iterator[Frame]:
        """The frames from number `first` on. Override this if the source can seek."""
        return itertools.islice(self.frames(reading), first, None)

    def cursor(self, frame: Frame) -> str:
        """Text by which `resume` recognises the last frame that was read."""
        image, content = frame.image, b""
        if isinstance(image, np.ndarray):
            content = image[:: 1 + len(image) // 32].tobytes()
        elif isinstance(image, bytes):
            content = image
        elif isinstance(image, Path):
            with suppress(OSError), image.open("rb") as file:
                content = file.read(1 << 20)
        return f"{zlib.crc32(content, zlib.crc32(ascii(frame.mark).encode())):08x}"

    def resume(self, reading: Reading, count: int, cursor: str | None) -> Iterator[Frame]:
        """The frames after the first `count`, provided that the last of those is still the same."""
        frames = self.frames_from(reading, max(0, count - 1))
        if count and ((last := next(frames, None)) is None or cursor not in (None, self.cursor(last))):
            raise SourceError(
                f"{self.identity} has changed since its first {count:,} frames were read, so going on "
                "would skip or repeat frames. Put it back as it was, or start afresh with a new state."
            )
        return frames
