"""Recorded video, from a file or an HTTP address."""

from collections.abc import Iterator
from pathlib import PurePath

import cv2

from stream_sources.errors import SourceError
from stream_sources.readers.capture import capture, pictures
from stream_sources.source import Frame, Reading, Source

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")


class Video(Source):
    video = True

    def __init__(self, target: str, shown: str) -> None:
        self._target, self._shown, self.name = target, shown, PurePath(shown).stem
        with capture(target) as opened:
            count, rate = opened.get(cv2.CAP_PROP_FRAME_COUNT), opened.get(cv2.CAP_PROP_FPS)
            if not opened.isOpened():
                raise SourceError(
                    f"Cannot open {shown}. It is cut short, or not an image, video, Arrow or Parquet file."
                )
            if not opened.grab():
                raise SourceError(f"{shown} opens but has no frames. It is empty, or OpenCV lacks its codec.")
        self.total = int(count) if count > 0 else None
        self._duration = count / rate if count > 0 and rate > 0 else 0.0

    def frames(self, reading: Reading) -> Iterator[Frame]:
        count, position = 0, 0.0
        with capture(self._target) as opened:
            for image in pictures(opened):
                count, position = count + 1, opened.get(cv2.CAP_PROP_POS_MSEC) / 1000
                yield Frame(image, time=position, path=self._shown)
        if not count:
            raise SourceError(f"{self._shown} can no longer be read.")
        # Variable-rate video has fewer frames than its header counts, but it does reach its duration.
        if count < (self.total or 0) - 1 and position < self._duration - 0.5:
            reading.warn(
                f"{self._shown} ends at {position:.1f} s of {self._duration:.1f} s: it may be cut short."
            )
