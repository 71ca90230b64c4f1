"""Telling from what the user wrote which source is meant."""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path

from stream_sources.errors import SourceError
from stream_sources.label_file import attach_labels
from stream_sources.readers import arrow, camera, files, video
from stream_sources.readers.columns import Columns
from stream_sources.readers.listing import is_image, printable
from stream_sources.readers.python import PythonItems
from stream_sources.readers.urls import Address
from stream_sources.readers.watch import WatchedFolder
from stream_sources.source import Source

ENTRY_POINT_GROUP = "stream_engine.sources"
FLIGHT_SCHEMES = ("grpc", "grpc+tcp", "grpc+tls")

LabelFile = str | os.PathLike[str] | None


def open_source(
    given: object, columns: Columns | None = None, watch: bool = False, labels: LabelFile = None
) -> Source:
    """A source for a camera index, URL, path, pattern, `-`, or Python object.

    With `watch`, a folder is watched for new images. `labels` is a CSV file that labels the frames.
    """
    columns = columns or Columns()
    try:
        source = _open(given, columns if labels is None else replace(columns, label=None), watch)
    except OSError as error:
        raise SourceError(f"Cannot read {printable(error.filename or '')}: {error.strerror}.") from error
    if labels is not None:
        attach_labels(source, Path(labels).expanduser(), columns.label)
    return source


def open_sources(
    given: Sequence[object], columns: Columns | None = None, watch: bool = False, labels: LabelFile = None
) -> list[Source]:
    """One source each, except that image files, as a shell lists them for `*.jpg`, make one together."""
    return [open_source(item, columns, watch, labels) for item in grouped(given)]


def grouped(given: Sequence[object]) -> list[object]:
    if sum(isinstance(item, str) and item == "-" for item in given) > 1:
        raise SourceError("Standard input can be read by one stream only.")
    if len(stills := [str(item) for item in given if _is_image_file(item)]) < 2:
        return list(given)
    return [*(item for item in given if not _is_image_file(item)), files.ImageFiles.listed(stills)]


def _is_image_file(item: object) -> bool:
    return isinstance(item, str | os.PathLike) and is_image(str(item)) and Path(item).is_file()


def _open(given: object, columns: Columns, watch: bool) -> Source:
    if isinstance(given, Source):
        return given
    if not isinstance(given, str | int | os.PathLike):
        return PythonItems(given, columns)
    text = os.path.expanduser(given if isinstance(given, os.PathLike) else str(given))  # noqa: PTH111
    if text == "-":
        return arrow.StandardInput(columns)
    if "://" in text:
        return _open_url(text, columns)
    if text.isdecimal() and (isinstance(given, int) or not Path(text).exists()):
        return camera.Camera(int(text))
    if text.startswith(("/dev/video", "/dev/v4l/")):
        return camera.Camera(text)
    return _open_path(text, columns, watch)


def _open_url(url: str, columns: Columns) -> Source:
    for plugin in entry_points(group=ENTRY_POINT_GROUP, name=url.partition("://")[0].lower()):
        source: Source = plugin.load()(url)
        return source
    address, schemes = Address.parse(url), (*camera.SCHEMES, *FLIGHT_SCHEMES)
    if address.scheme not in schemes:
        raise SourceError(f"Cannot read {address.shown}. An address must start with {', '.join(schemes)}.")
    if address.scheme in FLIGHT_SCHEMES:
        from stream_sources.readers.flight import Flight  # gRPC is loaded only by those who use it

        return Flight(address, columns)
    recorded = address.scheme.startswith("http") and address.shown.lower().endswith(video.SUFFIXES)
    return video.Video(address.escaped, address.shown) if recorded else camera.Camera(address)


def _open_path(text: str, columns: Columns, watch: bool) -> Source:
    path, shown = Path(text), printable(text)
    if text and path.is_dir():
        return WatchedFolder(text) if watch else files.ImageFiles.in_folder(text)
    if not path.is_file():
        if ":" in text.rpartition("@")[0]:  # user:password@host, which must not be repeated
            raise SourceError(
                "A source looks like an address without a scheme. Start it with rtsp:// or http://."
            )
        if not files.PATTERN.search(text):
            fault = "is not a file" if path.exists() else "does not exist"
            raise SourceError(f"The source {shown} {fault}.")
        if watch:
            raise SourceError(f"The pattern {shown} cannot be watched. Name its folder.")
        return files.ImageFiles.matching(text)
    if is_image(text):
        return files.ImageFiles.listed([text])
    containers = (arrow.PARQUET, arrow.IPC_FILE, arrow.IPC_STREAM)
    if text.lower().endswith(arrow.SUFFIXES) or arrow.container_of(path) in containers:
        return arrow.ArrowFile(path, columns)
    return video.Video(path.absolute(), shown)
