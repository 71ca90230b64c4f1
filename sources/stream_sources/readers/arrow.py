"""Arrow IPC files and streams, Parquet files, and standard input."""

import io
import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from stream_sources.errors import SourceError
from stream_sources.readers.columns import ROWS_AT_ONCE, Columns, Layout
from stream_sources.readers.listing import printable
from stream_sources.source import Frame, Reading, Source

SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc", ".parquet", ".pq")
PARQUET, IPC_FILE, IPC_STREAM = b"PAR1", b"ARRO", b"\xff\xff\xff\xff"
_IPC_FILE_MAGIC = b"ARROW1"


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


class _Tapped(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.ran_out = file, False

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self.ran_out |= len(data) < size
        return data


class _Stream:
    """An IPC stream that must close with its end marker. pyarrow takes a cut between batches for the end."""

    def __init__(self, file: IO[bytes]) -> None:
        self._tapped = _Tapped(file)
        self._reader = pa.ipc.open_stream(pa.PythonFile(self._tapped, "r"))
        self.schema = self._reader.schema

    def batches(self) -> Iterator[pa.RecordBatch]:
        yield from self._reader
        if self._tapped.ran_out:
            raise OSError("it stops without an end marker, so its writer was not closed.")


class Tabular(Source):
    """A source of record batches."""

    layout: Layout

    def frames(self, reading: Reading) -> Iterator[Frame]:
        return self.frames_from(reading, 0)

    @abstractmethod
    def frames_from(self, reading: Reading, first: int) -> Iterator[Frame]: ...

    def _frames_of(self, batches: Iterable[pa.RecordBatch], skip: int) -> Iterator[Frame]:
        for batch in batches:
            if skip < len(batch):
                yield from self.layout.frames(batch.slice(skip))
            skip = max(0, skip - len(batch))


class ArrowFile(Tabular):
    def __init__(self, path: Path, columns: Columns) -> None:
        self._path, self._shown, self.name = path.absolute(), printable(path), printable(path.stem)
        self._container = container_of(path)
        with _errors_of(self._shown), path.open("rb") as file:
            if self._container == PARQUET:
                parquet = pq.ParquetFile(file)
                self.schema, self.total = parquet.schema_arrow, parquet.metadata.num_rows
            elif self._has_footer(file):
                self.schema = pa.ipc.open_file(file).schema
            else:
                self.schema = self._stream(file).schema
            self.layout = Layout(self.schema, columns, self._path.parent.resolve())

    @property
    def identity(self) -> str:
        return printable(self._path)

    def frames_from(self, reading: Reading, first: int) -> Iterator[Frame]:
        with _errors_of(self._shown), self._path.open("rb") as file:
            if self._container == PARQUET:
                yield from self._parquet_frames(file, first)
            elif self._has_footer(file):
                yield from self._ipc_frames(file, first)
            else:
                yield from self._frames_of(self._stream(file).batches(), first)
                if self._container == IPC_FILE:
                    raise OSError("its footer is missing.")

    def _has_footer(self, file: IO[bytes]) -> bool:
        if self._container != IPC_FILE or file.seek(0, io.SEEK_END) < 2 * len(_IPC_FILE_MAGIC):
            return False
        file.seek(-len(_IPC_FILE_MAGIC), io.SEEK_END)
        return file.read() == _IPC_FILE_MAGIC

    def _stream(self, file: IO[bytes]) -> _Stream:
        """An IPC file is a stream between a padded magic word and a footer."""
        file.seek(0)
        file.seek(max(0, file.read(128).find(IPC_STREAM)) if self._container == IPC_FILE else 0)
        return _Stream(file)

    def _parquet_frames(self, file: IO[bytes], skip: int) -> Iterator[Frame]:
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for group in range(parquet.num_row_groups):
            if skip < (rows := parquet.metadata.row_group(group).num_rows):
                batches = parquet.iter_batches(ROWS_AT_ONCE, [group], self.layout.names, use_threads=False)
                yield from self._frames_of(batches, skip)
            skip = max(0, skip - rows)

    def _ipc_frames(self, file: IO[bytes], skip: int) -> Iterator[Frame]:
        """Only the cheapest column of the batches that are skipped is read, for their lengths."""
        cheapest = next(
            (index for index, name in enumerate(self.schema.names) if name != self.layout.image), 0
        )
        lengths = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=[cheapest]))
        reader = pa.ipc.open_file(file)
        for index in range(reader.num_record_batches):
            if skip and (rows := len(lengths.get_batch(index))) <= skip:
                skip -= rows
            else:
                yield from self.layout.frames(reader.get_batch(index).slice(skip))
                skip = 0


class StandardInput(Tabular):
    name, portable = "stdin", False

    def __init__(self, columns: Columns) -> None:
        if sys.stdin.isatty():
            raise SourceError("The source - reads an Arrow stream from standard input. Pipe one in.")
        with _errors_of("Standard input"):
            # Not sys.stdin itself: Python aborts at exit if a thread is still blocked on that.
            self._stream = _Stream(open(sys.stdin.fileno(), "rb", closefd=False))  # noqa: SIM115
            self.layout = Layout(self._stream.schema, columns)

    @property
    def seekable(self) -> bool:
        return False

    @property
    def identity(self) -> str:
        return "standard input"

    def frames_from(self, reading: Reading, first: int) -> Iterator[Frame]:
        with _errors_of("Standard input"):
            yield from self._frames_of(self._stream.batches(), first)
