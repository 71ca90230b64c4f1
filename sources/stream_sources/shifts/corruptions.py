"""The common corruptions of Hendrycks and Dietterich (ICLR 2019), at any image size.

Parameters follow the shorter side: CIFAR-10-C's up to 32 pixels, ImageNet-C's at 224, and a linear blend in
between. Above 224, lengths grow with the image and everything else stays.

The results are regenerated data, not the published files. Frost is drawn rather than photographed, values are
rounded rather than truncated, and there is no final JPEG pass as in ImageNet-C.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stream_sources.errors import SourceError
from stream_sources.shifts import blur, digital, noise, weather
from stream_sources.shifts.names import check_name
from stream_sources.shifts.pixels import Pixels

CLEAN = "clean"
SEVERITIES = range(1, 6)
_SMALL, _LARGE = 32, 224


@dataclass(frozen=True)
class _Recipe:
    """A corruption and its arguments after the image and generator, with one entry per severity."""

    apply: Callable[..., Pixels]
    small: ArrayLike
    large: ArrayLike
    lengths: tuple[int, ...] = ()  # Positions of the arguments that are measured in pixels.


# fmt: off
_STANDARD = (
    _Recipe(noise.gaussian_noise, [.04, .06, .08, .09, .10], [.08, .12, .18, .26, .38]),
    _Recipe(noise.shot_noise, 1 / np.sqrt([500, 250, 100, 75, 50]), 1 / np.sqrt([60, 25, 12, 5, 3])),
    _Recipe(noise.impulse_noise, [.01, .02, .03, .05, .07], [.03, .06, .09, .17, .27]),
    _Recipe(blur.defocus_blur,
            [(.3, .4), (.4, .5), (.5, .6), (1, .2), (1.5, .1)],
            [(3, .1), (4, .5), (6, .5), (8, .5), (10, .5)], lengths=(0,)),
    _Recipe(blur.glass_blur,
            [(.05, 1, 1), (.25, 1, 1), (.4, 1, 1), (.25, 1, 2), (.4, 1, 2)],
            [(.7, 1, 2), (.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)], lengths=(0, 1)),
    _Recipe(blur.motion_blur,
            [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
            [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)], lengths=(0, 1)),
    _Recipe(blur.zoom_blur,
            [(1.06, .01), (1.11, .01), (1.15, .01), (1.20, .01), (1.25, .01)],
            [(1.11, .01), (1.15, .01), (1.20, .02), (1.24, .02), (1.30, .03)]),
    _Recipe(weather.snow,
            [(.1, .2, 1, .6, 8, 3, .95), (.1, .2, 1, .5, 10, 4, .9), (.15, .3, 1.75, .55, 10, 4, .9),
             (.25, .3, 2.25, .6, 12, 6, .85), (.3, .3, 1.25, .65, 14, 12, .8)],
            [(.1, .3, 3, .5, 10, 4, .8), (.2, .3, 2, .5, 12, 4, .7), (.55, .3, 4, .9, 12, 8, .7),
             (.55, .3, 4.5, .85, 12, 8, .65), (.55, .3, 2.5, .85, 12, 12, .55)], lengths=(2, 4, 5)),
    _Recipe(weather.frost,
            [(1, .2, .2), (1, .3, .2), (.9, .4, .2), (.85, .4, .2), (.75, .45, .2)],
            [(1, .4, 1), (.8, .6, 1), (.7, .7, 1), (.65, .7, 1), (.6, .75, 1)], lengths=(2,)),
    _Recipe(weather.fog,
            [(.2, 3, 32), (.5, 3, 32), (.75, 2.5, 32), (1, 2, 32), (1.5, 1.75, 32)],
            [(1.5, 2, 256), (2, 2, 256), (2.5, 1.7, 256), (2.5, 1.5, 256), (3, 1.4, 256)], lengths=(2,)),
    _Recipe(digital.brightness, [.05, .1, .15, .2, .3], [.1, .2, .3, .4, .5]),
    _Recipe(digital.contrast, [.75, .5, .4, .3, .15], [.4, .3, .2, .1, .05]),
    # The published ImageNet-C values are multiples of 244, not 224.
    _Recipe(digital.elastic_transform,
            32 * np.array([(0, 0, .08), (.05, .2, .07), (.08, .06, .06), (.1, .04, .05), (.1, .03, .03)]),
            244 * np.array([(2, .7, .1), (2, .08, .2), (.05, .01, .02), (.07, .01, .02), (.12, .01, .02)]),
            lengths=(0, 1, 2)),
    _Recipe(digital.pixelate, [.95, .9, .85, .75, .65], [.6, .5, .4, .3, .25]),
    _Recipe(digital.jpeg_compression, [80, 65, 58, 50, 40], [25, 18, 15, 10, 7]),
)
_HELD_OUT = (
    _Recipe(noise.speckle_noise, [.06, .1, .12, .16, .2], [.15, .2, .35, .45, .6]),
    _Recipe(blur.gaussian_blur, [.4, .6, .7, .8, 1], [1, 2, 3, 4, 6], lengths=(0,)),
    _Recipe(digital.saturate,
            [(.3, 0), (.1, 0), (1.5, 0), (2, .1), (2.5, .2)],
            [(.3, 0), (.1, 0), (2, 0), (5, .1), (20, .2)]),
)
# fmt: on

_RECIPES = {recipe.apply.__name__: recipe for recipe in _STANDARD + _HELD_OUT}
CORRUPTIONS: tuple[str, ...] = tuple(recipe.apply.__name__ for recipe in _STANDARD)
HELD_OUT: tuple[str, ...] = tuple(recipe.apply.__name__ for recipe in _HELD_OUT)


def corrupt(
    image: NDArray[np.uint8], name: str, severity: int, rng: np.random.Generator
) -> NDArray[np.uint8]:
    """Return a corrupted copy of a uint8 RGB [H, W, 3] image. The name `clean` gives a plain copy."""
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise SourceError(
            f"Cannot corrupt a {image.dtype} array of shape {image.shape}. Convert it to uint8 RGB [H, W, 3]."
        )
    if name == CLEAN:
        return image.copy()
    _check(name, severity)
    arguments = _arguments(name, int(severity), min(image.shape[:2]))
    return _RECIPES[name].apply(np.ascontiguousarray(image), rng, *arguments)


def is_corruption(domain: str) -> bool:
    """Whether a domain's name refers to a corruption, unlike `clean` or a natural domain such as `sketch`."""
    return domain.partition(":")[0] in _RECIPES


def parse_domain(text: str) -> tuple[str, int]:
    """Split a generated domain into name and severity: `fog:3` has 3, `fog` has 5 and `clean` has 0."""
    if text == CLEAN:
        return CLEAN, 0
    name, colon, level = text.partition(":")
    if name == CLEAN:
        raise SourceError(f"The domain {text!r} has a severity, but clean images take none. Write 'clean'.")
    if not colon:
        level = str(SEVERITIES[-1])
    _check(name, int(level) if level.isdecimal() else level)
    return name, int(level)


def domain_name(name: str, severity: int) -> str:
    """The shortest text that `parse_domain` reads as this corruption and severity."""
    if name == CLEAN:
        return CLEAN
    _check(name, severity)
    return name if severity == SEVERITIES[-1] else f"{name}:{severity}"


def _check(name: str, severity: object) -> None:
    check_name("corruption", name, (*_RECIPES, CLEAN))
    if severity not in SEVERITIES:
        raise SourceError(f"The severity of {name} is {severity!r}. Use a whole number from 1 to 5.")


@lru_cache(maxsize=1024)
def _arguments(name: str, severity: int, side: int) -> tuple[float, ...]:
    recipe = _RECIPES[name]
    small, large = (
        np.reshape(table, (len(SEVERITIES), -1))[severity - 1] for table in (recipe.small, recipe.large)
    )
    blend = np.clip((side - _SMALL) / (_LARGE - _SMALL), 0, 1)
    values = (1 - blend) * small + blend * large
    values[list(recipe.lengths)] *= max(1, side / _LARGE)
    return tuple(values.tolist())
