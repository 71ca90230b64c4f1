"""Replacements for BatchNorm whose forward pass changes nothing: new statistics wait for a commit."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.errors import AdapterError
from stream_adapters.parts.moments import (
    Influence,
    batch_moments,
    instance_moments,
    normalise,
    pooled,
)

# From this many values of a channel, torch's channels-last kernel on the CPU is slow and rounds badly.
LONG_SUM = 2**15


@dataclass
class Observation:
    """What the layers would store after one pass. Several `views` of a batch may lie end to end in it."""

    views: int = 1
    # Not a dict: a compiler would tie its graph to the identity of the keys, and so to one learner.
    targets: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)

    @torch.no_grad()
    def commit(self) -> None:
        """Store it. Call this after the backward pass, which may still need the old values."""
        if last := dict(zip(self.targets, self.values, strict=True)):  # a layer may have run twice
            torch._foreach_copy_(list(last), list(last.values()))


class Norm(nn.Module):
    """Stands in for a 2-D BatchNorm under the same tensor names, and keeps timm's fused activation."""

    standard: ClassVar[bool] = True
    """Whether plain BatchNorm with the stored statistics computes the same."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    overwrites = False
    """Whether nothing else reads this layer's input."""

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
        if x.dtype == torch.bfloat16:  # statistics need all of float32's digits
            with torch.autocast(x.device.type, enabled=False):
                return self.forward(x.float()).bfloat16()
        observation = self.observation
        return self.activate(self.stored(x) if observation is None else self.observe(x, observation))

    def activate(self, x: Tensor) -> Tensor:
        for child in self._modules.values():
            x = child(x)  # type: ignore[misc]
        return x

    def stored(self, x: Tensor) -> Tensor:
        """Normalise with what the layer has stored."""
        if self.overwrites and _is_long(x) and not torch.is_grad_enabled():
            return self.by_moments(x, self.running_mean, self.running_var)
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)

    def observe(self, x: Tensor, observation: Observation) -> Tensor:
        """Normalise while looking at the batch, and put the new statistics in `observation`."""
        raise NotImplementedError

    def by_moments(self, x: Tensor, mean: Tensor, var: Tensor, influence: Influence | None = None) -> Tensor:
        return normalise(x, mean, var, self.weight, self.bias, self.eps, influence, self.overwrites)

    def propose(self, observation: Observation, **values: Tensor) -> None:
        for name, value in values.items():
            observation.targets.append(getattr(self, name))
            observation.values.append(value)


class BatchStatistics(Norm):
    """Normalises a batch by its own moments, and stores them for batches too small to have any."""

    def observe(self, x: Tensor, observation: Observation) -> Tensor:
        if x.numel() == x.shape[1] * observation.views:  # one value has no variance
            return self.stored(x)
        if (views := observation.views) > 1:  # each by its own moments, which are not stored
            x, mean, var = instance_moments(x)
            both = pooled(*(each.unflatten(0, (views, -1)).transpose(0, 1) for each in (mean, var)))
            mean, var = (each.repeat_interleave(x.shape[0] // views, 0) for each in both)
            return self.by_moments(x, mean, var)
        if _is_long(x) or torch.compiler.is_compiling():
            (mean, var), count = batch_moments(x), x.numel() // x.shape[1]
            self.propose(observation, running_mean=mean, running_var=var * (count / (count - 1)))
            return self.by_moments(x, mean, var, Influence(1 / x.shape[0], mean[None]))
        mean, var = x.new_zeros(x.shape[1]), x.new_zeros(x.shape[1])
        self.propose(observation, running_mean=mean, running_var=var)
        return F.batch_norm(x, mean, var, self.weight, self.bias, training=True, momentum=1.0, eps=self.eps)


def _is_long(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling() and x.numel() >= LONG_SUM * x.shape[1]


def batch_norms(net: nn.Module) -> list[tuple[str, nn.BatchNorm2d]]:
    """The 2-D BatchNorm layers that have statistics, under each of their names."""
    layers = net.named_modules(remove_duplicate=False)
    return [
        (name, it) for name, it in layers if isinstance(it, nn.BatchNorm2d) and it.running_mean is not None
    ]


def swap_norms(net: nn.Module, make: Callable[[nn.BatchNorm2d], Norm], sole_readers: Container[str]) -> None:
    """Replace every one of the `batch_norms`, refusing any whose function would change."""
    made: dict[nn.Module, Norm] = {}
    for name, layer in batch_norms(net):
        if layer not in made:
            made[layer] = norm = make(layer)
            probe = torch.linspace(-4, 4, layer.num_features * 8).view(2, -1, 2, 2).to(norm.running_mean)
            expected = layer(probe)
            found = norm.activate(Norm.stored(norm, probe))
            if found.shape != expected.shape or not torch.allclose(found, expected, atol=1e-5):
                raise AdapterError(
                    f"The layer {name} ({type(layer).__name__}) does more than BatchNorm, so replacing "
                    "it would change the model. Split it into nn.BatchNorm2d and the rest."
                )
            norm.overwrites = name in sole_readers
        net.set_submodule(name, made[layer])
