"""Labelled images, by domain and row, from which benchmark streams are made."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stream_sources.errors import SourceError
from stream_sources.images import Image, Stored
from stream_sources.labels import UNLABELLED
from stream_sources.shifts.corruptions import CLEAN, domain_name, parse_domain
from stream_sources.shifts.names import check_name
from stream_sources.source import Frame, Reading


class Domain(ABC):
    """Images with random access. `labels` are the model's class ids, or -1."""

    labels: NDArray[np.int64]
    fingerprint: int
    """Changes when the images do, so that results of other data are not reused."""

    @abstractmethod
    def image(self, row: int) -> Image | Stored: ...


class FrameDomain(Domain):
    """Holds encoded images as they are, and files by name."""

    def __init__(self, frames: Sequence[Frame], reading: Reading) -> None:
        self._images = [frame.image for frame in frames]
        found = [reading.classes.match(frame.label, frame.label_name) for frame in frames]
        if unknown := sorted(
            {str(f.label_name) for f, label in zip(frames, found, strict=True) if label is None}
        ):
            reading.warn(f"Labels that are not the model's classes are not scored: {', '.join(unknown[:5])}.")
        self.labels = np.array([UNLABELLED if label is None else label for label in found], np.int64)
        self.fingerprint = 0
        for image in self._images:
            self.fingerprint = zlib.crc32(_identity(image), self.fingerprint)

    def image(self, row: int) -> Image | Stored:
        return self._images[row]


def _identity(image: Image | Stored) -> bytes:
    if isinstance(image, Path):
        return file_identity(image)
    return image.tobytes() if isinstance(image, np.ndarray) else image if isinstance(image, bytes) else b""


def file_identity(path: Path) -> bytes:
    status = path.stat() if path.exists() else None
    return ascii((path.name, status and (status.st_size, status.st_mtime_ns))).encode()


class Dataset:
    """Either `stored` domains, each read when first used, or clean images on which shifts are `generated`.

    The two are never mixed, so that a published result cannot silently include regenerated images.
    """

    def __init__(
        self, stored: Mapping[str, Callable[[], Domain]], visited: Sequence[str], generated: bool = False
    ) -> None:
        self._readers, self._domains = dict(stored), dict[str, Domain]()
        self.visited, self.generated = list(visited), generated
        """The domains of a stream by default, in order."""

    def canonical(self, name: str) -> str:
        """A domain's name as streams use it: `fog` for `fog:5`."""
        if self.generated:
            return domain_name(*parse_domain(name))
        name = name if name in self._readers else name.removesuffix(":5")
        check_name("domain", name, self._readers)
        return name

    def domain(self, name: str) -> Domain:
        """The stored images behind a domain: the clean ones, if it is generated."""
        name = self.canonical(name)
        key = CLEAN if self.generated else name
        if key not in self._domains:
            self._domains[key] = found = self._readers[key]()
            if not (found.labels >= 0).any():
                raise SourceError(
                    f"No image of the domain {key!r} has a label among the model's classes. "
                    "Give it a label column, or subfolders named after the classes (see --classes)."
                )
        return self._domains[key]

    def __getstate__(self) -> dict[str, object]:
        """Another process gets the domains that have been read, and reads no more."""
        return vars(self) | {"_readers": dict.fromkeys(self._readers)}
