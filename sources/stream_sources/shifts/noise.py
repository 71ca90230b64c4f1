"""Sensor noise. Draws are looked up in tables of quantiles, which is several times faster than sampling."""

from functools import cache, lru_cache
from statistics import NormalDist

import cv2
import numpy as np
from numpy.random import Generator

from stream_sources.shifts.pixels import Pixels, to_uint8

_LEVELS = 4096


def _levels(rng: Generator, shape: tuple[int, ...]) -> Pixels:
    return rng.integers(_LEVELS, size=shape, dtype=np.uint16)


def _probabilities() -> Pixels:
    return (np.arange(_LEVELS) + 0.5) / _LEVELS


@cache
def _normal_quantiles() -> Pixels:
    return np.array([NormalDist().inv_cdf(p) for p in _probabilities()], np.float32)


@lru_cache(maxsize=16)
def _shot_quantiles(photons: float) -> Pixels:
    """Quantiles of Poisson(photons * x) / photons, clipped to white, with one row per 8-bit value x."""
    counts = np.arange(np.ceil(photons))
    rates = np.linspace(1e-12, photons, 256)[:, None]
    log_factorials = np.log(np.maximum(counts, 1)).cumsum()
    cumulative = np.exp(counts * np.log(rates) - rates - log_factorials).cumsum(axis=1)
    probabilities = _probabilities()
    return to_uint8(np.stack([np.searchsorted(row, probabilities) for row in cumulative]) * (255 / photons))


def normal_field(rng: Generator, shape: tuple[int, ...], sigma: float) -> Pixels:
    """Independent float32 draws from N(0, sigma^2)."""
    field: Pixels = (_normal_quantiles() * sigma).take(_levels(rng, shape))
    return field


def gaussian_noise(image: Pixels, rng: Generator, sigma: float) -> Pixels:
    return to_uint8(image + normal_field(rng, image.shape, 255 * sigma))


def speckle_noise(image: Pixels, rng: Generator, sigma: float) -> Pixels:
    return to_uint8(image * (1 + normal_field(rng, image.shape, sigma)))


def shot_noise(image: Pixels, rng: Generator, sigma: float) -> Pixels:
    """Photon noise. `sigma` is its deviation at white, which interpolates better than the photon count."""
    noisy: Pixels = _shot_quantiles(sigma**-2).take(image * np.int32(_LEVELS) + _levels(rng, image.shape))
    return noisy


def impulse_noise(image: Pixels, rng: Generator, fraction: float) -> Pixels:
    levels, tail = _levels(rng, image.shape), round(fraction / 2 * _LEVELS)
    return cv2.max(image * (levels >= tail), (levels >= _LEVELS - tail) * np.uint8(255))
