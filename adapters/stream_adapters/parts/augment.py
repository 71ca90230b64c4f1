"""CoTTA's augmentation, on the device, for whole batches of [0, 1] images of any shape.

As published, one draw serves a batch and only the noise differs between its images. Padding, rotation,
scaling, translation, cropping and mirroring are one warp.
"""

import functools
import math
import random
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.device import sent
from stream_adapters.options import option

Augmentation = Literal["strong", "flip", "none"]
Colour = tuple[int, float]  # A change, by its place in `_COLOUR_CHANGES`, and its factor.
Factor = float | Tensor  # A tensor holds one for each view.
LUMA = (0.2989, 0.587, 0.114)
_CPU_ALONE = 2**15  # From this many values in a batch, sorting views costs a CPU more than sharing saves.


def augment_option() -> Augmentation:
    return option("strong", "Random colour and geometry, a mirror image, or the frames as they are.")


def generator_from(rng: random.Random, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(rng.getrandbits(63))


def augment(images: Tensor, kind: Augmentation, rng: random.Random, *, plain: bool = False) -> Tensor:
    """A view of `images`, which stay untouched. `plain` is ROID's: reflected borders, no blur or noise."""
    return views(images, kind, rng, 1, plain=plain)


def views(
    images: Tensor, kind: Augmentation, rng: random.Random, count: int, *, plain: bool = False
) -> Tensor:
    """`count` views of the whole batch, as from `augment` in turn, but sharing their operations."""
    if kind != "strong":
        view = images.flip(3) if kind == "flip" else images
        return torch.cat([view] * count) if count > 1 else view
    if count > 1 and images.is_cpu and images.numel() >= _CPU_ALONE:
        return torch.cat([views(images, kind, rng, 1, plain=plain) for _ in range(count)])
    draws = [_draw(rng, images, plain) for _ in range(count)]
    x = images.expand(count, *images.shape).clone(memory_format=torch.contiguous_format)  # planes vectorise
    x = _recolour(x, [draw.colours for draw in draws])
    numbers = sent([[*draw.placement, draw.blur] for draw in draws], x.device).to(x.dtype)
    x = warp(x, numbers[:, :6], "reflection" if plain else "border")
    if plain:
        return x.flatten(0, 1)
    if any(draw.blur for draw in draws):
        blur(x, numbers[:, 6].view(count, 1, 1, 1, 1))
    # Drawing is slow, so each image gets the same run of numbers, one further along.
    size = math.prod(images.shape[1:])
    runs = torch.empty(count, size + len(images) - 1, device=x.device)
    for run, draw in zip(runs.unbind(), draws, strict=True):
        run.normal_(generator=draw.noise)
    return x.add_(runs.unfold(1, size, 1).view(x.shape), alpha=0.005).clamp_(0, 1).flatten(0, 1)


class _Draw(NamedTuple):
    colours: list[Colour]
    placement: list[float]
    noise: torch.Generator | None = None
    blur: float = 0.0


def _draw(rng: random.Random, images: Tensor, plain: bool) -> _Draw:
    height, width = images.shape[2:]
    changes = rng.sample(range(len(_COLOUR_CHANGES)), len(_COLOUR_CHANGES))
    colours = [(change, rng.uniform(*_COLOUR_CHANGES[change][1:])) for change in changes]
    place = placement(
        height,
        width,
        degrees=rng.uniform(-15, 15),
        scale=rng.uniform(0.9, 1.1),
        shift=(round(rng.uniform(-1, 1) * width / 8), round(rng.uniform(-1, 1) * height / 8)),
        mirror=rng.random() < 0.5,
    )
    if plain:
        return _Draw(colours, place)
    return _Draw(colours, place, generator_from(rng, images.device), side_tap(rng.uniform(0.001, 0.5)))


def _recolour(x: Tensor, colours: list[list[Colour]]) -> Tensor:
    """Take each view through its own changes, in its own order."""
    if len(colours) == 1:
        for change, factor in colours[0]:
            _COLOUR_CHANGES[change][0](x, factor).clamp_(0, 1)
        return x
    # The views are sorted anew for each step, so that those with the same change lie side by side.
    steps, own = list(zip(*colours, strict=True)), list(range(len(colours)))
    orders = [sorted(own, key=step.__getitem__) for step in steps]
    moves = [[was.index(view) for view in now] for was, now in pairwise([own, *orders, own])]
    factors = [[step[view][1] for view in order] for step, order in zip(steps, orders, strict=True)]
    numbers = sent([*factors, *moves], x.device)
    *gathers, back = numbers[len(steps) :].long().unbind()
    rows = numbers[: len(steps)].to(x.dtype).view(len(steps), -1, 1, 1, 1, 1).unbind()
    for step, gather, row in zip(steps, gathers, rows, strict=True):
        x = x.index_select(0, gather)
        changes, sizes = zip(*sorted(Counter(change for change, _ in step).items()), strict=True)
        for change, group, group_factors in zip(changes, x.split(sizes), row.split(sizes), strict=True):
            _COLOUR_CHANGES[change][0](group, group_factors)
        x.clamp_(0, 1)
    return x.index_select(0, back)


def placement(
    height: int, width: int, *, degrees: float, scale: float, shift: tuple[int, int], mirror: bool
) -> list[float]:
    """Rotate and scale about the centre, shift by (right, down) pixels, then mirror.

    The result is the 2 x 3 map from output to input, in coordinates that run from -1 to 1 along each side.
    """
    cos, sin = math.cos(math.radians(degrees)) / scale, math.sin(math.radians(degrees)) / scale
    rows = ((cos, sin * height / width), (-sin * width / height, cos))
    right, down = 2 * shift[0] / width, 2 * shift[1] / height
    return [value for a, b in rows for value in (-a if mirror else a, b, -a * right - b * down)]


def warp(x: Tensor, placements: Tensor, border: str) -> Tensor:
    """Resample [views, images, 3, H, W] by one `placement` per view, given as [views, 6]."""
    count, images, _, height, width = x.shape
    # On the CPU images ride as channels, so the weights are computed once per group, and groups run in
    # parallel. A GPU's threads each loop over the channels, so there every image is a group.
    groups = math.gcd(images, 8) if x.is_cpu else images
    across, down, offset = placements.view(count, 1, 2, 1, 1, 3).unbind(-1)
    columns, rows = _centres(height, width, x.device, x.dtype)
    grid = (across * columns + down * rows).add_(offset)
    grid = grid.expand(-1, groups, -1, -1, -1).flatten(0, 1).permute(0, 2, 3, 1)
    planes = x.view(count * groups, -1, height, width)
    return F.grid_sample(planes, grid, "bilinear", border, False).view_as(x)


@functools.lru_cache(64)
def _centres(height: int, width: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    columns, rows = (
        torch.linspace(-1, 1, n, device=device, dtype=dtype) * (n - 1) / n for n in (width, height)
    )
    return columns, rows[:, None]


def side_tap(sigma: float) -> float:
    """A neighbour's weight in a Gaussian blur. Up to sigma 0.5, taps beyond it weigh under 0.0004."""
    side = math.exp(-0.5 / sigma**2)
    side /= 1 + 2 * side
    return side if side >= 1e-4 else 0.0


def blur(x: Tensor, side: Tensor) -> Tensor:
    """Blur in place by a `side_tap`, with repeated edges."""
    for dim in (-2, -1):
        before, after = (x.narrow(dim, start, x.shape[dim] - 1) for start in (0, 1))
        step = after - before
        before.addcmul_(step, side)
        after.addcmul_(step, side, value=-1)
    return x


def _grey(x: Tensor) -> Tensor:
    red, green, blue = x.split(1, -3)
    return torch.mul(red, LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def brightness(x: Tensor, factor: Factor) -> Tensor:
    return x.mul_(factor)


def contrast(x: Tensor, factor: Factor) -> Tensor:
    return x.lerp_(_grey(x.mean((-2, -1), keepdim=True)), 1 - factor)


def saturation(x: Tensor, factor: Factor) -> Tensor:
    return x.lerp_(_grey(x), 1 - factor)


def gamma(x: Tensor, power: Factor) -> Tensor:
    return x.clamp_min_(1e-8).log_().mul_(power).exp_()


@functools.cache
def _primary_hues(device: torch.device) -> Tensor:
    return sent([0.0, 2, -2], device).view(3, 1, 1)


def hue(x: Tensor, turn: Factor) -> Tensor:
    """Turn the HSV hue, which keeps each pixel's largest and smallest channel."""
    red, green, blue = x.split(1, -3)
    top = torch.maximum(torch.maximum(red, green), blue)
    chroma = top - torch.minimum(torch.minimum(red, green), blue)
    # The way from red around the colour hexagon is how far red has fallen plus how far the others have
    # risen; it runs backwards when blue exceeds green. Both are in sixths of the circle.
    way = (green + blue).sub_(red).sub_(top).div_(chroma + 1e-12).add_(2)
    angle = way.copysign_(green - blue).add_(6 * turn)
    distance = (angle - _primary_hues(x.device)).abs_()
    # A channel is at the top within a sixth of its own hue, and at the bottom from a third away.
    fall = distance.sub_(3).abs_().neg_().add_(2).clamp_(0, 1)
    return torch.addcmul(top, fall, chroma, value=-1, out=x)


# Each works in place.
_COLOUR_CHANGES: list[tuple[Callable[[Tensor, Factor], Tensor], float, float]] = [
    (brightness, 0.6, 1.4),
    (contrast, 0.7, 1.3),
    (saturation, 0.5, 1.5),
    (hue, -0.06, 0.06),
    (gamma, 0.7, 1.3),
]
