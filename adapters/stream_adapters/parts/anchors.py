"""Ways to tie one set of weights to another."""

from collections.abc import Sequence

import torch
from torch import Tensor


@torch.no_grad()
def move_toward(weights: Sequence[Tensor], targets: Sequence[Tensor], rate: float) -> None:
    """One step of a moving average: of a teacher toward its student, or a student toward the source."""
    torch._foreach_lerp_(list(weights), list(targets), rate)


@torch.no_grad()
def restore_randomly(
    weights: Sequence[Tensor], sources: Sequence[Tensor], rate: float, generator: torch.Generator
) -> None:
    """Return each scalar to its source value with probability `rate`."""
    for weight, source in zip(weights, sources, strict=True):
        chosen = torch.rand(weight.shape, generator=generator, device=weight.device) < rate
        torch.where(chosen, source, weight, out=weight)
