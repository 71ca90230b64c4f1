"""Normalisation by statistics that follow the stream: RoTTA's, TRIBE's and UnMix-TNS's."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.parts.moments import instance_moments, pooled, scale_shift
from stream_adapters.parts.norms import Norm, Observation


class Robust(Norm):
    """Moves the stored statistics toward the batch's, and normalises with the result."""

    def __init__(self, source: nn.BatchNorm2d, *, momentum: float) -> None:
        super().__init__(source)
        self.momentum = momentum

    def observe(self, x: Tensor, observation: Observation) -> Tensor:
        x, own_mean, own_var = instance_moments(x)
        mean, var = pooled(own_mean, own_var)
        mean, var = self.running_mean.lerp(mean, self.momentum), self.running_var.lerp(var, self.momentum)
        self.propose(observation, running_mean=mean, running_var=var)
        return scale_shift(x, *self.coefficients(mean, var))


class Balanced(Norm):
    """Keeps moments for each predicted class, and normalises as if all classes were equally common."""

    class_mean: Tensor
    class_var: Tensor

    def __init__(self, source: nn.BatchNorm2d, *, classes: int, rate: float, sharing: float) -> None:
        super().__init__(source)
        self.rate, self.sharing = rate, sharing
        self.register_buffer("class_mean", self.running_mean.repeat(classes, 1))
        self.register_buffer("class_var", self.running_var.repeat(classes, 1))

    def observe(self, x: Tensor, observation: Observation) -> Tensor:
        labels = observation.labels
        assert labels is not None, "Balanced layers need pseudo-labels"
        x, own_mean, own_var = instance_moments(x)
        members = F.one_hot(labels, len(self.class_mean)).T.to(x.dtype)  # [K, N]
        counts = members.sum(1, keepdim=True)
        weights = members * counts.reciprocal().clamp_max(self.rate)
        gap = own_mean - self.class_mean[labels]
        # All three are zero for absent classes.
        move, pull = weights @ gap, weights.sum(1, keepdim=True)
        spread = weights @ (own_var + gap.square()) - move.square()
        if self.sharing:  # every class also follows the average of those present
            present = counts.count_nonzero()
            move, pull, spread = (
                own.lerp(own.sum(0) / present, self.sharing) for own in (move, pull, spread)
            )
        class_mean, class_var = self.class_mean + move, self.class_var * (1 - pull) + spread
        mean = class_mean.mean(0)
        var = class_var.mean(0) + (class_mean - mean).square().sum(0) / (len(class_mean) - 1)
        self.propose(
            observation, class_mean=class_mean, class_var=class_var, running_mean=mean, running_var=var
        )
        return scale_shift(x, *self.coefficients(mean, var))


class Unmixing(Norm):
    """Splits the statistics into components. An image stands in for those it resembles, and moves them."""

    standard = False
    component_mean: Tensor
    component_var: Tensor

    def __init__(
        self, source: nn.BatchNorm2d, *, components: int, frames: int, generator: torch.Generator
    ) -> None:
        super().__init__(source)
        self.frames = frames
        # Half of the source's variance lies within the components, and half between them.
        within = 0.5 if components > 1 else 1.0
        between = self.running_var * ((1 - within) * components / max(1, components - 1))
        noise = torch.randn(components, len(between), generator=generator).to(between)
        self.register_buffer("component_mean", self.running_mean + between.sqrt() * noise)
        self.register_buffer("component_var", (within * self.running_var).repeat(components, 1))

    def stored(self, x: Tensor) -> Tensor:
        return self._unmixed(x, None)

    def observe(self, x: Tensor, observation: Observation) -> Tensor:
        return self._unmixed(x, observation)

    def _unmixed(self, x: Tensor, observation: Observation | None) -> Tensor:
        x, own_mean, own_var = instance_moments(x)
        means, variances = self.component_mean, self.component_var
        weights = (F.normalize(own_mean) @ F.normalize(means).T / 0.07).softmax(1)  # [N, J]
        mixed = means.lerp(own_mean[:, None], weights[..., None])
        mean = mixed.mean(1)
        within = variances.mean(0) + (own_var - weights @ variances) / len(means)
        var = within + (mixed - mean[:, None]).square_().mean(1)
        if observation is not None:
            shares = weights.T * ((1 - math.pow(0.9, len(x) / self.frames)) / len(x))
            kept = 1 - shares.sum(1, keepdim=True)
            self.propose(
                observation,
                component_mean=kept * means + shares @ own_mean,
                component_var=kept * variances + shares @ own_var,
            )
        return scale_shift(x, *self.coefficients(mean, var))
