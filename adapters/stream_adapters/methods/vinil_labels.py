"""The supervised learners that VINIL is compared with (Kilickaya and Vanschoren, 2023).

Rule: as vinil, with cross-entropy on each frame's label in place of Barlow Twins. The labels name instances,
and need not be the model's classes. Their head grows by a row for each, and is used for training alone.

Departures: as vinil. The head compares by cosine, so that a new row does not start behind the old ones.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.labels import Label
from stream_adapters.methods.vinil import StrategyLearner, StrategyOptions
from stream_adapters.parts.heads import GrowingHead
from stream_adapters.parts.values import Values


@dataclass(frozen=True, kw_only=True)
class LabelOptions(StrategyOptions):
    pass


class VinilLabels(StrategyLearner[LabelOptions]):
    """Learns an embedding from instance labels, for comparison with vinil. Ignores unlabelled frames."""

    options_type = LabelOptions
    replays = True
    uses_labels = True
    needs = "labels, a linear last layer"

    def build_parts(self) -> Sequence[nn.Parameter]:
        self.head = self.keep("head", GrowingHead(self.source.feature_size, self.source.device))
        self.waiting = self.keep("waiting", Values(self.source.device, labels=[]))
        return [self.head.weight]

    def study(self, images: Tensor, labels: list[Label]) -> int:
        queue, size, updates = [*self.waiting["labels"], *labels], self.options.batch, 0
        for batch in self.gather(images):
            self._rows, queue = self.head.number(queue[:size]), queue[size:]
            updates += self.train(batch)
        self.waiting["labels"] = queue
        return updates

    def before_steps(self, images: Tensor, rng: random.Random) -> None:
        if len(self.head.rows) > len(self.head.weight):
            with torch.no_grad():
                self.head.grow(self.model.embed(images), self._rows)
            self.trainer.grow()
        if self.memory is not None:
            self.memory.offer(images, rng, self._rows)

    def arriving(self, images: Tensor, rng: random.Random) -> Tensor:
        return F.cross_entropy(self.head(self.model.embed(self.view(images, rng))), self._rows)

    def remembered(self, rng: random.Random) -> Tensor:
        assert self.memory is not None
        slots = self.memory.sample(self.options.batch, rng)
        features = self.model.embed(self.view(self.memory.frames.images[slots], rng))
        self.memory.describe(slots, features)
        return F.cross_entropy(self.head(features), self.memory.labels[slots])
