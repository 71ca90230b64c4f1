"""Image files: one, a folder of them, or those that a pattern matches."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from natsort import natsorted, ns

from stream_sources.errors import SourceError
from stream_sources.source import Frame, Reading, Source

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".pgm", ".ppm", ".avif", ".gif")
PATTERN = re.compile(r"[*?[]")


def is_image(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def printable(path: str | os.PathLike[str]) -> str:
    """A path as valid text, with bytes that are not UTF-8 escaped."""
    return os.fsencode(path).decode(errors="backslashreplace")


class ImageFiles(Source):
    """The files in the order given. Folders below `root` are labels if at least half of them name classes."""

    def __init__(self, paths: list[str], root: str) -> None:
        self._paths, self._root, self._base = paths, PurePath(root), Path.cwd()
        self.name = printable((self._base / root).resolve().name) or "images"
        self.total = len(paths)

    @classmethod
    def in_folder(cls, folder: str) -> "ImageFiles":
        return cls._found(glob.iglob(f"{glob.escape(folder.rstrip('/'))}/**", recursive=True), folder, folder)  # noqa: PTH207

    @classmethod
    def matching(cls, pattern: str) -> "ImageFiles":
        root = PATTERN.split(pattern, maxsplit=1)[0].rpartition(os.sep)[0]
        return cls._found(glob.iglob(pattern, recursive=True), root, pattern)  # noqa: PTH207

    @classmethod
    def _found(cls, paths: Iterable[str], root: str, text: str) -> "ImageFiles":
        """In natural order, so that frame2 precedes frame10. glob leaves hidden files out."""
        if not (images := natsorted(filter(is_image, paths), alg=ns.IGNORECASE)):
            raise SourceError(
                f"There are no images in {text} (looked for {' '.join(SUFFIXES)}). "
                "Name video, Arrow and Parquet files one by one."
            )
        return cls(images, root)

    def frames(self, reading: Reading) -> Iterator[Frame]:
        folders = {path.rpartition(os.sep)[0] for path in self._paths}
        labels = {folder: PurePath(folder).name for folder in folders if PurePath(folder) != self._root}
        names = set(labels.values())
        if 2 * sum(reading.classes.find(name) is not None for name in names) < len(names):
            reading.warn(
                f"Subfolders such as {printable(min(names))!r} are not the model's classes: no labels."
            )
            labels = {}
        for path in self._paths:
            label = labels.get(path.rpartition(os.sep)[0])
            yield Frame(self._base / path, label_name=label, path=printable(path))
