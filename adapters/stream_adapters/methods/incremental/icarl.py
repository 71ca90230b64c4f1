"""iCaRL (Rebuffi et al., "Incremental Classifier and Representation Learning", 2017).

Rule: cross-entropy and distillation on new frames and herded exemplars. The head only trains: a frame takes
the class whose exemplars' mean is nearest.

Departures: as finetune. The losses use a softmax, as PyCIL's do. Herding runs backward (see Herd). The means
are exact at a boundary; between boundaries they follow the features of the training batches.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.gallery import embed_all
from stream_adapters.incremental.herding import HerdingLearner
from stream_adapters.incremental.past import Past
from stream_adapters.incremental.statistics import cosine_logits, sums_by_row
from stream_adapters.incremental.trained import RehearsalOptions, distillation
from stream_adapters.parts.values import Values

MEAN_MEMORY = 16  # frames of a class


class Icarl(HerdingLearner[RehearsalOptions]):
    """Rehearses herded exemplars with distillation, and answers by the nearest mean of exemplars."""

    def build_method(self) -> Sequence[nn.Parameter]:
        self.head = self.add_head("head", self.feature_size)
        self.past = self.keep("past", Past(self.model))
        self.nearest = self.keep("nearest", Values(self.source.device, sums=self.past.weight))
        self.add_memory()
        return ()

    def loss(self, views: Tensor, features: Tensor, rows: Tensor) -> Tensor:
        self._follow(features.detach(), rows, 1 - 1 / MEAN_MEMORY)
        loss = F.cross_entropy(logits := self.head(features), rows)
        return loss + distillation(logits, self.past(views)) if self.old else loss

    def scores(self, features: Tensor) -> Tensor:
        return cosine_logits(features, self.nearest["sums"])

    def end_task(self) -> None:
        self.past.take(self.head.weight)
        self._follow(embed_all(self, self.memory.frames.images), self.memory.labels[: len(self.memory)], 0)

    def _follow(self, features: Tensor, rows: Tensor, kept: float) -> None:
        sums, counts = sums_by_row(F.normalize(features).nan_to_num(0, 0, 0), rows, self.rows)
        before = F.pad(self.nearest["sums"], (0, 0, 0, self.rows - len(self.nearest["sums"])))
        self.nearest["sums"] = torch.addcmul(sums, before, kept**counts)
