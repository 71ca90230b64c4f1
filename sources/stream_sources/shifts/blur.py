"""Blurs."""

import cv2
import numpy as np
from numpy.random import Generator

from stream_sources.shifts.pixels import Pixels, smooth, streak, to_uint8


def gaussian_blur(image: Pixels, rng: Generator, sigma: float) -> Pixels:
    return smooth(image, sigma)


def defocus_blur(image: Pixels, rng: Generator, radius: float, sigma: float) -> Pixels:
    margin = 1 if radius <= 8 else 2
    reach = int(radius) + margin
    squares = np.arange(-reach, reach + 1) ** 2
    disk = (squares[:, None] + squares <= radius**2).astype(np.float32)
    kernel = cv2.GaussianBlur(disk, (2 * margin + 1,) * 2, sigma, borderType=cv2.BORDER_CONSTANT)
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def motion_blur(image: Pixels, rng: Generator, radius: float, sigma: float) -> Pixels:
    return streak(image, radius, sigma, rng.uniform(-45, 45))


def zoom_blur(image: Pixels, rng: Generator, last: float, step: float) -> Pixels:
    height, width = image.shape[:2]
    zooms = round((last - 1) / step)
    total = image * np.float32(2)  # The original, and its zoom by 1.
    for index in range(1, zooms + 1):
        zoom = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), 0, 1 + (last - 1) * index / zooms)
        cv2.accumulate(cv2.warpAffine(image, zoom, (width, height), borderMode=cv2.BORDER_REPLICATE), total)
    return to_uint8(total / (zooms + 2))


def glass_blur(image: Pixels, rng: Generator, sigma: float, distance: float, rounds: float) -> Pixels:
    height, width = image.shape[:2]
    origin = np.arange(height * width)
    for _ in range(round(rounds)):
        origin = origin.take(_scatter(height, width, round(distance), rng))
    return smooth(smooth(image, sigma).reshape(-1, 3).take(origin, axis=0).reshape(image.shape), sigma)


def _scatter(height: int, width: int, distance: int, rng: Generator) -> Pixels:
    """Where each pixel's value comes from after every inner pixel, last first, copies a random neighbour.

    A neighbour later in the image has been overwritten by then, so copies form chains. Pointer jumping
    follows all of them at once.
    """
    pixels = np.arange(height * width)
    neighbour = pixels.copy()
    inner = neighbour.reshape(height, width)[
        distance + 1 : height - distance + 1, distance + 1 : width - distance + 1
    ]
    span = np.arange(-distance, distance)
    offsets = (span[:, None] * width + span).ravel()
    inner += offsets.take(rng.integers(len(offsets), size=inner.shape, dtype=np.uint32))
    chain_end = np.maximum(neighbour, pixels)
    while not np.array_equal(further := chain_end.take(chain_end), chain_end):
        chain_end = further
    return neighbour.take(chain_end)
