"""NOTE's instance-aware batch normalisation."""

import math

import torch
from torch import Tensor, nn

from stream_adapters.parts.moments import instance_moments, pooled, scale_shift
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
            running_mean=self.running_mean.lerp(mean, self.momentum),
            running_var=self.running_var.lerp(var, self.momentum),
        )
        return self._corrected(x, own_mean, own_var, mean, var)

    def _corrected(self, x: Tensor, own_mean: Tensor, own_var: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        if (area := x.shape[2] * x.shape[3]) > 1:
            own_var = own_var * (area / (area - 1))
            padded = var + self.eps
            mean_margin = padded.sqrt() * (self.kappa / math.sqrt(area))
            var_margin = padded * (self.kappa * math.sqrt(2 / (area - 1)))
            # reference + soft_shrink(own - reference, margin) is the reference clamped to own +- margin.
            mean = torch.clamp(mean, own_mean - mean_margin, own_mean + mean_margin)
            var = torch.clamp(var, own_var - var_margin, own_var + var_margin)
        return scale_shift(x, *self.coefficients(mean, var))
