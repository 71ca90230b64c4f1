"""CoTTA's augmentation, on the device, for whole batches of [0, 1] images of any shape.

As published, one draw serves a batch and only the noise differs between its images. Padding, rotation,
scaling, translation, cropping and mirroring are one warp.
"""

import math
import random
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.device import sent
from stream_adapters.options import option

Augmentation = Literal["strong", "flip", "none"]
LUMA = (0.2989, 0.587, 0.114)


def augment_option() -> Augmentation:
    return option("strong", "Random colour and geometry, a mirror image, or the frames as they are.")


def generator_from(rng: random.Random, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(rng.getrandbits(63))


def augment(images: Tensor, kind: Augmentation, rng: random.Random, *, plain: bool = False) -> Tensor:
    """A view of `images`, which stay untouched. `plain` is ROID's: reflected borders, no blur or noise."""
    if kind != "strong":
        return images.flip(3) if kind == "flip" else images
    x = images.clone(memory_format=torch.contiguous_format)  # colour planes vectorise best
    for change, low, high in rng.sample(_COLOUR_CHANGES, len(_COLOUR_CHANGES)):
        x = change(x, rng.uniform(low, high)).clamp_(0, 1)
    x = warp(
        x,
        degrees=rng.uniform(-15, 15),
        scale=rng.uniform(0.9, 1.1),
        shift=(round(rng.uniform(-1, 1) * x.shape[3] / 8), round(rng.uniform(-1, 1) * x.shape[2] / 8)),
        mirror=rng.random() < 0.5,
        border="reflection" if plain else "border",
    )
    if plain:
        return x
    # Drawing is slow, so each image gets the same run of numbers, one further along.
    size = x[0].numel()
    draws = torch.randn(size + len(x) - 1, generator=generator_from(rng, x.device), device=x.device)
    noise = draws.unfold(0, size, 1).view(x.shape)
    return blur(x, rng.uniform(0.001, 0.5)).add_(noise, alpha=0.005).clamp_(0, 1)


def warp(
    x: Tensor, *, degrees: float, scale: float, shift: tuple[int, int], mirror: bool, border: str
) -> Tensor:
    """Rotate and scale about the centre, shift by (right, down) pixels, then mirror."""
    count, _, height, width = x.shape
    cos, sin = math.cos(math.radians(degrees)) / scale, math.sin(math.radians(degrees)) / scale
    # The map from output to input, in coordinates that run from -1 to 1 along each side.
    rows = ((cos, sin * height / width), (-sin * width / height, cos))
    right, down = 2 * shift[0] / width, 2 * shift[1] / height
    theta = sent([[[-a if mirror else a, b, -a * right - b * down] for a, b in rows]], x.device).to(x.dtype)
    grid = F.affine_grid(theta, [1, 3, height, width], align_corners=False)
    # Images ride as channels, so the weights are computed once per group. The CPU runs groups in parallel.
    groups = math.gcd(count, 8)
    planes = x.view(groups, -1, height, width)
    return F.grid_sample(planes, grid.expand(groups, -1, -1, -1), "bilinear", border, False).view_as(x)


def blur(x: Tensor, sigma: float) -> Tensor:
    """Gaussian blur with repeated edges. Up to sigma 0.5, taps beyond the nearest weigh under 0.0004."""
    side = math.exp(-0.5 / sigma**2)
    side /= 1 + 2 * side
    if side < 1e-4:
        return x
    for dim in (2, 3):
        length = x.shape[dim] - 1
        step = x.narrow(dim, 1, length) - x.narrow(dim, 0, length)
        x.narrow(dim, 0, length).add_(step, alpha=side)
        x.narrow(dim, 1, length).sub_(step, alpha=side)
    return x


def _grey(x: Tensor) -> Tensor:
    red, green, blue = x.split(1, 1)
    return torch.mul(red, LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def brightness(x: Tensor, factor: float) -> Tensor:
    return x.mul_(factor)


def contrast(x: Tensor, factor: float) -> Tensor:
    return x.lerp_(_grey(x.mean((2, 3), keepdim=True)), 1 - factor)


def saturation(x: Tensor, factor: float) -> Tensor:
    return x.lerp_(_grey(x), 1 - factor)


def gamma(x: Tensor, power: float) -> Tensor:
    return x.clamp_min_(1e-8).log_().mul_(power).exp_()


def hue(x: Tensor, turn: float) -> Tensor:
    """Turn the HSV hue, which keeps each pixel's largest and smallest channel."""
    red, green, blue = x.split(1, 1)
    top = torch.maximum(torch.maximum(red, green), blue)
    chroma = top - torch.minimum(torch.minimum(red, green), blue)
    # The way from red around the colour hexagon is how far red has fallen plus how far the others have
    # risen; it runs backwards when blue exceeds green. Both are in sixths of the circle.
    way = (green + blue).sub_(red).sub_(top).div_(chroma + 1e-12).add_(2)
    angle = way.copysign_(green - blue).add_(6 * turn)
    distance = (angle - sent([0.0, 2, -2], x.device).view(3, 1, 1)).abs_()
    # A channel is at the top within a sixth of its own hue, and at the bottom from a third away.
    fall = distance.sub_(3).abs_().neg_().add_(2).clamp_(0, 1)
    return torch.addcmul(top, fall, chroma, value=-1)


_COLOUR_CHANGES: list[tuple[Callable[[Tensor, float], Tensor], float, float]] = [
    (brightness, 0.6, 1.4),
    (contrast, 0.7, 1.3),
    (saturation, 0.5, 1.5),
    (hue, -0.06, 0.06),
    (gamma, 0.7, 1.3),
]
