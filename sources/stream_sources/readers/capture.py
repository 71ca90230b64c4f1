"""Opening video through OpenCV, quietly and with deadlines."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import cv2

from stream_sources.errors import SourceError
from stream_sources.images import Fleeting, Image, silence_decoders
from stream_sources.readers.listing import printable

TIMEOUT_SECONDS = 10.0


@contextmanager
def capture(
    target: str | int, timeout: float = TIMEOUT_SECONDS, threads: int = 0
) -> Iterator[cv2.VideoCapture]:
    """A capture of a file, URL or device, released on exit. It reads nothing if it could not open.

    With `threads` at 0 the decoder takes one for each core.
    """
    silence_decoders()
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    # Otherwise OpenCV opens one network stream at a time, and a silent camera holds up the rest.
    os.environ.setdefault("OPENCV_FFMPEG_IS_THREAD_SAFE", "1")
    # TCP is OpenCV's own choice. Measuring the frame rate would add seconds to each connection.
    os.environ.setdefault("OPENCV_FFMPEG_CAPTURE_OPTIONS", "rtsp_flags;prefer_tcp|fpsprobesize;0")
    with ExitStack() as stack:
        if isinstance(target, int) or target.startswith("/dev/v"):
            opened = cv2.VideoCapture(target)
        else:
            limit = round(timeout * 1000)
            settings = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, limit, cv2.CAP_PROP_READ_TIMEOUT_MSEC, limit]
            settings += [cv2.CAP_PROP_N_THREADS, threads] if threads else []
            # A name that is not valid UTF-8 would crash the process.
            given: Any = (
                target if printable(target) == target else stack.enter_context(Path(target).open("rb"))
            )
            opened = cv2.VideoCapture(given, cv2.CAP_FFMPEG, settings)
        stack.callback(opened.release)
        yield opened


def grabbed(opened: cv2.VideoCapture) -> Fleeting:
    """The picture that was last grabbed. It is converted to RGB only if a stream wants it."""
    return Fleeting(partial(_retrieve, opened))


def _retrieve(opened: cv2.VideoCapture) -> Image:
    found, image = opened.retrieve()
    if not found:
        raise SourceError("it cannot be decoded")
    return cast(Image, cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image))
