"""NOTE's instance-aware batch normalisation."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from stream_adapters.parts.moments import instance_moments, pooled
from stream_adapters.parts.norms import Norm, Observation


class InstanceAware(Norm):
    """Moves the reference moments toward an image's own, as far as those lie beyond `kappa` standard errors.

    The reference is the stored statistics when answering, and the batch's when observing.
    """

    standard = False

    def __init__(self, source: nn.BatchNorm2d, *, kappa: float, momentum: float) -> None:
        super().__init__(source)
        self.kappa, self.momentum = kappa, momentum

    def stored(self, x: Tensor) -> Tensor:
        return self._corrected(*instance_moments(x), self.running_mean, self.running_var)

    def observe(self, x: Tensor, observation: Observation) -> Tensor:
        if (count := x.numel() // x.shape[1]) == 1:
            return self.stored(x)
        x, own_mean, own_var = instance_moments(x)
        mean, var = pooled(own_mean, own_var)
        var = var * (count / (count - 1))
        self.propose(
            observation,
            running_mean=self.running_mean.lerp(mean.detach(), self.momentum),
            running_var=self.running_var.lerp(var.detach(), self.momentum),
        )
        return self._corrected(x, own_mean, own_var, mean, var)

    def _corrected(self, x: Tensor, own_mean: Tensor, own_var: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        if (area := x.shape[2] * x.shape[3]) > 1:
            padded = var + self.eps
            mean = _near(mean, own_mean, padded.sqrt() * (self.kappa / math.sqrt(area)))
            var = _near(var, own_var * (area / (area - 1)), padded * (self.kappa * math.sqrt(2 / (area - 1))))
        return self.by_moments(x, mean, var)


def _near(reference: Tensor, own: Tensor, margin: Tensor) -> Tensor:
    """The reference, clamped to within a margin of an image's own moment."""
    if own.requires_grad and not torch.compiler.is_compiling():
        return _Clamp.apply(reference, own, margin)  # type: ignore[no-any-return]
    return reference.clamp(own - margin, own + margin)


class _Clamp(torch.autograd.Function):
    """Torch's own gradient of a clamp between tensors takes twenty operations."""

    @staticmethod
    def forward(ctx: Any, reference: Tensor, own: Tensor, margin: Tensor) -> Tensor:
        result = reference.clamp(own - margin, own + margin)
        ctx.save_for_backward((reference - result).sign_())
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (side,), (grad,) = ctx.saved_tensors, grads
        by_margin = grad * side
        by_own = by_margin * side
        return grad - by_own, by_own, by_margin
