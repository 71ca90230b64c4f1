"""Random views for self-supervised learning: a draw for each image, applied to the whole batch at once.

Crop, scale and mirror are one warp. Brightness, contrast, saturation, hue and grey are one colour matrix.
The numbers are drawn on the CPU, so that a seed gives the same views on every device.
"""

import math
import random

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.models.pixels import unit_range
from stream_adapters.parts.augment import LUMA, generator_from

ASPECT = 4 / 3
# At full strength, as Barlow Twins has them: each factor's reach from 1, and the hue's in turns.
BRIGHTNESS, CONTRAST, SATURATION, HUE = 0.4, 0.4, 0.2, 0.1
JITTERED, GREY = 0.8, 0.2  # shares of the images


def random_view(images: Tensor, rng: random.Random, *, crop: float, colour: float, mirror: bool) -> Tensor:
    """Views in [0, 1] that keep at least `crop` of each image's area. `colour` is a strength from 0 to 1."""
    draws = torch.rand(11, len(images), generator=generator_from(rng, torch.device("cpu")))
    theta = _window(draws[:5], crop, mirror).to(images.device, non_blocking=True)
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    x = F.grid_sample(unit_range(images), grid, "bilinear", "border", False)
    if not colour:
        return x
    matrix = _colour_matrix(draws[5:], colour).to(images.device, non_blocking=True)
    pixels = x.flatten(2)
    grey = pixels.mean(2)[:, None] @ matrix[:, :, 3:]  # what lower contrast fades to
    return torch.baddbmm(grey, matrix[:, :, :3], pixels).clamp_(0, 1).view_as(x)


def _window(draws: Tensor, crop: float, mirror: bool) -> Tensor:
    """Maps [N, 2, 3] from the view to a rectangle that lies inside the image."""
    area, aspect = crop + (1 - crop) * draws[0], ASPECT ** (2 * draws[1] - 1)
    width = (area * aspect).sqrt().clamp(area, torch.ones(()))
    sides = torch.stack([width, area / width], 1)
    centre = (1 - sides) * (2 * draws[2:4].T - 1)
    if mirror:
        sides[:, 0] *= torch.where(draws[4] < 0.5, -1, 1)
    return torch.cat([sides.diag_embed(), centre[..., None]], 2)


def _colour_matrix(draws: Tensor, strength: float) -> Tensor:
    """[N, 3, 4]: a matrix for each pixel, then weights that turn the image's mean colour into an offset."""
    draws = draws[..., None, None]
    brightness, contrast, saturation, hue = (2 * draws[:4] - 1) * strength * (draws[4] < JITTERED)
    brightness, contrast, turn = 1 + BRIGHTNESS * brightness, 1 + CONTRAST * contrast, math.tau * HUE * hue
    saturation = (1 + SATURATION * saturation) * (draws[5] >= GREY * strength)
    luma = torch.tensor(LUMA).expand(3, 3)
    quarter_turn = torch.tensor([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)  # about the grey axis
    chroma = (torch.eye(3) - luma) @ (turn.cos() * torch.eye(3) + turn.sin() * quarter_turn)
    offset = brightness * (1 - contrast) * luma[0, :, None]
    return torch.cat([brightness * contrast * (luma + saturation * chroma), offset], 2)
