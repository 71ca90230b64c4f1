"""Normalisation by statistics that follow the stream: RoTTA's, TRIBE's and UnMix-TNS's."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.parts.moments import Influence, batch_moments, instance_moments
from stream_adapters.parts.norms import Norm, Observation


class Robust(Norm):
    """Moves the stored statistics toward the batch's, and normalises with the result."""

    def __init__(self, source: nn.BatchNorm2d, *, momentum: float) -> None:
        super().__init__(source)
        self.momentum = momentum

    def observe(self, x: Tensor, observation: Observation) -> Tensor:
        centre, var = batch_moments(x)
        mean, var = self.running_mean.lerp(centre, self.momentum), self.running_var.lerp(var, self.momentum)
        self.propose(observation, running_mean=mean, running_var=var)
        return self.by_moments(x, mean, var, Influence(self.momentum / x.shape[0], centre[None]))


@dataclass(frozen=True)
class Membership:
    """How a batch's frames count in the statistics of K classes. It is the same in every layer."""

    labels: Tensor
    weights: Tensor  # [K, N], zero outside a frame's own class
    sharing: float  # Every class follows the average of those present by this much,
    each: Tensor  # which is so much of each.
    kept: Tensor  # [K, 1]: what remains of a class's variance
    share: Tensor  # [N, 1]: a frame's part in the mean over the classes
    own: Tensor  # How much of that part goes to its own class alone, times K / (K - 1).

    @classmethod
    def of(cls, labels: Tensor, classes: int, rate: float, sharing: float) -> "Membership":
        members = (torch.arange(classes, device=labels.device)[:, None] == labels).float()
        counts = members.sum(1, keepdim=True)
        weights, each = members * counts.reciprocal().clamp_max(rate), sharing / counts.count_nonzero()
        spread = _shared(weights, sharing, each)
        kept, share = 1 - spread.sum(1, keepdim=True), spread.mean(0)[:, None]
        own = (1 - sharing) * classes / (classes - 1) / (1 - sharing + each * classes)
        return cls(labels, weights, sharing, each, kept, share, own)


def _shared(rows: Tensor, sharing: float, each: Tensor) -> Tensor:
    return torch.add(each * rows.sum(0), rows, alpha=1 - sharing) if sharing else rows


@dataclass(kw_only=True)
class ByClass(Observation):
    membership: Membership


class Balanced(Norm):
    """Keeps moments for each predicted class, and normalises as if all classes were equally common."""

    class_mean: Tensor
    class_var: Tensor

    def __init__(self, source: nn.BatchNorm2d, *, classes: int) -> None:
        super().__init__(source)
        self.register_buffer("class_mean", self.running_mean.repeat(classes, 1))
        self.register_buffer("class_var", self.running_var.repeat(classes, 1))

    def observe(self, x: Tensor, observation: Observation) -> Tensor:
        assert isinstance(observation, ByClass)
        of, before = observation.membership, self.class_mean
        _, own_mean, own_var = instance_moments(x.detach())
        gap = own_mean.sub_(before.index_select(0, of.labels))
        move = of.weights @ gap  # zero for absent classes, as is the spread
        spread = (of.weights @ own_var.addcmul_(gap, gap)).addcmul_(move, move, value=-1)
        class_mean = before + _shared(move, of.sharing, of.each)
        class_var = _shared(spread, of.sharing, of.each).addcmul_(self.class_var, of.kept)
        mean = class_mean.mean(0)
        apart = class_mean - mean
        var = torch.addcmul(class_var, apart, apart, value=len(apart) / (len(apart) - 1)).mean(0)
        self.propose(
            observation, class_mean=class_mean, class_var=class_var, running_mean=mean, running_var=var
        )
        moved = before + move if of.sharing else class_mean
        centre = torch.addcmul(moved, apart, of.own, value=-1).index_select(0, of.labels)
        return self.by_moments(x, mean, var, Influence(of.share, centre))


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
        return self.by_moments(x, mean, var)
