"""Recorded video, from a file or an HTTP address."""

import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath

import cv2

from stream_sources.errors import SourceError
from stream_sources.readers.capture import capture, grabbed
from stream_sources.readers.containers import is_cut_short
from stream_sources.readers.listing import printable
from stream_sources.source import Frame, Reading, Source

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
_BAD_PACKETS_IN_A_ROW = 1000


class Video(Source):
    """Resuming grabs its way forward, because seeking by frame number is not exact in every format."""

    video = True

    def __init__(self, target: Path | str, shown: str) -> None:
        self._target, self._shown, self.name = target, shown, PurePath(shown).stem
        with capture(str(target)) as opened:
            count, rate = opened.get(cv2.CAP_PROP_FRAME_COUNT), opened.get(cv2.CAP_PROP_FPS)
            if not opened.isOpened():
                raise SourceError(
                    f"Cannot open {shown}. It is cut short, or not an image, video, Arrow or Parquet file."
                )
            if not opened.grab():
                raise SourceError(f"{shown} opens but has no frames. It is empty, or OpenCV lacks its codec.")
        self.total = int(count) if count > 0 else None
        self._interval = 1 / rate if rate > 0 else 0.0
        self._duration = (self.total or 0) * self._interval

    @property
    def identity(self) -> str:
        return printable(self._target) if isinstance(self._target, Path) else self._shown

    def cursor(self, frame: Frame) -> str:
        """Not the pixels, which may differ by a level from one processor to another."""
        return f"{frame.mark} {frame.time:.3f}"

    def frames(self, reading: Reading) -> Iterator[Frame]:
        file = self._target if isinstance(self._target, Path) else None
        count, failures, position, mark = 0, 0, 0.0, _checksum(file) if file else self.total
        with capture(str(self._target)) as opened:
            while failures < (_BAD_PACKETS_IN_A_ROW if file else 1):
                if not opened.grab():  # the end, or damage with good frames after it
                    failures += 1
                    continue
                for _ in range(failures):
                    yield Frame(b"", time=position, path=self._shown, mark=mark)
                stamp = opened.get(cv2.CAP_PROP_POS_MSEC) / 1000  # raw streams have none, and give 0
                position = stamp if stamp > 0 or not count else position + self._interval
                count, failures = count + failures + 1, 0
                yield Frame(grabbed(opened), time=position, path=self._shown, mark=mark)
        if not count:
            raise SourceError(f"{self._shown} can no longer be read.")
        # Variable-rate video has fewer frames than its header counts, but it does reach its duration.
        early = count < (self.total or 0) - 1 and position < self._duration - 0.5
        if is_cut_short(file) if file else early:
            raise SourceError(f"{self._shown} is cut short at {position:.1f} s. Copy or record it again.")
        if early:
            reading.warn(
                f"The pictures of {self._shown} end at {position:.1f} s of {self._duration:.1f} s. "
                "It is damaged, unless its sound or its last picture runs on."
            )


def _checksum(path: Path) -> int:
    with path.open("rb") as file:
        return zlib.crc32(file.read(1 << 20))
