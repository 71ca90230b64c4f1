"""RanPAC (McDonnell et al., "Random Projections and Pre-trained Models for Continual Learning", 2023).

Rule: lift frozen features through a fixed random layer, u = relu(P'h), and fit ridge regression from u to
the classes. Its sums add up over the stream, so it equals a fit to all labels at once.

Departures: the ridge is a fixed share of the mean square of u, where the paper picks it on held-out images
of each task. The backbone is not adapted first. Features have unit length, and are joined with those of two
earlier stages (stages=0 gives the paper's). The layer is narrower than the paper's 10,000.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.incremental.closed_form import ClosedFormLearner, stages_option
from stream_adapters.incremental.statistics import ClassMoments, solve
from stream_adapters.options import Options, option
from stream_adapters.parts.augment import generator_from
from stream_adapters.parts.heads import COSINE_SCALE
from stream_adapters.parts.values import Values

UNITS_PER_FEATURE = 16


@dataclass(frozen=True, kw_only=True)
class RanpacOptions(Options):
    width: int = option(4096, "Random units, and at most 16 for each feature.", low=1, high=20000)
    ridge: float = option(0.03, "The ridge, in mean squared lengths of a lifted frame.", low=1e-4)
    stages: int = stages_option(2)


class Ranpac(ClosedFormLearner[RanpacOptions]):
    """Ridge regression on a wide random layer over the frozen model's features."""

    options_type = RanpacOptions

    def build_parts(self) -> None:
        self.tap(self.options.stages)
        device, width = self.source.device, min(self.options.width, UNITS_PER_FEATURE * self.feature_size)
        generator = generator_from(self.rng("layer"), torch.device("cpu"))
        weight = torch.randn(self.feature_size, width, generator=generator).to(device)
        self.layer = self.keep("layer", Values(device, weight=weight))
        self.moments = self.keep("moments", ClassMoments(width, device, torch.float32))

    def absorb(self, features: Tensor, rows: Tensor) -> None:
        self.moments.add(self.lifted(features), rows)

    def scores(self, features: Tensor) -> Tensor:
        moments = self.moments
        if moments.solution is None:
            square = moments.products.trace()
            # The second term keeps the factorisation within float32 on an endless stream.
            ridge = square * (self.options.ridge / moments.counts.sum()).clamp_min(1e-6)
            moments.solution = solve(moments.products, ridge, moments.sums.T)
        return COSINE_SCALE * self.lifted(features) @ moments.solution

    def lifted(self, features: Tensor) -> Tensor:
        return F.relu(F.normalize(features) @ self.layer["weight"])
