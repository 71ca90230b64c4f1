"""Which files are images, and the order they come in."""

import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".pgm",
    ".ppm",
    ".avif",
    ".gif",
)
_SYSTEM_FOLDERS = frozenset(
    {"__MACOSX", "@eaDir", "@Recycle", "@Recently-Snapshot", "#recycle", "#snapshot", "lost+found"}
    | {"$RECYCLE.BIN", "$Recycle.Bin", "RECYCLER", "System Volume Information"}
)
_NUMBER = re.compile(r"0*([0-9]+)")
_NAMES_AT_ONCE = 4096


def is_image(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def is_stray(name: str) -> bool:
    """Hidden files, and the folders where systems keep thumbnails, forks and deleted files."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def printable(path: str | os.PathLike[str]) -> str:
    """A path as valid text, with bytes that are not UTF-8 escaped."""
    return os.fsencode(path).decode(errors="backslashreplace")


def entries(folder: str) -> Iterator[tuple[str, bool]]:
    """The names of a folder's images and subfolders, and whether each is a subfolder."""
    with os.scandir(folder) as found:
        for entry in found:
            if is_stray(entry.name):
                continue
            if entry.is_dir():
                if not (entry.is_symlink() and _leads_back(entry.path)):
                    yield entry.name, True
            elif is_image(entry.name) and (entry.is_file() or entry.is_symlink()):
                yield entry.name, False


def _leads_back(link: str) -> bool:
    path = Path(link).absolute()
    target = path.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in path.parents)


def images_below(folder: str, prefix: str = "") -> Iterator[str]:
    """Paths relative to the folder, in no order."""
    for name, is_folder in entries(folder):
        if is_folder:
            yield from images_below(folder + os.sep + name, prefix + name + os.sep)
        else:
            yield prefix + name


def natural_key(path: str) -> tuple[bytes, bytes]:
    """Sorts frame2 before frame10, whatever the case. Only equal paths have equal keys."""
    parts = _NUMBER.split(path.lower() if path.isascii() else unicodedata.normalize("NFD", path).casefold())
    parts[1::2] = [f"\1{chr(len(digits))}{digits}" for digits in parts[1::2]]
    return "".join(parts).encode(errors="surrogateescape"), os.fsencode(path)


class Names:
    """Paths packed into buffers, at a few bytes more than their text. A list takes four times that."""

    def __init__(self, paths: Iterable[str], sort: bool) -> None:
        pairs, names, keys = map(natural_key, paths), [], []
        pool = pa.system_memory_pool()  # Arrow's own keeps what is freed
        while some := list(itertools.islice(pairs, _NAMES_AT_ONCE)):
            keys.append(pa.array([key for key, _ in some], pa.binary(), memory_pool=pool))
            names.append(pa.array([name for _, name in some], pa.binary(), memory_pool=pool))
        self._packed = pa.chunked_array(names, pa.binary())
        if sort:
            columns = {"key": pa.chunked_array(keys, pa.binary()), "name": self._packed}
            order = pc.sort_indices(
                pa.table(columns), [(name, "ascending") for name in columns], memory_pool=pool
            )
            del keys, columns
            self._packed = pc.take(self._packed, order, memory_pool=pool)
            del names, order
            pool.release_unused()

    def __len__(self) -> int:
        return len(self._packed)

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _NAMES_AT_ONCE):
            yield from map(os.fsdecode, self._packed[start : start + _NAMES_AT_ONCE].to_pylist())
