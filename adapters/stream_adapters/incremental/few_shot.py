"""Class means for models that `stream-engine train` has given a base stage."""

from abc import abstractmethod

import torch
from torch import Tensor

from stream_adapters.incremental.statistics import sums_by_row
from stream_adapters.methods.incremental.simplecil import SimpleCil
from stream_adapters.options import Options

SUPPORT = 64  # images that an increment adapts on, at most


class FewShotLearner[OptionsT: Options](SimpleCil[OptionsT]):
    needs = "labels, a model from `train`"

    def part(self, name: str) -> Tensor | None:
        """What the base stage trained for this method. Without it, the method is plain class means."""
        found = self.source.card.parts.get(name)
        return None if found is None else found.to(self.source.device)


class IncrementLearner[OptionsT: Options](FewShotLearner[OptionsT]):
    """Adapts `model` on the first images of new classes, before their means are taken."""

    fixed_features = False

    @abstractmethod
    def increment(self, images: Tensor, rows: Tensor, old: Tensor) -> None:
        """`old` are the earlier classes' means, and the rows follow on from them."""

    def learn_rows(self, images: Tensor, rows: Tensor) -> int:
        old = self.means.means.float()
        if 0 < len(old) < self.rows:
            each = max(1, SUPPORT // (self.rows - len(old)))
            first = torch.cat([(rows == row).nonzero()[:each, 0] for row in range(len(old), self.rows)])
            self.increment(images[first], rows[first], old)
        return super().learn_rows(images, rows)


def new_means(features: Tensor, rows: Tensor, old: int) -> Tensor:
    sums, counts = sums_by_row(features, rows - old, int(rows.max()) - old + 1)
    return sums / counts
