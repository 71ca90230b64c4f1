"""Replacements for BatchNorm whose forward pass changes nothing: new statistics wait for a commit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.errors import AdapterError
from stream_adapters.parts.moments import instance_moments, pooled, scale_shift


@dataclass
class Observation:
    """What the layers would store after one pass. `labels` are for layers that keep statistics by class."""

    labels: Tensor | None = None
    updates: dict[Tensor, Tensor] = field(default_factory=dict)

    @torch.no_grad()
    def commit(self) -> None:
        """Store it. Call this after the backward pass, which may still need the old values."""
        if self.updates:
            torch._foreach_copy_(list(self.updates), list(self.updates.values()))


class Norm(nn.Module):
    """Stands in for a 2-D BatchNorm under the same tensor names, and keeps timm's fused activation."""

    standard: ClassVar[bool] = True
    """Whether plain BatchNorm with the stored statistics computes the same."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, source: nn.BatchNorm2d) -> None:
        super().__init__()
        assert source.running_mean is not None and source.running_var is not None  # see swap_norms
        self.eps = source.eps
        for name, neutral in (("weight", 1.0), ("bias", 0.0)):
            if (parameter := getattr(source, name)) is None:
                self.register_buffer(name, torch.full_like(source.running_mean, neutral), persistent=False)
            else:
                self.register_parameter(name, parameter)
        self.register_buffer("running_mean", source.running_mean.clone())
        self.register_buffer("running_var", source.running_var.clone())
        for name, child in source.named_children():  # BatchNormAct2d's dropout and activation
            self.add_module(name, child)
        self.observation: Observation | None = None
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.activate(
            self.stored(x) if self.observation is None else self.observe(x, self.observation)
        )

    def activate(self, x: Tensor) -> Tensor:
        for child in self.children():
            x = child(x)
        return x

    def stored(self, x: Tensor) -> Tensor:
        """Normalise with what the layer has stored."""
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)

    def observe(self, x: Tensor, observation: Observation) -> Tensor:
        """Normalise while looking at the batch, and put the new statistics in `observation`."""
        raise NotImplementedError

    def coefficients(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and shift that normalise with these moments, which are [C] or [N, C]."""
        scale = self.weight * torch.rsqrt(var + self.eps)
        return scale, torch.addcmul(self.bias, mean, scale, value=-1)

    def propose(self, observation: Observation, **values: Tensor) -> None:
        for name, value in values.items():
            observation.updates[getattr(self, name)] = value.detach()


class BatchStatistics(Norm):
    """Normalises a batch by its own moments, and stores them for batches too small to have any."""

    def observe(self, x: Tensor, observation: Observation) -> Tensor:
        if x.numel() == x.shape[1]:  # one value has no variance
            return self.stored(x)
        return self.normalise(x, observation)

    def normalise(self, x: Tensor, observation: Observation) -> Tensor:
        mean, var = torch.zeros_like(self.running_mean), torch.zeros_like(self.running_var)
        self.propose(observation, running_mean=mean, running_var=var)
        return F.batch_norm(x, mean, var, self.weight, self.bias, training=True, momentum=1.0, eps=self.eps)


class ExactBatchStatistics(BatchStatistics):
    """Sums ten times more exactly than torch's channels-last kernel, and makes a step a fifth slower."""

    def normalise(self, x: Tensor, observation: Observation) -> Tensor:
        x, own_mean, own_var = instance_moments(x)
        mean, var = pooled(own_mean, own_var)
        count = x.numel() // x.shape[1]
        self.propose(observation, running_mean=mean, running_var=var * (count / (count - 1)))
        return scale_shift(x, *self.coefficients(mean, var))


def swap_norms(net: nn.Module, make: Callable[[nn.BatchNorm2d], Norm]) -> None:
    """Replace every 2-D BatchNorm that has statistics, refusing any whose function would change."""
    made: dict[nn.Module, Norm] = {}
    for name, layer in list(net.named_modules(remove_duplicate=False)):
        if isinstance(layer, nn.BatchNorm2d) and layer.running_mean is not None:
            if layer not in made:
                made[layer] = norm = make(layer)
                probe = torch.linspace(-4, 4, layer.num_features * 8).view(2, -1, 2, 2).to(layer.running_mean)
                expected = layer(probe)
                found = norm.activate(Norm.stored(norm, probe))
                if found.shape != expected.shape or not torch.allclose(found, expected, atol=1e-5):
                    raise AdapterError(
                        f"The layer {name} ({type(layer).__name__}) does more than BatchNorm, so replacing "
                        "it would change the model. Split it into nn.BatchNorm2d and the rest."
                    )
            parent, _, child = name.rpartition(".")
            net.get_submodule(parent).add_module(child, made[layer])
