"""SimpleCIL (Zhou et al., "Revisiting Class-Incremental Learning with Pre-Trained Models", 2023).

Rule: the backbone is frozen, each class is the mean of its features, and a frame takes the class of the
highest cosine. A model from `stream-engine train` brings the means of its base classes along.

Departures: none.
"""

from torch import Tensor

from stream_adapters.incremental.closed_form import ClosedFormLearner
from stream_adapters.incremental.statistics import ClassMeans, cosine_logits
from stream_adapters.options import Options


class SimpleCil[OptionsT: Options](ClosedFormLearner[OptionsT]):
    """Class means on the frozen model's features. Takes no gradient and keeps no image."""

    def build_parts(self) -> None:
        self.means = self.keep("means", ClassMeans(self.feature_size, self.source.device))
        if "sums" in (parts := self.source.card.parts):
            self.means.load_state_dict(dict(parts))
            self.tasks.update(ids=list(range(len(parts["sums"]))), old=len(parts["sums"]))

    def absorb(self, features: Tensor, rows: Tensor) -> None:
        self.means.add(features, rows)

    def scores(self, features: Tensor) -> Tensor:
        return cosine_logits(features, self.means.means.float())
