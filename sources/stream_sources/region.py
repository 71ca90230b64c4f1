"""The part of a picture that a stream looks at."""

import math
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from stream_sources.errors import OutsidePicture, SourceError
from stream_sources.images import Image


@dataclass(frozen=True)
class Region:
    """Measured from the top left of the upright picture: in fractions if no number exceeds 1, else pixels."""

    x: float
    y: float
    width: float
    height: float

    def __post_init__(self) -> None:
        numbers = astuple(self)
        if not all(0 <= number < math.inf for number in numbers) or 0 in (self.width, self.height):
            raise SourceError(f"The region {self} needs X and Y of 0 or more, and W and H above 0.")
        if not self.fractions and any(number % 1 for number in numbers):
            raise SourceError(
                f"The region {self} mixes pixels and fractions. Give whole pixels, or fractions from 0 to 1."
            )
        if self.fractions and max(self.x + self.width, self.y + self.height) > 1.001:
            raise SourceError(f"The region {self} leaves the picture: X + W and Y + H may be 1 at most.")

    @classmethod
    def parse(cls, given: str | Sequence[object] | Region) -> Region:
        if isinstance(given, Region):
            return given
        try:
            parts = re.split(r"\s*,\s*|\s+", given.strip(" ()[]")) if isinstance(given, str) else given
            x, y, width, height = (float(str(part)) for part in parts)
        except TypeError, ValueError:
            raise SourceError(
                f"A region is X,Y,W,H in pixels (100,50,320,240) or fractions (0.5,0,0.5,1), not {given!r}."
            ) from None
        return cls(x, y, width, height)

    @property
    def fractions(self) -> bool:
        return max(self.x, self.y, self.width, self.height) <= 1

    def __str__(self) -> str:
        return ",".join(f"{number:g}" for number in astuple(self))

    def __call__(self, image: Image) -> Image:
        rows, columns = image.shape[:2]
        if not self.fractions and (self.x + self.width > columns or self.y + self.height > rows):
            raise OutsidePicture(
                f"the region {self} leaves the picture, which is {columns}x{rows}. "
                "Make the region smaller, or give it in fractions"
            )
        return image[self._span(self.y, self.height, rows), self._span(self.x, self.width, columns)]

    def _span(self, start: float, length: float, side: int) -> slice:
        scale = side if self.fractions else 1
        first = min(round(start * scale), side - 1)
        return slice(first, max(first + 1, round((start + length) * scale)))
