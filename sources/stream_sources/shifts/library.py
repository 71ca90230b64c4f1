"""Serves any stretch of any of a benchmark's streams, and remembers how far each reader has come."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from stream_sources.errors import SourceError
from stream_sources.images import Image, silence_decoders
from stream_sources.shifts.replay import Replay


class Library:
    def __init__(self, streams: Sequence[Replay], threads: int) -> None:
        silence_decoders()
        self._streams, self._progress = streams, dict[str, int]()
        self._map = ThreadPoolExecutor(threads, "decode").map if threads > 1 else map

    def fetch(self, reader: str, stream: int, start: int, stop: int) -> tuple[NDArray[np.int64], Image]:
        """The positions that could be read, and their pixels [N, H, W, 3]."""

        def read(position: int) -> Image | None:
            try:
                return self._streams[stream].image(position)
            except SourceError:
                return None

        self._progress[reader] = start
        read_so_far = zip(range(start, stop), self._map(read, range(start, stop)), strict=True)
        found = {position: image for position, image in read_so_far if image is not None}
        pixels = np.stack(list(found.values())) if found else np.empty((0, 1, 1, 3), np.uint8)
        return np.array(list(found), np.int64), pixels

    def progress(self) -> dict[str, int]:
        return dict(self._progress)
