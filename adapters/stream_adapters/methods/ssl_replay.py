"""Buffer-SSL (Purushwalkam et al., "The Challenges of Continuous Self-Supervised Learning", 2022).

Rule: the stream only feeds a memory, and every step is SimSiam on a sample of that. The minimum-redundancy
memory keeps a moving average of each frame's projection, and drops the older of the two most alike frames.

Departures: training starts with the first batch, not when the memory is full. Frames are compared by 128 of
the projection's dimensions. It starts from trained weights, with Adam and stored BatchNorm statistics.
"""

import random
from dataclasses import dataclass

from torch import Tensor

from stream_adapters.feature_learner import (
    SelfSupervisedLearner,
    SelfSupervisedOptions,
    head_lr_option,
    relative_lr_option,
)
from stream_adapters.options import option
from stream_adapters.parts.objectives import ObjectiveName, objective_option
from stream_adapters.parts.replay import (
    MEMORIES,
    MinimumRedundancy,
    Policy,
    megabytes_option,
    memory_option,
    policy_option,
)


@dataclass(frozen=True, kw_only=True)
class SslReplayOptions(SelfSupervisedOptions):
    objective: ObjectiveName = objective_option("simsiam")
    lr: float = relative_lr_option(0.0001)
    head_lr: float = head_lr_option(0.001)
    steps: int = option(4, "Gradient steps in an update.", high=1000)
    policy: Policy = policy_option("minred")
    memory: int = memory_option(16384)
    megabytes: float = megabytes_option()
    max_age: int = option(1_000_000, "With minred, frames after which even a unique one goes; 0 is never.")


class SslReplay(SelfSupervisedLearner[SslReplayOptions]):
    """Learns an embedding from a memory that drops near duplicates. Made for video."""

    options_type = SslReplayOptions
    replays = True

    def build(self) -> None:
        super().build()
        options = self.options
        size = options.memory, options.megabytes, self.source.device
        minred = options.policy == "minred"
        memory = MinimumRedundancy(*size, options.max_age) if minred else MEMORIES[options.policy](*size)
        self.memory = self.keep("memory", memory, bulky=True)

    def before_steps(self, images: Tensor, rng: random.Random) -> None:
        assert self.memory is not None
        self.memory.offer(images, rng)

    def loss(self, images: Tensor, rng: random.Random) -> Tensor:
        return self.rehearse(rng)
