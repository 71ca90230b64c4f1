"""Arrow IPC files and streams, Parquet files, and standard input."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from stream_sources.errors import SourceError
from stream_sources.readers.columns import Columns, Layout
from stream_sources.readers.files import printable
from stream_sources.source import Frame, Reading, Source

SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc", ".parquet", ".pq")
PARQUET, IPC_FILE, IPC_STREAM = b"PAR1", b"ARRO", b"\xff\xff\xff\xff"
_ROWS_AT_ONCE = 64


def container_of(path: Path) -> bytes:
    """The first bytes. They tell the containers apart where names do not: both IPC forms use `.arrow`."""
    with path.open("rb") as file:
        return file.read(4)


@contextmanager
def _errors_of(shown: str) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise SourceError(f"{shown}: {error}") from error
    except (pa.ArrowException, OSError) as error:
        raise SourceError(f"{shown} is cut short, damaged or not Arrow data: {error}") from error


class ArrowFile(Source):
    def __init__(self, path: Path, columns: Columns) -> None:
        self._path, self._shown, self.name = path.absolute(), printable(path), printable(path.stem)
        self._container = container_of(path)
        with _errors_of(self._shown), path.open("rb") as file:
            if self._container == PARQUET:
                parquet = pq.ParquetFile(file)
                self.schema, self.total = parquet.schema_arrow, parquet.metadata.num_rows
            else:
                self.schema = (pa.ipc.open_file if self._container == IPC_FILE else pa.ipc.open_stream)(
                    file
                ).schema
            self.layout = Layout(self.schema, columns, self._path.parent.resolve())

    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        with _errors_of(self._shown), self._path.open("rb") as file:
            if self._container == PARQUET:
                parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                yield from parquet.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
            elif self._container == IPC_FILE:
                reader = pa.ipc.open_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                yield from pa.ipc.open_stream(file)

    def frames(self, reading: Reading) -> Iterator[Frame]:
        for batch in self.batches(self.layout.names):
            yield from self.layout.frames(batch)


class StandardInput(Source):
    name, portable = "stdin", False

    def __init__(self, columns: Columns) -> None:
        if sys.stdin.isatty():
            raise SourceError("The source - reads an Arrow stream from standard input. Pipe one in.")
        with _errors_of("Standard input"):
            # Not sys.stdin itself: Python aborts at exit if a thread is still blocked on that.
            self._reader = pa.ipc.open_stream(open(sys.stdin.fileno(), "rb", closefd=False))  # noqa: SIM115
            self._layout = Layout(self._reader.schema, columns)

    def frames(self, reading: Reading) -> Iterator[Frame]:
        with _errors_of("Standard input"):
            for batch in self._reader:
                yield from self._layout.frames(batch)
