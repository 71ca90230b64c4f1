"""Image files: one, a folder of them, or those that a pattern matches."""

import glob
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from stream_sources.errors import SourceError
from stream_sources.labels import Classes
from stream_sources.readers.listing import SUFFIXES, Names, images_below, is_image, is_stray, printable
from stream_sources.source import Frame, Reading, Source

PATTERN = re.compile(r"[*?[]")


class Folder(Source):
    """Images below `root`, known by their paths from there."""

    def __init__(self, root: str) -> None:
        self._prefix = root and root.rstrip(os.sep) + os.sep
        self.root = Path(root).absolute()
        self.name = printable(self.root.resolve().name) or "images"

    def _shown(self, path: str) -> str:
        return printable(self._prefix + path)


class ImageFiles(Folder):
    """A list of files that is fixed when the source is opened."""

    def __init__(self, root: str, paths: Names, chosen_by: str = "") -> None:
        super().__init__(root)
        self.paths, self.total, self._chosen_by = paths, len(paths), chosen_by

    @classmethod
    def listed(cls, paths: list[str]) -> ImageFiles:
        """In the order given."""
        mixed = len({Path(path).is_absolute() for path in paths}) > 1
        root = "" if mixed else os.path.commonpath([Path(path).parent for path in paths])
        names = [str(Path(path).relative_to(root) if root else path) for path in paths]
        source = cls(root, Names(names, sort=False), names[0] if len(names) == 1 else "")
        if len(names) == 1:
            source.name = printable(Path(names[0]).stem)
        return source

    @classmethod
    def in_folder(cls, folder: str) -> ImageFiles:
        return cls(folder, _found(images_below(folder), folder))

    @classmethod
    def matching(cls, pattern: str) -> ImageFiles:
        root = "".join(PATTERN.split(pattern, maxsplit=1)[0].rpartition(os.sep)[:2])
        below = pattern.removeprefix(root)
        paths = filter(is_image, glob.iglob(below, root_dir=root or None, recursive=True))  # noqa: PTH207
        wanted = (path for path in paths if not any(map(is_stray, path.split(os.sep))))  # noqa: PTH206
        return cls(root, _found(wanted, pattern), below)

    @property
    def identity(self) -> str:
        return printable(Path(os.path.normpath(self.root), self._chosen_by))

    def frames(self, reading: Reading) -> Iterator[Frame]:
        return self.frames_from(reading, 0)

    def frames_from(self, reading: Reading, first: int) -> Iterator[Frame]:
        """Each frame's mark is a checksum of all the names up to it, so that an insertion shows."""
        folders = {path.rpartition(os.sep)[0] for path in self.paths}
        labels, checksum = folder_labels(folders, reading.classes), 0
        if not labels and (others := folders - {""}) and self.frame_labels is None:
            example = printable(Path(min(others)).name)
            reading.warn(f"Subfolders such as {example!r} are not the model's classes: no labels.")
        for number, path in enumerate(self.paths):
            checksum = zlib.crc32(os.fsencode(path), checksum)
            if number >= first:
                label = labels.get(path.rpartition(os.sep)[0])
                yield Frame(self.root / path, label_name=label, path=self._shown(path), mark=checksum)


def folder_labels(folders: Iterable[str], classes: Classes) -> dict[str, str]:
    """Subfolders' names are labels if at least half of them name classes, or the learner lives on labels."""
    labels = {folder: folder.rpartition(os.sep)[2] for folder in folders if folder}
    names = set(labels.values())
    known = sum(classes.find(name) is not None for name in names)
    return labels if classes.other_names == "expected" or 2 * known >= len(names) else {}


def _found(paths: Iterable[str], text: str) -> Names:
    if not (names := Names(paths, sort=True)):
        raise SourceError(
            f"There are no images in {printable(text)} (looked for {' '.join(SUFFIXES)}). "
            "Name video, Arrow and Parquet files one by one."
        )
    return names
