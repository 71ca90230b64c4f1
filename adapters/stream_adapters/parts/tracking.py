"""BatchNorm statistics that follow the shift and not the class, by a Kalman filter.

A frame's moments in a layer are modelled as: the stored ones + the shift + an offset for its class + noise.
The shift wanders quickly and the offsets slowly. Frames are normalised with the moments that an even mix of
classes would have now, so a run of one class keeps its signal.
"""

from dataclasses import dataclass, field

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
    """One pass. The vectors weigh the shift and then each offset; `moments` is filled by the layers."""

    frame_variance: float
    decay: Tensor
    recent: Tensor
    even: Tensor
    trust: Tensor
    covariance: Tensor
    moments: dict["TrackedNorm", tuple[Tensor, Tensor]] = field(default_factory=dict)


class TrackedNorm(Norm):
    """`effects` has a row for the shift and for each offset: changes of mean, then of log variance."""

    standard = False
    effects: Tensor
    index = 0
    strength = 0.0

    def __init__(self, source: nn.BatchNorm2d, slots: int) -> None:
        super().__init__(source)
        self.register_buffer("effects", self.running_mean.new_zeros(1 + slots, 2, source.num_features))

    def observe(self, x: Tensor, observation: Observation) -> Tensor:
        assert isinstance(observation, Reading)
        if not self.strength:
            return self.stored(x)
        _, mean, var = instance_moments(x)
        unit = self.running_var + self.eps
        mean = (mean - self.running_mean) * unit.rsqrt()
        expected = torch.tensordot(observation.recent, self.effects, 1)
        even = torch.tensordot(observation.even, self.effects, 1)
        trust = observation.trust[self.index]
        centre = even[0] + trust * (mean.mean(0) - expected[0])
        spread = (var + self.eps) / unit + (mean - centre).square()
        observation.moments[self] = mean, spread
        log_ratio = even[1] + trust * _log_surprise(spread, expected[1]).mean(0)
        ratio = (self.strength * log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)).exp()
        mean = torch.addcmul(self.running_mean, centre, unit.sqrt(), value=self.strength)
        return scale_shift(x, *self.coefficients(mean, unit * ratio - self.eps))


class ShiftTracker(nn.Module):
    """The filter's covariance, which all channels of a layer share. The estimates live in `model`."""

    covariance: Tensor
    recent: Tensor
    prior: Tensor
    even: Tensor
    memory: Tensor

    def __init__(self, source: Classifier, strength: float) -> None:
        super().__init__()
        self.slots = slots = min(max(source.num_classes, SLOTS[0]), SLOTS[1])
        self.model = source.clone(norm=lambda layer: TrackedNorm(layer, slots))
        layers = [layer for layer in self.model.norms if isinstance(layer, TrackedNorm)]
        depth = (torch.arange(len(layers)) + 0.5) / len(layers)
        for index, layer in enumerate(layers):
            layer.index, layer.strength = index, strength if depth[index] > SHALLOW else 0.0
        first, last = SHIFT_VARIANCE
        prior = torch.eye(1 + slots).repeat(len(layers), 1, 1)
        prior[:, 0, 0] = first * (last / first) ** depth.square()
        even = torch.tensor([1] + [1 / slots] * slots)
        self.register_buffer("covariance", prior.clone())
        self.register_buffer("recent", even.clone())
        memory = torch.tensor([SHIFT_MEMORY] + [OFFSET_MEMORY] * slots)
        for name, constant in (("prior", prior), ("even", even), ("memory", memory)):
            self.register_buffer(name, constant, persistent=False)
        self.to(source.device)

    def forward(self, images: Tensor, pace: float = 1) -> tuple[Tensor, Reading]:
        """Logits, changing nothing. Each layer guesses that the batch has the classes of the last frames."""
        decay = (-pace * len(images) / self.memory).exp()
        covariance = self.prior + decay[:, None] * decay * (self.covariance - self.prior)
        shared = covariance @ self.recent
        noise = NEW_CLASS_VARIANCE + FRAME_VARIANCE / pace / len(images)
        reading = Reading(
            frame_variance=FRAME_VARIANCE / pace,
            decay=decay,
            recent=decay * self.recent,
            even=decay * self.even,
            trust=shared @ self.even / (shared @ self.recent + noise),
            covariance=covariance,
        )
        return self.model.observe(images, reading)[0], reading

    def update(self, reading: Reading, classes: Tensor) -> None:
        """Split what the layers saw between the shift and the offsets of these classes."""
        design = F.pad(F.one_hot(classes % self.slots, self.slots).float(), (1, 0), value=1)
        precision = torch.linalg.inv(reading.covariance) + design.T @ design / reading.frame_variance
        covariance = torch.linalg.inv(precision)
        self.covariance = (covariance + covariance.mT) / 2
        gains = self.covariance @ design.T / reading.frame_variance
        for layer, (mean, spread) in reading.moments.items():
            if len(mean) != len(classes):  # The network has folded frames and patches together.
                continue
            effects = layer.effects.mul_(reading.decay[:, None, None]).flatten(1)
            centre, log_ratio = (design @ effects).chunk(2, 1)
            surprise = torch.cat([mean - centre, _log_surprise(spread, log_ratio)], 1)
            effects.addmm_(gains[layer.index], surprise.nan_to_num(0, 0, 0))
        last = design[-MIX_MEMORY:]
        self.recent = self.recent.lerp(last.mean(0), len(last) / MIX_MEMORY)


def _log_surprise(spread: Tensor, expected_log: Tensor) -> Tensor:
    """log(spread) - expected, linearised near the batch's mean: a mean of logs would be too low."""
    ratio = spread * (-expected_log).exp()
    pivot = (ratio.sum(0) + FRAME_VARIANCE) / (len(ratio) + FRAME_VARIANCE)
    return ratio / pivot + (pivot.log() - 1)
