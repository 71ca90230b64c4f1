"""Changes of colour, geometry and encoding."""

import math
from typing import cast

import cv2
import numpy as np
from numpy.random import Generator

from stream_sources.shifts.pixels import Pixels, smooth, to_uint8


def _adjust_hsv(image: Pixels, channel: int, gain: float, offset: float) -> Pixels:
    hsv = cv2.cvtColor(image * np.float32(1 / 255), cv2.COLOR_RGB2HSV)
    hsv[..., channel] = np.minimum(hsv[..., channel] * gain + offset, 1)
    return to_uint8(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB) * 255)


def brightness(image: Pixels, rng: Generator, offset: float) -> Pixels:
    return _adjust_hsv(image, 2, 1, offset)


def saturate(image: Pixels, rng: Generator, gain: float, offset: float) -> Pixels:
    return _adjust_hsv(image, 1, gain, offset)


def contrast(image: Pixels, rng: Generator, gain: float) -> Pixels:
    means = np.array(cv2.mean(image)[:3])
    return cv2.transform(image, np.column_stack([gain * np.eye(3), (1 - gain) * means]))


def elastic_transform(image: Pixels, rng: Generator, amplitude: float, sigma: float, jitter: float) -> Pixels:
    height, width = image.shape[:2]
    reach = max(1, min(height, width) // 3)
    anchors = np.array([width // 2, height // 2]) + reach * np.array([[1, 1], [1, -1], [-1, -1]])
    moved = anchors + rng.uniform(-jitter, jitter, anchors.shape)
    affine = cv2.getAffineTransform(anchors.astype(np.float32), moved.astype(np.float32))
    warped = cv2.warpAffine(image, affine, (width, height), borderMode=cv2.BORDER_REFLECT_101)

    # A wide blur leaves no fine detail, so it runs on a coarser grid. That averages `cell ** 2` times fewer
    # draws, and dividing by `cell` restores the deviation.
    cell = max(1, int(sigma / 3))
    draws = rng.random((math.ceil(height / cell), math.ceil(width / cell), 2), dtype=np.float32) * 2 - 1
    field = smooth(draws, sigma / cell, truncate=3, border=cv2.BORDER_REFLECT) * (amplitude / cell)
    shift = cv2.resize(field, (width, height), interpolation=cv2.INTER_CUBIC)
    xs = shift[..., 0] + np.arange(width, dtype=np.float32)
    ys = shift[..., 1] + np.arange(height, dtype=np.float32)[:, None]
    return cv2.remap(warped, xs, ys, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def pixelate(image: Pixels, rng: Generator, scale: float) -> Pixels:
    """Replace each box of whole pixels by its mean. OpenCV's area resize would blend neighbouring boxes."""
    ys, xs = (
        np.linspace(0.5, side + 0.5, max(1, int(side * scale)) + 1).astype(int) for side in image.shape[:2]
    )
    corners = cv2.integral(image, sdepth=cv2.CV_64F).take(ys, axis=0).take(xs, axis=1)
    heights, widths = np.diff(ys), np.diff(xs)
    means = np.diff(np.diff(corners, axis=0), axis=1) / np.outer(heights, widths)[..., None]
    return to_uint8(means).repeat(widths, axis=1).repeat(heights, axis=0)


def jpeg_compression(image: Pixels, rng: Generator, quality: float) -> Pixels:
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    _, encoded = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, round(quality)])
    return cast(Pixels, cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))
