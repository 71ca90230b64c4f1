"""Numbered checkpoints in a directory or an object store, with a bounded history."""

import re
import zipfile
import zlib
from collections.abc import Callable, Collection
from contextlib import suppress
from os import PathLike
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from stream_engine.errors import UsageError
from stream_engine.output.disk import sync
from stream_engine.state.checkpoint import Checkpoint, read_checkpoint, write_checkpoint

_NAME = re.compile(r"checkpoint-(\d+)\.zip")
_PARTIAL = "checkpoint.partial"
_SPACINGS = (1, 8, 64, 512)


class Damaged(Exception):
    """A checkpoint's bytes are not those that were written."""


def history(latest: int) -> set[int]:
    """The numbers worth keeping: the last three, and ever sparser ones before them. At most nine."""
    return {latest - 2} | {latest // step * step - back for step in _SPACINGS for back in (0, step)}


class Store:
    def __init__(self, where: str | PathLike[str]) -> None:
        self.shown = text = str(where)
        if "://" not in text:
            self.files, self.folder = fs.LocalFileSystem(), str(Path(text).expanduser().absolute())
        else:
            try:
                self.files, self.folder = fs.FileSystem.from_uri(text)
            except pa.ArrowException, OSError:  # its message repeats the URL, password and all
                raise UsageError(
                    "The URL for the state cannot be used. Give a directory, or the s3://, gs:// or abfs:// "
                    "URL of a bucket that exists."
                ) from None
            self.shown = f"{text.partition('://')[0]}://{self.folder}"
        self.local = isinstance(self.files, fs.LocalFileSystem)

    def numbers(self) -> list[int]:
        """Newest first."""
        listing = self.files.get_file_info(fs.FileSelector(self.folder, allow_not_found=True))
        return sorted((int(m[1]) for info in listing if (m := _NAME.fullmatch(info.base_name))), reverse=True)

    def read(self, number: int, whole: Collection[str] | None = None) -> Checkpoint:
        with self.files.open_input_file(self._path(number)) as file:
            try:
                return read_checkpoint(file, whole)
            except UsageError:
                raise
            except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, RuntimeError, ValueError) as error:
                raise Damaged(str(error)) from error
            except OSError as error:  # a damaged offset, or else a failing connection that says nothing of it
                if self.local:
                    raise Damaged(str(error)) from error
                raise

    def latest(self, warn: Callable[[str], None], whole: Collection[str] | None = None) -> Checkpoint | None:
        """The newest checkpoint that is intact. None if there never was one."""
        for number in (numbers := self.numbers()):
            try:
                return self.read(number, whole)
            except Damaged as error:
                warn(f"Checkpoint {number} in {self.shown} is damaged ({error}). Trying the one before.")
        if numbers:
            raise UsageError(f"Every checkpoint in {self.shown} is damaged. Move them away to start afresh.")
        return None

    def write(self, checkpoint: Checkpoint) -> int:
        """Add a checkpoint, whole or not at all, and only then thin out the older ones. Return its number."""
        number = max(older := self.numbers(), default=0) + 1
        # An object appears only once it is whole. A file needs a rename for that.
        partial = f"{self.folder}/{_PARTIAL}" if self.local else self._path(number)
        try:
            with self.files.open_output_stream(partial, compression=None) as file:
                write_checkpoint(checkpoint, file)
            if self.local:
                sync(Path(partial))
                self.files.move(partial, self._path(number))
                sync(Path(self.folder))
        except OSError:
            with suppress(OSError):
                self.files.delete_file(partial)
            raise
        for old in set(older) - history(number):
            self.files.delete_file(self._path(old))
        return number

    def _path(self, number: int) -> str:
        return f"{self.folder}/checkpoint-{number:09}.zip"
