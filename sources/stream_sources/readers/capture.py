"""Opening video through OpenCV, quietly and with deadlines."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import cv2

from stream_sources.images import Image, silence_opencv

TIMEOUT_SECONDS = 10


@contextmanager
def capture(target: str | int) -> Iterator[cv2.VideoCapture]:
    """A capture of a file, URL or device, released on exit. It reads nothing if it could not open."""
    silence_opencv()
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    # Otherwise OpenCV opens one network stream at a time, and a silent camera holds up the rest.
    os.environ.setdefault("OPENCV_FFMPEG_IS_THREAD_SAFE", "1")
    if isinstance(target, int) or target.startswith("/dev/"):
        opened = cv2.VideoCapture(target)
    else:
        limit = TIMEOUT_SECONDS * 1000
        deadlines = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, limit, cv2.CAP_PROP_READ_TIMEOUT_MSEC, limit]
        opened = cv2.VideoCapture(target, cv2.CAP_FFMPEG, deadlines)
    try:
        yield opened
    finally:
        opened.release()


def pictures(opened: cv2.VideoCapture) -> Iterator[Image]:
    """RGB frames until the first failed read."""
    while (result := opened.read())[0]:
        yield cast(Image, cv2.cvtColor(result[1], cv2.COLOR_BGR2RGB, dst=result[1]))
