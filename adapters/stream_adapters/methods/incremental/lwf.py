"""LwF (Li and Hoiem, "Learning without Forgetting", 2017).

Rule: cross-entropy among the new classes, plus distillation of the old classes' logits from the network of
the last boundary. Both use the new frames; nothing is stored.

Departures: as finetune. A frame of an old class, which the paper never meets, competes among all classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from stream_adapters.incremental.past import Past
from stream_adapters.incremental.trained import TrainedOptions, distillation, within_task
from stream_adapters.methods.incremental.finetune import Finetune
from stream_adapters.options import option


@dataclass(frozen=True, kw_only=True)
class LwfOptions(TrainedOptions):
    distil: float = option(3.0, "Weight of the distillation.")


class Lwf(Finetune[LwfOptions]):
    """Keeps the old classes' outputs as they were at the last boundary. Stores no image."""

    options_type = LwfOptions

    def build_method(self) -> Sequence[nn.Parameter]:
        self.past = self.keep("past", Past(self.model))
        return super().build_method()

    def loss(self, views: Tensor, features: Tensor, rows: Tensor) -> Tensor:
        loss = within_task(logits := self.head(features), rows, self.old)
        return loss + self.options.distil * distillation(logits, self.past(views)) if self.old else loss

    def end_task(self) -> None:
        self.past.take(self.head.weight)
