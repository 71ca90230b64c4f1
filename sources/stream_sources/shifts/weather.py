"""Snow, frost and fog."""

import math
from functools import cache

import cv2
import numpy as np
from numpy.random import Generator

from stream_sources.shifts.noise import normal_field
from stream_sources.shifts.pixels import Pixels, smooth, streak, to_uint8

_PANES = 5
_PANE_SIDE = 512


def snow(
    image: Pixels,
    rng: Generator,
    mean: float,
    std: float,
    zoom: float,
    threshold: float,
    radius: float,
    sigma: float,
    keep: float,
) -> Pixels:
    height, width = image.shape[:2]
    draws = mean + normal_field(rng, (math.ceil(height / zoom), math.ceil(width / zoom)), std)
    field = cv2.resize(draws, (width, height))
    flakes = streak(to_uint8(255 * field * (field >= threshold)), radius, sigma, rng.uniform(-135, -45))
    flakes = cv2.add(flakes, cv2.flip(flakes, -1))
    glare = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) * np.float32(1.5) + 127.5
    lightened = keep * image.astype(np.float32) + (1 - keep) * np.maximum(image, cv2.merge([glare] * 3))
    return cv2.add(to_uint8(lightened), cv2.merge([flakes] * 3))


def frost(image: Pixels, rng: Generator, keep: float, cover: float, scale: float) -> Pixels:
    """Overlay a random crop of a frosted pane. The published version crops photographs; these are drawn."""
    height, width = image.shape[:2]
    scale = max(scale, max(height, width) / _PANE_SIDE)
    rows, columns = max(1, int(height / scale)), max(1, int(width / scale))
    top, left = rng.integers(_PANE_SIDE - rows + 1), rng.integers(_PANE_SIDE - columns + 1)
    crop = _pane(int(rng.integers(_PANES)))[top : top + rows, left : left + columns]
    return cv2.addWeighted(image, keep, cv2.resize(crop, (width, height)), cover, 0)


def fog(image: Pixels, rng: Generator, density: float, decay: float, extent: float) -> Pixels:
    """Blend with one corner of a cloud map whose side is `extent` pixels."""
    height, width = image.shape[:2]
    side = max(height, width, round(extent))
    cloud = _plasma(rng, min(8, math.ceil(math.log2(side))), decay)
    cloud = cv2.resize(cloud, (side, side))[:height, :width]
    peak = int(image.max()) / 255
    gain = peak / (peak + density)
    return cv2.addWeighted(image, gain, cv2.merge([cloud] * 3), 255 * density * gain, 0, dtype=cv2.CV_8U)


def _plasma(rng: Generator, levels: int, decay: float) -> Pixels:
    """A wrap-around diamond-square map in [0, 1], of side 2 ** levels."""
    grid: Pixels = np.zeros((1, 1), np.float32)
    for level in range(levels):
        side = len(grid)
        jitter = (rng.random((3, side, side), dtype=np.float32) - 0.5) * decay ** (-2 * level)
        before, after = np.arange(-1, side - 1), np.arange(1 - side, 1)
        across, down = grid + grid.take(after, axis=1), grid + grid.take(after, axis=0)
        centres = (across + across.take(after, axis=0)) / 4 + jitter[0]
        finer = np.empty((2 * side, 2 * side), np.float32)
        finer[::2, ::2], finer[1::2, 1::2] = grid, centres
        finer[::2, 1::2] = (across + centres + centres.take(before, axis=0)) / 4 + jitter[1]
        finer[1::2, ::2] = (down + centres + centres.take(before, axis=1)) / 4 + jitter[2]
        grid = finer
    return cv2.normalize(grid, grid, 0, 1, cv2.NORM_MINMAX)


@cache
def _pane(number: int) -> Pixels:
    """A fixed picture of frosted glass: uneven haze and grain under branching ice needles."""
    rng = np.random.default_rng(number)
    needles = np.zeros((_PANE_SIDE, _PANE_SIDE), np.uint8)
    # Points and directions are complex numbers, so that turning a branch is one product.
    stems = 120 + 40 * number
    roots = rng.uniform(0, _PANE_SIDE, (stems, 2)) @ np.array([1, 1j])
    shoots = rng.uniform(30, 130 - 15 * number, stems) * np.exp(2j * np.pi * rng.random(stems))
    for brightness in (255, 210, 150):
        lines = np.stack([roots, roots + shoots], axis=1).view(np.float64).reshape(-1, 2, 2)
        cv2.polylines(needles, list(lines.astype(np.int32)), False, (brightness,), lineType=cv2.LINE_AA)
        along = rng.random((7, len(roots)))
        turn = np.exp(1j * rng.choice([-1, 1], along.shape) * rng.normal(np.pi / 3.5, 0.1, along.shape))
        roots, shoots = (roots + along * shoots).ravel(), (shoots * turn * 0.45 * (1.1 - along)).ravel()
    haze = cv2.resize(_plasma(rng, 8, 1.35), needles.shape)
    grain = smooth(normal_field(rng, needles.shape, 40), 0.8)
    light = 50 + 130 * haze + grain + (0.15 + 0.3 * haze) * smooth(needles, 0.6) + 0.3 * smooth(needles, 4)
    return to_uint8(light[..., None] * np.array([0.86, 0.94, 1], np.float32))
