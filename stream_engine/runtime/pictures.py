"""Frames that an adapter keeps or hands out."""

from collections import OrderedDict
from collections.abc import Iterable

import cv2
import numpy as np

from stream_sources.images import Image

RECENT_BYTES = 64 << 20


def encoded(image: Image, suffix: str) -> bytes:
    return cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()


class RecentFrames:
    """The newest frames by number, for labels that come late. They are in memory only."""

    def __init__(self) -> None:
        self._images: OrderedDict[int, Image] = OrderedDict()

    def add(self, frames: list[int], pixels: Image) -> None:
        self._images.update(zip(frames, map(np.copy, pixels), strict=True))
        while len(self._images) * pixels[0].nbytes > RECENT_BYTES:
            self._images.popitem(last=False)

    def take(self, frames: Iterable[int]) -> dict[int, Image]:
        """Those that are here. Each is given once."""
        return {frame: self._images.pop(frame) for frame in frames if frame in self._images}
