"""WA (Zhao et al., "Maintaining Discrimination and Fairness in Class Incremental Learning", 2020).

Rule: with r the old classes' share, (1 - r) cross-entropy + r distillation on new frames and exemplars. The
new classes' rows, which grow longer on their many frames, are then scaled to the old rows' mean length.

Departures: as icarl. Within a task the scaling is applied to each answer; a boundary makes it permanent.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.incremental.herding import HerdingLearner
from stream_adapters.incremental.past import Past
from stream_adapters.incremental.trained import RehearsalOptions, aligned, distillation, linear_logits


class Wa(HerdingLearner[RehearsalOptions]):
    """Rehearses exemplars with distillation, and evens out the head's bias toward new classes."""

    def build_method(self) -> Sequence[nn.Parameter]:
        self.head = self.add_head("head", self.feature_size)
        self.past = self.keep("past", Past(self.model))
        self.add_memory()
        return ()

    def loss(self, views: Tensor, features: Tensor, rows: Tensor) -> Tensor:
        loss = F.cross_entropy(logits := self.head(features), rows)
        if not self.old:
            return loss
        # A task without new classes would otherwise learn nothing from its labels.
        share = self.old / max(self.rows, self.old + 1)
        return loss.lerp(distillation(logits, self.past(views)), share)

    def scores(self, features: Tensor) -> Tensor:
        return linear_logits(features, aligned(self.head.weight, self.old))

    @torch.no_grad()
    def end_task(self) -> None:
        self.past.take(self.head.weight.copy_(aligned(self.head.weight, self.old)))
