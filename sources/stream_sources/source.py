"""What a source is: a named series of frames."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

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


@dataclass(frozen=True)
class Reading:
    """What a source may use while it is read: the model's classes, a way to warn, and the stop signal."""

    classes: Classes
    warn: Callable[[str], None]
    stopped: threading.Event = field(default_factory=threading.Event)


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

    @abstractmethod
    def frames(self, reading: Reading) -> Iterator[Frame]:
        """Yield frames in order. Raise `SourceError` if the source breaks."""
