"""CaSSLe (Fini et al., "Self-Supervised Models are Continual Learners", CVPR 2022).

Rule: beside the objective, a small network must predict a teacher's projection of each view from the present
one, by the objective's own measure. The teacher is a snapshot from the last boundary, so the first task has
none. With teacher=average it is a moving average and needs no boundary, as in CLA (Cignoni et al., 2025).

Departures: it starts from trained weights, with Adam. Both backbones use stored BatchNorm statistics, and
both projectors the batch's.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from stream_adapters.feature_learner import SelfSupervisedLearner, SelfSupervisedOptions, boundary_option
from stream_adapters.options import option
from stream_adapters.parts.objectives import mlp, standardised
from stream_adapters.parts.teacher import Teacher
from stream_adapters.parts.values import Values


@dataclass(frozen=True, kw_only=True)
class DistilOptions(SelfSupervisedOptions):
    distil: float = option(1.0, "Weight of predicting the teacher.")
    teacher: Literal["snapshot", "average"] = option("snapshot", "A copy from the last boundary, or a trail.")
    teacher_momentum: float = option(0.99, "Share of an averaged teacher that each update keeps.", high=1)
    boundary_every: int = boundary_option()


class Cassle(SelfSupervisedLearner[DistilOptions]):
    """Learns an embedding from which its past projections stay predictable. Stores no frames."""

    options_type = DistilOptions
    replays = True

    def build_parts(self) -> Sequence[nn.Parameter]:
        parameters, options = super().build_parts(), self.options
        head, widths = self.distilled()
        self.teacher = self.keep("teacher", Teacher(self.model, head))
        self.predictor = self.keep("predictor", mlp(widths, self.generator("past")).to(self.source.device))
        self.past = self.keep("past", Values(self.source.device, exists=options.teacher == "average"))
        self.boundary_every = options.boundary_every
        return [*parameters, *self.predictor.parameters()]

    def distilled(self) -> tuple[nn.Module, list[int]]:
        """What the teacher copies beyond the backbone, and the widths of the predictor."""
        return self.objective.projector, [self.objective.width] * 3

    def distance(self, features: Tensor, projection: Tensor, past: Tensor) -> Tensor:
        """How badly one view's present features or projection predict the teacher's features."""
        return self.objective.distance(self.predictor(projection), standardised(self.teacher.head(past)))

    def loss(self, images: Tensor, rng: random.Random) -> Tensor:
        views = self.views(images, rng)
        features = self.model.embed(views)
        loss, projections = self.compared(features)
        if not self.past["exists"]:
            return loss
        first, second = map(
            self.distance, features.chunk(2), projections, self.teacher.features(views).chunk(2)
        )
        return loss + self.options.distil * (first + second) / 2

    def after_steps(self, images: Tensor, rng: random.Random) -> None:
        if self.options.teacher == "average":
            self.teacher.follow(1 - self.options.teacher_momentum)

    def end_task(self) -> None:
        if self.options.teacher == "snapshot":
            self.teacher.follow(1)
            self.past["exists"] = True
