"""Image operations that several corruptions share."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

# OpenCV's stubs do not track element types, so the alias cannot either.
type Pixels = NDArray[Any]


def to_uint8(values: Pixels) -> Pixels:
    """Round and clip floats on the 0 to 255 scale."""
    return cv2.convertScaleAbs(cv2.threshold(values, 0, 0, cv2.THRESH_TOZERO)[1])


def smooth(image: Pixels, sigma: float, truncate: float = 4, border: int = cv2.BORDER_REPLICATE) -> Pixels:
    """Gaussian blur with a kernel that ends at `truncate` standard deviations."""
    side = 2 * int(truncate * sigma + 0.5) + 1
    return cv2.GaussianBlur(image, (side, side), sigma, borderType=border)


def streak(image: Pixels, radius: float, sigma: float, degrees: float) -> Pixels:
    """ImageMagick's motion blur: a one-sided Gaussian of 2 * radius + 1 taps along a line."""
    steps = np.arange(2 * math.ceil(radius) + 1)
    weights = np.exp(-0.5 * (steps / sigma) ** 2)
    steps = steps[weights > 1e-3]  # The rest cannot move a pixel by one level.
    weights = weights[steps]
    xs = np.rint(steps * math.cos(math.radians(degrees))).astype(int)
    ys = np.rint(steps * math.sin(math.radians(degrees))).astype(int)
    left, top = min(int(xs[-1]), 0), min(int(ys[-1]), 0)
    kernel = np.zeros((abs(ys[-1]) + 1, abs(xs[-1]) + 1))
    np.add.at(kernel, (ys - top, xs - left), weights / weights.sum())
    return cv2.filter2D(image, -1, kernel, anchor=(-left, -top), borderType=cv2.BORDER_REPLICATE)
