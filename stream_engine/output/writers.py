"""Writing rows as JSON lines, CSV, Parquet or an Arrow file."""

import csv
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from stream_engine.errors import UsageError

Write = Callable[[pa.RecordBatch], None]

_GROUP_BYTES, _GROUP_BATCHES = 16 << 20, 4096
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def check_target(path: Path, overwrite: bool) -> None:
    """Refuse, before any work is done, a file that could not or should not be written."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}. It must name a file in a folder that exists and is writable.")
    if path.exists() and not overwrite:
        raise UsageError(f"{path} exists. Choose another name, or pass --overwrite.")


def check_output(path: Path, overwrite: bool, inputs: Iterable[object]) -> None:
    if path.exists() and any(os.path.realpath(str(source)) == str(path.resolve()) for source in inputs):
        raise UsageError(f"The output {path} is also a source. Choose another name.")
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(
            f"The output {path} must end in one of {', '.join(_FORMATS)}, or be - for JSON lines."
        )
    check_target(path, overwrite)


def open_output(path: Path, schema: pa.Schema) -> AbstractContextManager[Write]:
    return _FORMATS[path.suffix.lower()](path, schema)


def json_lines(file: TextIO) -> Write:
    def write(batch: pa.RecordBatch) -> None:
        file.write("".join(json.dumps(row) + "\n" for row in _records(batch)))
        file.flush()

    return write


def _records(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """Plain values, with each float32 as its shortest decimal rather than seventeen digits."""
    for index, field in enumerate(batch.schema):
        if field.type == pa.float32():
            batch = batch.set_column(index, field.name, batch[index].cast(pa.string()).cast(pa.float64()))
        elif field.type == pa.list_(pa.float32()):
            shortened = batch[index].cast(pa.list_(pa.string())).cast(pa.list_(pa.float64()))
            batch = batch.set_column(index, field.name, shortened)
    records: list[dict[str, Any]] = batch.to_pylist()
    return records


@contextmanager
def _jsonl(path: Path, schema: pa.Schema) -> Iterator[Write]:
    with path.open("w", encoding="utf-8") as file:
        yield json_lines(file)


@contextmanager
def _csv(path: Path, schema: pa.Schema) -> Iterator[Write]:
    def cell(value: object) -> object:
        """An apostrophe keeps a spreadsheet from running a name as a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(schema.names)

        def write(batch: pa.RecordBatch) -> None:
            writer.writerows(map(cell, row.values()) for row in _records(batch))
            file.flush()

        yield write


@contextmanager
def _grouped(writer: Any) -> Iterator[Write]:
    """Gather small batches: both formats keep an index entry in memory for every group until they close."""
    held: list[pa.RecordBatch] = []
    size = 0

    def flush() -> None:
        nonlocal held, size
        group, held, size = held, [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group).combine_chunks())

    def write(batch: pa.RecordBatch) -> None:
        nonlocal size
        held.append(batch)
        size += batch.get_total_buffer_size()
        if size >= _GROUP_BYTES or len(held) >= _GROUP_BATCHES:
            flush()

    with writer:
        try:
            yield write
        finally:
            flush()


_FORMATS: dict[str, Callable[[Path, pa.Schema], AbstractContextManager[Write]]] = {
    ".jsonl": _jsonl,
    ".csv": _csv,
    ".parquet": lambda path, schema: _grouped(pq.ParquetWriter(path.absolute(), schema, compression="zstd")),
    ".arrow": lambda path, schema: _grouped(pa.ipc.new_file(str(path), schema)),
}
