"""From pixels to a network's input."""

from collections.abc import Sequence

import torch
from torch import Tensor


def unit_range(images: Tensor) -> Tensor:
    """uint8 pixels as floats in [0, 1]. Floats are taken to be in that range already."""
    return images.float().div_(255) if images.dtype == torch.uint8 else images


class Normaliser:
    def __init__(self, mean: Sequence[float], std: Sequence[float], device: torch.device) -> None:
        centre, spread = torch.tensor([mean, std], device=device)
        self._terms = torch.stack([1 / spread, -centre / spread])

    def __call__(self, images: Tensor, layout: torch.memory_format) -> Tensor:
        # Three channels are too few to vectorise over, so the terms are repeated along a whole row.
        rows = self._terms[:, :, None, None].expand(2, 3, 1, images.shape[3]).clone(memory_format=layout)
        x = unit_range(images.to(memory_format=layout))
        return torch.addcmul(rows[1:], x, rows[:1]).to(memory_format=layout)
