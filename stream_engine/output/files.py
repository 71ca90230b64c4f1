"""The output file: appended to, rotated, and picked up again after a crash."""

import logging
import re
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from stream_engine.errors import UsageError
from stream_engine.output.disk import check_target, sync
from stream_engine.output.formats import FORMATS, Chunk, Row
from stream_engine.settings import Period

_GATHER_BYTES = 4 << 20


@dataclass(frozen=True)
class OutputPosition:
    """So many `rows` were in the part that is, or will be, numbered `part`."""

    path: str
    columns: list[str]
    part: int
    rows: int


class OutputFile:
    """The newest part has the name that the user gave. Closed ones are `rows.000001.csv` and so on."""

    def __init__(self, path: Path, schema: pa.Schema, rotate: Period | None, keep: int | None) -> None:
        if path.suffix.lower() not in FORMATS:
            raise UsageError(
                f"The output {path} must end in one of {', '.join(FORMATS)}, or be - for JSON lines."
            )
        self.path, self._rotate, self._keep = path.absolute(), rotate, keep
        self._format = FORMATS[path.suffix.lower()](schema)
        self.growing = self._format.growing(self.path)
        self._part, self._rows, self._bytes, self._ours = 1, 0, 0, False
        self._held: list[pa.RecordBatch] = []
        self._held_bytes, self._held_since, self._begun = 0, 0.0, time.monotonic()

    @property
    def position(self) -> OutputPosition:
        return OutputPosition(str(self.path), self._format.schema.names, self._part, self._rows)

    def check(self, overwrite: bool) -> None:
        for path in self._replaced():
            check_target(path, overwrite)

    def take_over(self) -> None:
        """Remove what `check` allowed to be replaced. Unless this is called, the first row does it."""
        if not self._ours:
            for path in self._replaced():
                path.unlink(missing_ok=True)
            self._ours = True

    def resume(self, position: OutputPosition) -> Iterator[Row]:
        """Give the rows that were written after `position`, and cut off a torn one."""
        if position.columns != self._format.schema.names:
            raise UsageError(
                f"{self.path} has other columns than this run's. Use the same options, or another output."
            )
        check_target(self.path, overwrite=True)
        closed = self._closed()
        self._ours, self._part = True, max(position.part, max(closed, default=0) + 1)
        skip = position.rows if self._part == position.part else 0
        try:
            for number in (number for number in closed if number >= position.part):
                with closed[number].open("rb") as file:
                    yield from _beyond(
                        self._format.read_finished(file), position.rows * (number == position.part)
                    )
            if self.growing.exists() or self.path.exists():
                yield from self._resume_newest(skip)
            elif skip:
                logging.getLogger("stream_engine").warning(
                    "%s is gone, and starts anew from here.", self.path
                )
        except (ValueError, KeyError, pa.ArrowException) as error:
            raise UsageError(
                f"{self.path} is not as this state left it ({error}). Move it away, or choose another output."
            ) from error

    def _resume_newest(self, skip: int) -> Iterator[Row]:
        if not self.growing.exists():
            self._format.reopen(self.path)
        header = self._format.header()
        with self.growing.open("r+b") as file:
            if not header.startswith(start := file.read(len(header))):
                raise ValueError("it has another header")
            self._bytes = len(header) if start == header else 0

            def chunks() -> Iterator[Chunk]:
                for chunk in self._format.read(file):
                    self._bytes = file.tell()
                    yield chunk

            self._rows = yield from _beyond(chunks(), skip)
            if self._rows < skip:
                raise ValueError(f"it has {self._rows} rows of {skip}")
            file.truncate(self._bytes)

    def add(self, batch: pa.RecordBatch) -> None:
        if not self._held:
            self._held_since = time.monotonic()
        self._held.append(batch)
        self._held_bytes += batch.get_total_buffer_size()

    def flush(self, force: bool = False) -> None:
        """Write the rows that are due, and rotate. An OSError leaves the file as it was, and them waiting."""
        waited = time.monotonic() - self._held_since >= self._format.gather_seconds
        if self._held and (force or waited or self._held_bytes >= _GATHER_BYTES):
            self.take_over()
            batch = pa.concat_batches(self._held)
            self._append(self._format.encode(batch))
            self._rows, self._held, self._held_bytes = self._rows + len(batch), [], 0
        if self._rows and self._rotate and self._rotate.is_over(time.monotonic() - self._begun, self._bytes):
            self._finish()
            with suppress(FileNotFoundError):  # someone has moved it already
                self.path.rename(self.path.with_stem(f"{self.path.stem}.{self._part:06}"))
            self._part, self._rows, self._bytes = self._part + 1, 0, 0
            for path in list(self._closed().values())[: -self._keep] if self._keep else ():
                path.unlink()

    def close(self) -> None:
        self.flush(force=True)
        if self._ours:
            self._finish()

    def _finish(self) -> None:
        if self._rows and self.growing.exists():
            sync(self.growing)
            self._format.finish(self.path)
        elif not self._rows:
            self.growing.unlink(missing_ok=True)

    def _append(self, data: bytes) -> None:
        if not self.growing.exists() and self.path.exists():  # a rotation got only half way
            self._format.reopen(self.path)
        with self.growing.open("ab", buffering=0) as file:
            if not (before := file.tell()):  # a new part, or one that someone has moved or emptied
                data, self._rows, self._begun = self._format.header() + data, 0, time.monotonic()
            left = memoryview(data)
            try:
                while left:
                    left = left[file.write(left) :]
            except OSError:
                file.truncate(before)
                raise
        self._bytes = before + len(data)

    def _closed(self) -> dict[int, Path]:
        """The closed parts by number, oldest first."""
        name = re.compile(rf"{re.escape(self.path.stem)}\.(\d{{6,}}){re.escape(self.path.suffix)}")
        found = (name.fullmatch(path.name) for path in self.path.parent.glob("*"))
        return dict(sorted((int(match[1]), self.path.with_name(match[0])) for match in found if match))

    def _replaced(self) -> list[Path]:
        return [self.path, self.growing, *(self._closed().values() if self._rotate else ())]


def _beyond(chunks: Iterable[Chunk], skip: int) -> Generator[Row, None, int]:
    """The rows after the first `skip`. Returns the number of all."""
    seen = 0
    for count, rows in chunks:
        if seen + count > skip:
            yield from rows()[max(0, skip - seen) :]
        seen += count
    return seen
