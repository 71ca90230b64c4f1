"""The output formats. Each can be appended to, and read back as far as it is whole."""

import csv
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from stream_engine.output.disk import replacing

Row = dict[str, Any]
Chunk = tuple[int, Callable[[], list[Row]]]
"""A number of rows, and a way to parse them, which most never need."""

_GROUP_BYTES, _GROUP_BATCHES = 16 << 20, 4096
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def records(batch: pa.RecordBatch) -> list[Row]:
    """Plain values, with each float32 as its shortest decimal rather than seventeen digits."""
    for index, field in enumerate(batch.schema):
        if field.type == pa.float32():
            batch = batch.set_column(index, field.name, batch[index].cast(pa.string()).cast(pa.float64()))
        elif field.type == pa.list_(pa.float32()):
            shortened = batch[index].cast(pa.list_(pa.string())).cast(pa.list_(pa.float64()))
            batch = batch.set_column(index, field.name, shortened)
    rows: list[Row] = batch.to_pylist()
    return rows


def json_lines(batch: pa.RecordBatch) -> str:
    return "".join(json.dumps(row) + "\n" for row in records(batch))


class Format(ABC):
    gather_seconds = 0.0
    """How long rows may wait for others, where small writes are costly."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema

    def header(self) -> bytes:
        return b""

    @abstractmethod
    def encode(self, batch: pa.RecordBatch) -> bytes: ...

    @abstractmethod
    def read(self, file: IO[bytes]) -> Iterator[Chunk]:
        """The rows after the header, up to a torn end. At each yield the file's position lies after them."""

    def read_finished(self, file: IO[bytes]) -> Iterator[Chunk]:
        file.seek(len(self.header()))
        return self.read(file)

    def growing(self, path: Path) -> Path:
        """The file that rows are appended to while `path` is being written."""
        return path

    def reopen(self, path: Path) -> None:  # noqa: B027 (text needs nothing)
        """Make the growing file from a finished one."""

    def finish(self, path: Path) -> None:  # noqa: B027
        """Make `path` from the growing file."""


class JsonLines(Format):
    def encode(self, batch: pa.RecordBatch) -> bytes:
        return json_lines(batch).encode()

    def read(self, file: IO[bytes]) -> Iterator[Chunk]:
        while _is_whole(line := file.readline()):
            yield 1, partial(json.loads, b"[" + line + b"]")


class Csv(Format):
    """An apostrophe keeps a spreadsheet from running a name as a formula."""

    def header(self) -> bytes:
        return _csv([self.schema.names])

    def encode(self, batch: pa.RecordBatch) -> bytes:
        def cell(value: object) -> object:
            return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value

        return _csv(map(cell, row.values()) for row in records(batch))

    def read(self, file: IO[bytes]) -> Iterator[Chunk]:
        row = b""
        while _is_whole(line := file.readline()):
            if (row := row + line).count(b'"') % 2 == 0:  # or the line ends inside a quoted name
                yield 1, partial(self._parse, row)
                row = b""

    def _parse(self, row: bytes) -> list[Row]:
        def value(text: str, field: pa.Field) -> object:
            return (
                (text.removeprefix("'") if field.type == pa.string() else json.loads(text)) if text else None
            )

        cells = zip(self.schema, next(csv.reader([row.decode()])), strict=True)
        return [{field.name: value(text, field) for field, text in cells}]


def _is_whole(line: bytes) -> bool:
    return line.endswith(b"\n") and b"\0" not in line  # a power cut can leave zeros


def _csv(rows: Iterable[Iterable[object]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()


class _Footed(Format):
    """A format that is unreadable without its footer grows as an Arrow stream, and is converted later."""

    gather_seconds = 0.5

    @abstractmethod
    def writer(self, path: Path) -> Any: ...

    @abstractmethod
    def finished(self, file: IO[bytes]) -> Iterator[pa.RecordBatch]: ...

    def header(self) -> bytes:
        return bytes(self.schema.serialize())

    def encode(self, batch: pa.RecordBatch) -> bytes:
        return bytes(batch.serialize())

    def read(self, file: IO[bytes]) -> Iterator[Chunk]:
        return ((len(batch), partial(records, batch)) for batch in self._batches(file))

    def read_finished(self, file: IO[bytes]) -> Iterator[Chunk]:
        return ((len(batch), partial(records, batch)) for batch in self.finished(file))

    def growing(self, path: Path) -> Path:
        return path.with_name(f"{path.name}.partial")

    def reopen(self, path: Path) -> None:
        with path.open("rb") as old, replacing(self.growing(path)) as new, new.open("wb") as file:
            file.write(self.header())
            file.writelines(self.encode(batch.cast(self.schema)) for batch in self.finished(old))

    def finish(self, path: Path) -> None:
        with self.growing(path).open("rb") as file, replacing(path) as new, self.writer(new) as writer:
            file.seek(len(self.header()))
            for group in _grouped(self._batches(file)):
                writer.write_table(pa.Table.from_batches(group).combine_chunks())
        self.growing(path).unlink()

    def _batches(self, file: IO[bytes]) -> Iterator[pa.RecordBatch]:
        while True:
            try:
                message = pa.ipc.read_message(file)
            except (EOFError, pa.ArrowInvalid, OSError) as error:
                if getattr(error, "errno", None):  # the disk's own error, and not a torn end
                    raise
                return
            yield pa.ipc.read_record_batch(message, self.schema)


def _grouped(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    """Readers are slow on small groups, and writers keep an index entry for each."""
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        if (size := size + batch.get_total_buffer_size()) >= _GROUP_BYTES or len(group) == _GROUP_BATCHES:
            yield group
            group, size = [], 0
    if group:
        yield group


class Parquet(_Footed):
    def writer(self, path: Path) -> Any:
        return pq.ParquetWriter(path, self.schema, compression="zstd")

    def finished(self, file: IO[bytes]) -> Iterator[pa.RecordBatch]:
        yield from pq.ParquetFile(file).iter_batches(4096, use_threads=False)


class ArrowFile(_Footed):
    def writer(self, path: Path) -> Any:
        return pa.ipc.new_file(str(path), self.schema)

    def finished(self, file: IO[bytes]) -> Iterator[pa.RecordBatch]:
        reader = pa.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))


FORMATS: dict[str, Callable[[pa.Schema], Format]] = {
    ".jsonl": JsonLines,
    ".csv": Csv,
    ".parquet": Parquet,
    ".arrow": ArrowFile,
}
