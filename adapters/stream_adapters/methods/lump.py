"""LUMP (Madaan et al., "Representational Continuity for Unsupervised Continual Learning", ICLR 2022).

Rule: blend each view of the arriving frames with a view of frames from a reservoir, in one proportion drawn
from Beta(alpha, alpha), and apply the objective to the blends. Then offer the plain frames to the reservoir.

Departures: both views of a remembered frame are fresh. It starts from trained weights, with Adam and stored
BatchNorm statistics.
"""

import random
from dataclasses import dataclass

from torch import Tensor

from stream_adapters.feature_learner import SelfSupervisedLearner, SelfSupervisedOptions
from stream_adapters.options import option
from stream_adapters.parts.replay import Reservoir, megabytes_option, memory_option


@dataclass(frozen=True, kw_only=True)
class LumpOptions(SelfSupervisedOptions):
    alpha: float = option(0.4, "Higher values make blends more even.", low=0.01)
    memory: int = memory_option(256)
    megabytes: float = megabytes_option()


class Lump(SelfSupervisedLearner[LumpOptions]):
    """Learns an embedding from blends of new and remembered frames, so replay costs no extra pass."""

    options_type = LumpOptions
    replays = True
    memory: Reservoir

    def build(self) -> None:
        super().build()
        memory = Reservoir(self.options.memory, self.options.megabytes, self.source.device)
        self.memory = self.keep("memory", memory, bulky=True)

    def loss(self, images: Tensor, rng: random.Random) -> Tensor:
        views = self.views(images, rng)
        if len(self.memory):
            past = self.views(self.memory.frames.images[self.memory.sample(len(images), rng)], rng)
            views = past.lerp(views, rng.betavariate(self.options.alpha, self.options.alpha))
        return self.compared(self.model.embed(views))[0]

    def after_steps(self, images: Tensor, rng: random.Random) -> None:
        self.memory.offer(images, rng)
