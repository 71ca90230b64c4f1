"""From files and arrays to uint8 RGB images of the model's size."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import cv2
import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
from numpy.typing import NDArray

from stream_sources.errors import SourceError

Image = NDArray[np.uint8]
Samples = NDArray[Any]
"""An RGB image as it was stored: uint8 or uint16."""
Stored = bytes | Path | Callable[[], Image]

MAX_PIXELS = 100_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM", "GIF", "AVIF", "JPEG2000")
_CHANNEL_COUNTS = (3, 1, 4)
_PNG_DEPTH_OFFSET = 24
_NOT_AN_IMAGE = "it is empty, cut short or not an image"
_TOO_LARGE = f"it has more than {MAX_PIXELS:,} pixels, which is the limit. Scale it down"


class Fleeting:
    """An image that can be had only until the source's next frame, and costs nothing unless asked for."""

    def __init__(self, fetch: Callable[[], Image]) -> None:
        self._fetch = fetch
        self._image: Image | None = None

    def __call__(self) -> Image:
        if self._image is None:
            self._image = self._fetch()
        return self._image


def silence_decoders() -> None:
    """Their logs repeat what sources report themselves, and OpenCV's can show a URL with its password."""
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    warnings.filterwarnings("ignore", module=r"PIL\.")


def decode(stored: Image | Stored) -> Image:
    """An upright uint8 RGB image."""
    return eight_bits(samples := load(stored), bits_of(samples))


def load(stored: Image | Stored) -> Samples:
    """An upright RGB image, on white where it is transparent."""
    if isinstance(stored, np.ndarray):
        return stored
    if callable(stored):
        return stored()
    try:
        with stored.open("rb") if isinstance(stored, Path) else io.BytesIO(stored) as file:
            return _load_file(file)
    except SourceError:
        raise
    except PIL.Image.DecompressionBombError as error:
        raise SourceError(_TOO_LARGE) from error
    except Exception as error:  # what a damaged file makes a decoder raise has no common type
        raise SourceError(getattr(error, "strerror", None) or _NOT_AN_IMAGE) from error


def _load_file(file: IO[bytes]) -> Samples:
    """Pillow reads the header. OpenCV decodes, as it is faster and keeps 16-bit colour.

    It does so from memory: given a name, it pads half-written files and crashes on invalid UTF-8.
    """
    header = PIL.Image.open(file, formats=_FORMATS)
    if header.width * header.height > MAX_PIXELS:
        raise SourceError(_TOO_LARGE)
    file.seek(0)
    data = np.frombuffer(file.read(), np.uint8)
    if header.has_transparency_data:
        return from_pillow(_with_alpha(header, data))
    return cv2.cvtColor(_decoded(data, cv2.IMREAD_COLOR_BGR | cv2.IMREAD_ANYDEPTH), cv2.COLOR_BGR2RGB)


def _decoded(data: NDArray[np.uint8], flags: int) -> Samples:
    if (image := cv2.imdecode(data, flags)) is None:
        raise SourceError(_NOT_AN_IMAGE)
    if image.dtype not in (np.uint8, np.uint16):
        raise SourceError(f"its samples are {image.dtype}; only 8 and 16 bits are read")
    return image


def _with_alpha(header: PIL.Image.Image, data: NDArray[np.uint8]) -> PIL.Image.Image:
    """Pillow does best, except with 16 bits and with a grey PNG's one transparent level."""
    if header.format == "PNG":
        depth = int(data[_PNG_DEPTH_OFFSET])
    else:
        depth = int(np.max(header.getexif().get(PIL.ExifTags.Base.BitsPerSample, 8)))
    keyed = header.format == "PNG" and header.mode in ("1", "L", "I;16")
    if depth < 16 and not keyed:
        return header
    stored = _decoded(data, cv2.IMREAD_UNCHANGED)
    if keyed:
        top = np.iinfo(stored.dtype).max
        level = min(top, header.info["transparency"] * top // (2**depth - 1))
        stored = np.dstack([stored] * 3 + [np.where(stored == level, 0, top).astype(stored.dtype)])
    image = PIL.Image.fromarray(as_rgb(cv2.cvtColor(stored, cv2.COLOR_BGRA2RGBA), channels_first=False))
    image.info["exif"] = header.info.get("exif", b"")
    return image


def from_pillow(image: PIL.Image.Image) -> Samples:
    """Upright, and on white where it is transparent."""
    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # converting these would clip them at 255
        return as_rgb(np.asarray(image).clip(0, 65535).astype(np.uint16))
    if image.mode != "F":
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return as_rgb(np.asarray(image), channels_first=False)


def _on_white(rgba: Samples) -> Image:
    colour, alpha = rgba[..., :3], rgba[..., 3:]
    visible = np.where(alpha > 0, colour, 0)
    opacity = eight_bits(alpha, 12 if alpha.max() == 4095 else 8 * alpha.itemsize).astype(np.uint16)
    ink = (255 - eight_bits(visible, bits_of(visible))) * opacity
    return cast(Image, (255 - (ink + 127) // 255).astype(np.uint8))


def size_of(samples: Samples) -> tuple[int, int]:
    return samples.shape[1], samples.shape[0]


def bits_of(samples: Samples) -> int:
    """Sensors store 12 bits in 16, whose top byte alone is black. Multiples of 257 are 8 bits stretched."""
    if samples.dtype == np.uint8:
        return 8
    return 12 if samples.max() < 4096 and (samples % 257).any() else 16


def eight_bits(samples: Samples, bits: int) -> Image:
    return samples if bits == 8 else np.right_shift(samples, bits - 8).astype(np.uint8)


def as_rgb(array: NDArray[Any], channels_first: bool | None = None) -> Samples:
    """A grey, RGB or RGBA array as [H, W, 3]. By default the shape tells where the channels are."""
    if array.ndim == 2:
        array, channels_first = array[..., None], False
    if array.dtype in (np.uint8, np.uint16) and array.ndim == 3 and array.size:
        if channels_first is None:
            ends = (array.shape[2], array.shape[0])
            channels_first = next(
                (ends.index(count) == 1 for count in _CHANNEL_COUNTS if count in ends), False
            )
        image = array.transpose(1, 2, 0) if channels_first else array
        if image.shape[2] in _CHANNEL_COUNTS:
            return _on_white(image) if image.shape[2] == 4 else np.broadcast_to(image, (*image.shape[:2], 3))
    raise SourceError(
        f"An image must be uint8 or uint16, of shape [H, W], [H, W, 3] or [3, H, W], "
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
