"""Fine-tuning: the baseline that does nothing against forgetting.

Rule: cross-entropy over all classes so far, on the labelled frames as they come.

All the methods with gradients depart from their papers as this one does: they start from the given model and
not from scratch, take Adam steps at a constant rate as labels arrive and not many epochs of SGD, keep the
stored BatchNorm statistics, and start a new class's row at its mean feature.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.incremental.trained import TrainedLearner, TrainedOptions


class Finetune[TrainedOptionsT: TrainedOptions](TrainedLearner[TrainedOptionsT]):
    """Trains on each labelled frame and forgets the classes that stop coming. A lower bound."""

    def build_method(self) -> Sequence[nn.Parameter]:
        self.head = self.add_head("head", self.feature_size)
        return ()

    def loss(self, views: Tensor, features: Tensor, rows: Tensor) -> Tensor:
        return F.cross_entropy(self.head(features), rows)
