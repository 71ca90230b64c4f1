"""A stream as a list of frames, and the Parquet file that stores one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from stream_sources.errors import SourceError

_FORMAT = (
    "An order file is Parquet with `domain` (text), `row` (integer) and optional boolean `event` and `reset`."
)


@dataclass(frozen=True, eq=False)
class Order:
    """Frame i of the stream is row `row[i]` of the domain named `domain[i]`."""

    domain: NDArray[np.str_]
    row: NDArray[np.int64]
    event: NDArray[np.bool_]
    """The frame is a lone one of another class inside a run."""
    reset: NDArray[np.bool_]
    """The learner is reset before the frame."""

    def __post_init__(self) -> None:
        lengths = {name: len(column) for name, column in vars(self).items()}
        if len(set(lengths.values())) > 1:
            raise SourceError(f"The order's columns have lengths {lengths}. Give each one entry per frame.")

    def __len__(self) -> int:
        return len(self.row)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Order) and all(
            map(np.array_equal, vars(self).values(), vars(other).values(), strict=True)
        )

    def head(self, n: int) -> Order:
        """The first `n` frames, or all of them if there are fewer."""
        if n < 0:
            raise SourceError(f"Cannot take the first {n} frames of an order. Ask for 0 or more.")
        return Order(self.domain[:n], self.row[:n], self.event[:n], self.reset[:n])


def write_order(order: Order, path: str | Path) -> None:
    """Save an order. `event` and `reset` are stored only if they mark a frame."""
    if not len(order):
        raise SourceError(f"The order for {path} has no frames. Save one with at least one frame.")
    marks = {name: mark for name, mark in (("event", order.event), ("reset", order.reset)) if mark.any()}
    table = pa.table({"domain": order.domain, "row": order.row, **marks})
    try:
        with Path(path).open("wb") as file:
            pq.write_table(table, file, compression="zstd")
    except OSError as error:
        raise SourceError(
            f"Cannot write the order file {path}: {error.strerror or error}. Choose a writable folder."
        ) from error


def read_order(path: str | Path) -> Order:
    """Load an order. Columns other than its four are ignored."""
    try:
        with Path(path).open("rb") as file:
            table = pq.ParquetFile(file).read(use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise SourceError(
            f"Cannot read the order file {path}: {str(error).rstrip('.')}. {_FORMAT}"
        ) from error
    if not table.num_rows:
        raise SourceError(f"The order file {path} is empty. It must list at least one frame.")

    domains = _column(table, "domain", pa.string(), path).dictionary_encode()
    rows = _column(table, "row", pa.int64(), path).to_numpy(zero_copy_only=False, writable=True)
    if rows.min() < 0:
        raise SourceError(
            f"The order file {path} has row {rows.min()} at frame {rows.argmin()}. Number rows from 0."
        )
    event, reset = (
        _column(table, name, pa.bool_(), path).to_numpy(zero_copy_only=False)
        if name in table.column_names
        else np.zeros(len(rows), bool)
        for name in ("event", "reset")
    )
    return Order(np.array(domains.dictionary.to_pylist())[domains.indices.to_numpy()], rows, event, reset)


def _column(table: pa.Table, name: str, kind: pa.DataType, path: str | Path) -> Any:
    """One column as an Arrow array of the given type, without nulls."""
    if table.column_names.count(name) != 1:
        raise SourceError(
            f"The order file {path} needs one `{name}` column, "
            f"but has {', '.join(table.column_names)}. {_FORMAT}"
        )
    column = table[name]
    if column.null_count:
        raise SourceError(
            f"The order file {path} has {column.null_count} null(s) in `{name}`. Give every frame a value."
        )
    try:
        return column.cast(kind).combine_chunks()
    except pa.ArrowException as error:
        raise SourceError(f"The order file {path} has {column.type} values in `{name}`. {_FORMAT}") from error
