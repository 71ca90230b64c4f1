"""Telling from what the user wrote which source is meant."""

import os
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path

from stream_sources.errors import SourceError
from stream_sources.readers import arrow, camera, files, video
from stream_sources.readers.columns import Columns
from stream_sources.readers.python import PythonItems
from stream_sources.readers.urls import without_secrets
from stream_sources.source import Source

ENTRY_POINT_GROUP = "stream_engine.sources"


def open_source(given: object, columns: Columns | None = None) -> Source:
    """A source for a camera index, URL, path, pattern, `-`, or Python object."""
    columns = columns or Columns()
    if isinstance(given, Source):
        return given
    if not isinstance(given, str | int | os.PathLike):
        return PythonItems(given, columns)
    text = os.path.expanduser(given if isinstance(given, os.PathLike) else str(given))  # noqa: PTH111
    if text == "-":
        return arrow.StandardInput(columns)
    if "://" in text:
        return _open_url(text)
    if text.isdecimal() and (isinstance(given, int) or not Path(text).exists()):
        return camera.Camera(int(text))
    if text.startswith(("/dev/video", "/dev/v4l/")):
        return camera.Camera(text)
    try:
        return _open_path(text, columns)
    except OSError as error:
        raise SourceError(f"Cannot read {files.printable(text)}: {error.strerror}.") from error


def open_sources(given: Sequence[object], columns: Columns | None = None) -> list[Source]:
    """One source each, except that image files, as a shell lists them for `*.jpg`, make one together."""
    if sum(isinstance(item, str) and item == "-" for item in given) > 1:
        raise SourceError("Standard input can be read by one stream only.")
    stills = [str(item) for item in given if _is_image_file(item)]
    sources = [open_source(item, columns) for item in given if len(stills) < 2 or not _is_image_file(item)]
    if len(stills) > 1:
        mixed = len({Path(path).is_absolute() for path in stills}) > 1
        sources.append(files.ImageFiles(stills, "" if mixed else os.path.commonpath(stills)))
    return sources


def _is_image_file(item: object) -> bool:
    return isinstance(item, str | os.PathLike) and files.is_image(str(item)) and Path(item).is_file()


def _open_url(url: str) -> Source:
    scheme, shown = url.partition("://")[0].lower(), without_secrets(url)
    for plugin in entry_points(group=ENTRY_POINT_GROUP, name=scheme):
        source: Source = plugin.load()(url)
        return source
    if scheme not in camera.SCHEMES:
        raise SourceError(f"Cannot read {shown}. An address must start with {', '.join(camera.SCHEMES)}.")
    url = scheme + url[len(scheme) :]
    recorded = scheme.startswith("http") and shown.lower().endswith(video.SUFFIXES)
    return video.Video(url, shown) if recorded else camera.Camera(url)


def _open_path(text: str, columns: Columns) -> Source:
    path, shown = Path(text), files.printable(text)
    if text and path.is_dir():
        return files.ImageFiles.in_folder(text)
    if not path.is_file():
        if files.PATTERN.search(text):
            return files.ImageFiles.matching(text)
        if ":" in text.rpartition("@")[0]:  # user:password@host, which must not be repeated
            raise SourceError(
                "A source looks like an address without a scheme. Start it with rtsp:// or http://."
            )
        raise SourceError(f"The source {shown} " + ("is not a file." if path.exists() else "does not exist."))
    if files.is_image(text):
        source = files.ImageFiles([text], str(path.parent))
        source.name = files.printable(path.stem)
        return source
    containers = (arrow.PARQUET, arrow.IPC_FILE, arrow.IPC_STREAM)
    if text.lower().endswith(arrow.SUFFIXES) or arrow.container_of(path) in containers:
        return arrow.ArrowFile(path, columns)
    if files.printable(target := str(path.absolute())) != target:  # OpenCV would crash the process
        raise SourceError(f"The path of {shown} is not valid UTF-8, which the video reader needs. Rename it.")
    return video.Video(target, shown)
