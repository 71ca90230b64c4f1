"""BatchNorm statistics that follow the shift and not the class, by a Kalman filter.

A frame's moments in a layer are modelled as: the stored ones + the shift + an offset for its class + noise.
The shift wanders quickly and the offsets slowly. Frames are normalised with the moments that an even mix of
classes would have now, so a run of one class keeps its signal.
"""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.models.classifier import Classifier
from stream_adapters.parts.moments import instance_moments, scale_shift
from stream_adapters.parts.norms import Norm, Observation

# Variances are in units of a class offset's. Shallow layers see the shift, and deep ones the class.
SHIFT_VARIANCE = (0.5, 0.05)  # in the first layer and in the last
FRAME_VARIANCE = 4.0
NEW_CLASS_VARIANCE = 0.5  # A batch is normalised before its classes are known.
SHIFT_MEMORY, OFFSET_MEMORY = 1_000, 10_000  # frames
MIX_MEMORY = 16
# More classes share offsets. Fewer are taken for a part of what the backbone was trained on.
SLOTS = (10, 32)
SHALLOW = 0.15  # Layers up to this depth keep their statistics: the input is restored instead.
MAX_LOG_RATIO = 5.0


@dataclass(kw_only=True)
class Reading(Observation):
    """One pass. Each layer finds its part of `guesses`, and adds what it saw."""

    frame_variance: Tensor | float
    decay: Tensor
    covariance: Tensor
    guesses: tuple[Tensor, ...]
    layers: list[int] = field(default_factory=list)
    means: list[Tensor] = field(default_factory=list)
    spreads: list[Tensor] = field(default_factory=list)


class TrackedNorm(Norm):
    """Works in units of the stored statistics. With a `strength` of 0 it keeps those."""

    standard = False
    index = 0
    strength = 0.0

    def observe(self, x: Tensor, observation: Observation) -> Tensor:
        assert isinstance(observation, Reading)
        if not self.strength:
            return self.stored(x)
        per_unit, origin, gain, trust, centre, log_ratio, per_expected = observation.guesses[self.index]
        _, mean, var = instance_moments(x)
        mean = torch.addcmul(origin, mean, per_unit)
        centre = torch.addcmul(centre, trust, mean.mean(0))
        spread = (mean - centre).square_().addcmul_(var.add_(self.eps).mul_(per_unit), per_unit)
        observation.layers.append(self.index)
        observation.means.append(mean)
        observation.spreads.append(spread)
        ratio = spread.mean(0).mul_(per_expected)
        log_ratio = torch.addcmul(log_ratio, trust, _log_surprise(ratio, ratio, x.shape[0]))
        scale = log_ratio.clamp_(-MAX_LOG_RATIO, MAX_LOG_RATIO).mul_(-self.strength / 2).exp_().mul_(gain)
        shift = torch.addcmul(self.bias, torch.sub(origin, centre, alpha=self.strength), scale)
        return scale_shift(x, scale * per_unit, shift, self.overwrites)


class ShiftTracker(nn.Module):
    """The channels of all layers lie side by side, so that a small batch takes few operations.

    `effects` has a row for the shift and for each offset: changes of mean, then of log variance. All channels
    of a layer share one `covariance`.
    """

    effects: Tensor
    covariance: Tensor
    recent: Tensor
    prior: Tensor
    even: Tensor
    memory: Tensor
    stored: Tensor
    layer_of: Tensor

    def __init__(self, source: Classifier, strength: float) -> None:
        super().__init__()
        self.slots = slots = min(max(source.num_classes, SLOTS[0]), SLOTS[1])
        self.model = source.clone(norm=TrackedNorm)
        layers = [layer for layer in self.model.norms if isinstance(layer, TrackedNorm)]
        depth = (torch.arange(len(layers)) + 0.5) / len(layers)
        for index, layer in enumerate(layers):
            layer.index, layer.strength = index, strength if depth[index] > SHALLOW else 0.0
        self._widths = [len(layer.running_mean) for layer in layers]
        first, last = SHIFT_VARIANCE
        prior = torch.eye(1 + slots).repeat(len(layers), 1, 1)
        prior[:, 0, 0] = first * (last / first) ** depth.square()
        even = torch.tensor([1] + [1 / slots] * slots)
        self.register_buffer("effects", torch.zeros(1 + slots, 2, sum(self._widths)))
        self.register_buffer("covariance", prior.clone())
        self.register_buffer("recent", even.clone())
        constants = {
            "prior": prior,
            "even": even,
            "memory": torch.tensor([SHIFT_MEMORY] + [OFFSET_MEMORY] * slots),
            "stored": torch.cat([torch.empty(3, 0), *(_units(layer).cpu() for layer in layers)], 1),
            "layer_of": torch.repeat_interleave(torch.tensor(self._widths, dtype=torch.int64)),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)
        self.to(source.device)

    def forward(self, images: Tensor, pace: Tensor | float = 1) -> tuple[Tensor, Reading]:
        """Logits, changing nothing. Each layer guesses that the batch has the classes of the last frames."""
        decay = (-pace * len(images) / self.memory).exp()
        covariance = self.prior + decay[:, None] * decay * (self.covariance - self.prior)
        shared = covariance @ self.recent
        noise = NEW_CLASS_VARIANCE + FRAME_VARIANCE / pace / len(images)
        trust = (shared @ self.even / (shared @ self.recent + noise))[self.layer_of]
        expected, even = torch.tensordot(decay * torch.stack([self.recent, self.even]), self.effects, 1)
        guesses = torch.stack(
            [*self.stored, trust, even[0] - trust * expected[0], even[1], (-expected[1]).exp()]
        )
        reading = Reading(
            frame_variance=FRAME_VARIANCE / pace,
            decay=decay,
            covariance=covariance,
            guesses=guesses.split_with_sizes(self._widths, 1),
        )
        logits, reading = self.model.observe(images, reading)
        return logits, replace(reading, guesses=())

    def weigh(self, reading: Reading, classes: Tensor) -> Tensor:
        """Count these frames in the covariance; pass the result to `update`. Inverses may wait for a GPU."""
        slots = classes[:, None] % self.slots == torch.arange(self.slots, device=classes.device)
        design = F.pad(slots.float(), (1, 0), value=1)
        precision = (
            torch.linalg.inv_ex(reading.covariance).inverse + design.T @ design / reading.frame_variance
        )
        covariance = torch.linalg.inv_ex(precision).inverse
        self.covariance.copy_((covariance + covariance.mT) / 2)
        return design

    def update(self, reading: Reading, design: Tensor) -> None:
        """Split what the layers saw between the shift and the offsets of the frames' classes."""
        last = design[-MIX_MEMORY:]
        self.recent.lerp_(last.mean(0), len(last) / MIX_MEMORY)
        # A network may fold frames and patches together. Such a layer tells nothing of the frames.
        read = zip(reading.layers, reading.means, reading.spreads, strict=True)
        seen = {index: (mean, spread) for index, mean, spread in read if len(mean) == len(design)}
        if not seen:
            return
        filled = [
            seen.get(index) or design.new_ones(2, len(design), width)
            for index, width in enumerate(self._widths)
        ]
        mean, spread = (torch.cat(parts, 1) for parts in zip(*filled, strict=True))
        centre, log_ratio = torch.tensordot(
            design, self.effects.mul_(reading.decay[:, None, None]), 1
        ).unbind(1)
        ratio = spread * (-log_ratio).exp()
        surprise = torch.stack([mean - centre, _log_surprise(ratio, ratio.mean(0), len(ratio))]).nan_to_num_(
            0, 0, 0
        )
        gains = self.covariance @ design.T / reading.frame_variance
        surprises, effects = (
            each.split_with_sizes(self._widths, 2) for each in (surprise, self.effects.transpose(0, 1))
        )
        for index in seen:
            effects[index].add_(gains[index] @ surprises[index])


def _units(layer: Norm) -> Tensor:
    """The scale and the shift that standardise a layer's input, and the layer's own scale."""
    per_unit = torch.rsqrt(layer.running_var + layer.eps)
    return torch.stack([per_unit, -layer.running_mean * per_unit, layer.weight])


def _log_surprise(ratio: Tensor, mean: Tensor, count: int) -> Tensor:
    """log(ratio), linearised near the `mean` of `count` frames: a mean of logs would be too low."""
    pivot = (mean * (count / (count + FRAME_VARIANCE))).add_(FRAME_VARIANCE / (count + FRAME_VARIANCE))
    return torch.addcdiv(pivot.log().sub_(1), ratio, pivot)
