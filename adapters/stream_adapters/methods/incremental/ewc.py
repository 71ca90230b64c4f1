"""EWC (Kirkpatrick et al., "Overcoming catastrophic forgetting in neural networks", 2017).

Rule: cross-entropy among the new classes, plus a penalty on moving each weight from its value at the last
boundary, by how much it mattered to earlier tasks.

Departures: as finetune. Importance is the mean square of the gradients that training took anyway, scaled to
a mean of 1. The head has no penalty: this loss does not reach its old rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stream_adapters.incremental.trained import TrainedOptions, within_task
from stream_adapters.methods.incremental.finetune import Finetune
from stream_adapters.options import option
from stream_adapters.parts.anchors import ElasticAnchor


@dataclass(frozen=True, kw_only=True)
class EwcOptions(TrainedOptions):
    strength: float = option(10.0, "Weight of the penalty.")


class Ewc(Finetune[EwcOptions]):
    """Ties the weights that mattered to earlier tasks. Stores no image."""

    options_type = EwcOptions
    anchor: ElasticAnchor

    def build_method(self) -> Sequence[nn.Parameter]:
        self.anchor = self.keep("anchor", ElasticAnchor(self.model.parameters, self.options.strength))
        return super().build_method()

    def loss(self, views: Tensor, features: Tensor, rows: Tensor) -> Tensor:
        return within_task(self.head(features), rows, self.old)

    @torch.no_grad()
    def end_task(self) -> None:
        self.anchor.consolidate()
