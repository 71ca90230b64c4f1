"""From files and arrays to uint8 RGB images of the model's size."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from stream_sources.errors import SourceError

Image = NDArray[np.uint8]
Stored = bytes | Path | Callable[[], Image]

_CHANNEL_COUNTS = (3, 1, 4)


def silence_opencv() -> None:
    """Its log repeats what sources report themselves, and can show a URL with its password."""
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


def decode(stored: Image | Stored) -> Image:
    """An upright RGB image. Decoding from memory refuses half-written files, which `cv2.imread` pads."""
    if isinstance(stored, np.ndarray):
        return stored
    if callable(stored):
        return stored()
    try:
        data = stored.read_bytes() if isinstance(stored, Path) else stored
        image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_BGR | cv2.IMREAD_ANYDEPTH)
    except OSError as error:
        raise SourceError(error.strerror) from error
    except cv2.error:
        image = None
    if image is None:
        raise SourceError("it is empty, cut short or not an image")
    if image.dtype == np.uint16:  # sensors store 12 bits in 16, whose top byte alone is black
        image = np.right_shift(image, 4 if image.max() < 4096 else 8).astype(np.uint8)
    if image.dtype != np.uint8:
        raise SourceError(f"its samples are {image.dtype}; only 8 and 16 bits are read")
    return cast(Image, cv2.cvtColor(image, cv2.COLOR_BGR2RGB))


def as_rgb(array: NDArray[Any], channels_first: bool | None = None) -> Image:
    """View a grey, RGB or RGBA array as [H, W, 3]. By default the shape tells where the channels are."""
    if array.ndim == 2:
        array, channels_first = array[..., None], False
    if array.dtype == np.uint8 and array.ndim == 3 and array.size:
        if channels_first is None:
            ends = (array.shape[2], array.shape[0])
            channels_first = next(
                (ends.index(count) == 1 for count in _CHANNEL_COUNTS if count in ends), False
            )
        image = array.transpose(1, 2, 0) if channels_first else array
        if image.shape[2] in _CHANNEL_COUNTS:
            return np.broadcast_to(image[..., :3], (*image.shape[:2], 3))
    raise SourceError(
        f"An image must be uint8, from 0 to 255, of shape [H, W], [H, W, 3] or [3, H, W], "
        f"not {array.dtype} of shape {list(array.shape)}."
    )


@dataclass(frozen=True)
class Fit:
    """How images come to `size` (height, width): whole, or as the central `crop` of the shorter side."""

    size: tuple[int, int]
    crop: float | None = None
    interpolation: str = "bilinear"

    def __call__(self, image: Image) -> Image:
        height, width = self.size
        if image.shape[:2] == self.size:
            return image
        if self.crop is not None:
            scale = min(image.shape[0] / height, image.shape[1] / width) * min(self.crop, 1)
            rows, columns = max(1, round(height * scale)), max(1, round(width * scale))
            top, left = (image.shape[0] - rows) // 2, (image.shape[1] - columns) // 2
            image = image[top : top + rows, left : left + columns]
        # Only area resampling does not alias when it shrinks. It is vectorised for exact halves.
        result: Any = image
        while result.shape[0] >= 4 * height and result.shape[1] >= 4 * width:
            rows, columns = result.shape[0] // 2, result.shape[1] // 2
            result = cv2.resize(
                result[: 2 * rows, : 2 * columns], (columns, rows), interpolation=cv2.INTER_AREA
            )
        rows, columns = min(result.shape[0], height), min(result.shape[1], width)
        if (rows, columns) != result.shape[:2]:
            result = cv2.resize(result, (columns, rows), interpolation=cv2.INTER_AREA)
        if (rows, columns) != self.size:
            enlarge = cv2.INTER_CUBIC if self.interpolation == "bicubic" else cv2.INTER_LINEAR
            result = cv2.resize(result, (width, height), interpolation=enlarge)
        return cast(Image, result)
