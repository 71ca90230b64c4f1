"""Recognising how a labelled data set is laid out."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from stream_sources.errors import SourceError
from stream_sources.images import Image
from stream_sources.opening import open_source
from stream_sources.readers import arrow
from stream_sources.readers.columns import Columns
from stream_sources.shifts.corruptions import CLEAN, CORRUPTIONS, HELD_OUT, SEVERITIES
from stream_sources.shifts.dataset import Dataset, Domain, FrameDomain, file_identity
from stream_sources.source import Frame, Reading

Readers = dict[str, Callable[[], Domain]]

_EXTRA = (*HELD_OUT, "spatter")


def open_dataset(given: str | Path, columns: Columns, reading: Reading) -> Dataset:
    """CIFAR-C arrays, ImageNet-C folders, a folder of tables, a table with domains, or any source."""
    path = Path(given).expanduser()
    if path.is_dir() and (
        stored := _cifar_c(path, reading) or _imagenet_c(path, reading) or _tables(path, columns, reading)
    ):
        standard = [name for name in CORRUPTIONS if name in stored]
        return Dataset(stored, standard or list(stored))
    source = open_source(given, columns)
    if columns.domain is None and isinstance(source, arrow.ArrowFile) and "domain" in source.schema.names:
        return open_dataset(given, replace(columns, domain="domain"), reading)
    if source.live or source.video:
        raise SourceError(
            f"{source.name} has no labels. Save its frames in one folder per class, or in a table."
        )
    by_domain: dict[str | None, list[Frame]] = defaultdict(list)
    for frame in source.frames(reading):
        by_domain[frame.domain].append(frame)
    if by_domain.keys() <= {None}:
        if columns.domain:
            raise SourceError(f"{given} has no values in a domain column {columns.domain!r}.")
        return Dataset({CLEAN: partial(FrameDomain, by_domain[None], reading)}, CORRUPTIONS, generated=True)
    if None in by_domain:
        raise SourceError(f"{len(by_domain[None])} rows of {given} have no domain. Give each one.")
    stored = {str(name): partial(FrameDomain, frames, reading) for name, frames in by_domain.items()}
    return Dataset(stored, list(stored))


def _read(path: Path, columns: Columns, reading: Reading) -> Domain:
    return FrameDomain(list(open_source(path, columns).frames(reading)), reading)


def _tables(folder: Path, columns: Columns, reading: Reading) -> Readers:
    """One Arrow or Parquet file per domain, named after it."""
    files = (file for file in sorted(folder.glob("[!.]*")) if file.suffix.lower() in arrow.SUFFIXES)
    return {file.stem: partial(_read, file, columns, reading) for file in files}


def _imagenet_c(folder: Path, reading: Reading) -> Readers:
    """CORRUPTION/SEVERITY/CLASS/image, at the top or below the folders that the archives unpack to."""
    return {
        _name(name, severity): partial(_read, found, Columns(), reading)
        for parent in (
            folder,
            *(folder / group for group in ("noise", "blur", "weather", "digital", "extra")),
        )
        for name in (*CORRUPTIONS, *_EXTRA)
        for severity in SEVERITIES
        if (found := parent / name / str(severity)).is_dir()
    }


def _cifar_c(folder: Path, reading: Reading) -> Readers:
    """labels.npy, and one array per corruption that holds its five severities in turn."""
    return {
        _name(name, severity): partial(_ArrayDomain, file.absolute(), severity, reading)
        for name in (*CORRUPTIONS, *_EXTRA)
        for severity in SEVERITIES
        if (file := folder / f"{name}.npy").is_file()
    }


def _name(corruption: str, severity: int) -> str:
    return f"{corruption}:{severity}".removesuffix(":5")


class _ArrayDomain(Domain):
    def __init__(self, file: Path, severity: int, reading: Reading) -> None:
        try:
            images, labels = np.load(file, mmap_mode="r"), np.load(file.with_name("labels.npy"))
        except (OSError, ValueError, EOFError) as error:
            raise SourceError(f"Cannot read {file} with the labels.npy beside it: {error}") from error
        count, extra = divmod(len(images), len(SEVERITIES))
        if (
            extra
            or images.dtype != np.uint8
            or images.shape[3:] != (3,)
            or len(labels) not in (count, len(images))
        ):
            raise SourceError(
                f"{file} must be uint8 [5 x N, H, W, 3] with a label each, "
                f"not {images.dtype} {list(images.shape)} with {len(labels)} labels."
            )
        self._file, self._first = file, (severity - 1) * count
        self._images: Image | None = None
        ids = labels[self._first % len(labels) :][:count].astype(np.int64)
        for label in (ids.min(), ids.max()):
            reading.classes.match(int(label), None)
        self.labels, self.fingerprint = ids, zlib.crc32(file_identity(file))

    def image(self, row: int) -> Image:
        if self._images is None:  # mapped where it is used: pickling a map would copy it whole
            self._images = np.load(self._file, mmap_mode="r")
        return np.array(self._images[self._first + row])
