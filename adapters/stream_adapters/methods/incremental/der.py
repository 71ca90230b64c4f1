"""DER (Yan et al., "Dynamically Expandable Representation for Class Incremental Learning", 2021).

Rule: each task freezes the backbone and adds another, and the head reads all of their features. A second
head on the new backbone alone tells the new classes from each other and from "any old class". Exemplars and
weight aligning are as in wa.

Departures: as wa. Nothing is pruned. After `branches` tasks the newest backbone simply goes on learning.
Room for all the branches is taken from the byte budget at the start.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.incremental.herding import BudgetOptions, HerdingLearner
from stream_adapters.incremental.trained import aligned, linear_logits
from stream_adapters.models.classifier import Classifier
from stream_adapters.options import option
from stream_adapters.parts.anchors import move_toward


@dataclass(frozen=True, kw_only=True)
class DerOptions(BudgetOptions):
    branches: int = option(4, "Frozen branches beside the one that learns, at most.", low=1, high=64)
    auxiliary: float = option(1.0, "Weight of the loss on the new branch alone.")


class Der(HerdingLearner[DerOptions]):
    """Adds a backbone for each task and freezes the earlier ones. Costs a pass for each."""

    options_type = DerOptions

    @property
    def feature_size(self) -> int:
        """The branch that learns comes first. Those that are still to come give zeros."""
        return (1 + self.options.branches) * self.source.feature_size

    @property
    def frozen(self) -> list[Classifier]:
        return self.branches[: self.tasks["ended"]]

    def branch_names(self) -> list[str]:
        """The parameters that each branch has of its own."""
        return self.model.owned_names

    def branch_features(self, images: Tensor) -> Sequence[Tensor]:
        return [branch.embed(images) for branch in (self.model, *self.frozen)]

    def build_method(self) -> Sequence[nn.Parameter]:
        self.head = self.add_head("head", self.feature_size)
        self.auxiliary = self.add_head("auxiliary", self.source.feature_size)
        self.branches = [
            self.keep(f"branch{index}", self.model.clone(owns=self.branch_names(), trains=False))
            for index in range(self.options.branches)
        ]
        self.add_memory(*(weight for branch in self.branches for weight in branch.parameters))
        return ()

    def features(self, images: Tensor) -> Tensor:
        joined = torch.cat([F.normalize(part) for part in self.branch_features(images)], 1)
        return F.pad(joined, (0, self.feature_size - joined.shape[1]))

    def loss(self, views: Tensor, features: Tensor, rows: Tensor) -> Tensor:
        loss = F.cross_entropy(self.head(features), rows)
        if not (old := self.old):
            return loss
        own = self.auxiliary(features[:, : self.source.feature_size])
        own = torch.cat([own[:, :old].logsumexp(1, keepdim=True), own[:, old:]], 1)
        return loss + self.options.auxiliary * F.cross_entropy(own, (rows - old + 1).clamp_min(0))

    def scores(self, features: Tensor) -> Tensor:
        return linear_logits(features, aligned(self.head.weight, self.old))

    @torch.no_grad()
    def end_task(self) -> None:
        weight = self.head.weight.copy_(aligned(self.head.weight, self.old))
        if (count := len(self.frozen)) < len(self.branches):
            learned = [self.model.net.get_parameter(name) for name in self.branch_names()]
            move_toward(self.branches[count].parameters, learned, 1)
            # The two branches are equal now. They share the columns of the one, and no answer changes.
            columns = weight.view(len(weight), -1, self.source.feature_size)
            columns[:, 0] /= 2
            columns[:, count + 1] = columns[:, 0]
            weight *= ((count + 2) / (count + 1)) ** 0.5
