"""Writing files so that a crash or a full disk leaves the old content or the new, and nothing between."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stream_engine.errors import UsageError


def check_target(path: Path, overwrite: bool) -> None:
    """Refuse, before any work is done, a file that could not or should not be written."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}. It must name a file in a folder that exists and is writable.")
    if path.exists() and not overwrite:
        raise UsageError(f"{path} exists. Choose another name, or pass --overwrite.")


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the name only once it is whole."""
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)
