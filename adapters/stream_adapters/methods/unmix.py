"""UnMix-TNS (Tomar, Vray, Thiran and Bozorgtabar, "Un-Mixing Test-Time Normalization Statistics", ICLR 2024).

Rule: each BatchNorm's statistics are split into components. A frame is normalised by their mixture, with its
own statistics standing in for the components that it resembles, and then moves those. No gradients.

The components start at random, and the seed moves the error by several points. A seed gives the same start
as `torch.manual_seed` with that number gives the authors' code.

Departures: the rate follows each batch's real size, and only learning moves the components.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from stream_adapters.learner import Answer, Learner
from stream_adapters.options import Options, option
from stream_adapters.parts.moving_norms import Unmixing


@dataclass(frozen=True, kw_only=True)
class UnmixOptions(Options):
    components: int = option(
        16, "Components in each layer; the paper takes 128 for mixed shifts.", low=1, high=1024
    )
    frames: int = option(64, "Frames over which the components move by a tenth.", imagenet=16, low=1)


class Unmix(Learner[UnmixOptions]):
    """A mixture of statistics in each layer, with no gradients. Steady on class runs; gains little."""

    options_type = UnmixOptions
    needs = "BatchNorm"
    replays = True

    def build(self) -> None:
        options, generator = self.options, torch.Generator().manual_seed(self.seed)
        layer = partial(Unmixing, components=options.components, frames=options.frames, generator=generator)
        self.model = self.keep("model", self.source.clone(norm=layer).with_norms())

    def answer(self, images: Tensor) -> Answer:
        return Answer(*self.model.observe(images))

    def update(self, images: Tensor, answer: Answer) -> int:
        answer.observation.commit()
        return 1
