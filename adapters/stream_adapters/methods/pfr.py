"""PFR (Gomez-Villa et al., "Continually Learning Self-Supervised Representations with Projected Functional
Regularization", 2022).

Rule: as cassle, but what must stay predictable is the teacher's backbone features, and always by cosine.

Departures: as cassle.
"""

from torch import Tensor, nn

from stream_adapters.methods.cassle import Cassle
from stream_adapters.parts.objectives import cosine_distance


class Pfr(Cassle):
    """Learns an embedding from which its past features stay predictable. Stores no frames."""

    def distilled(self) -> tuple[nn.Module, list[int]]:
        width = self.source.feature_size
        return nn.Identity(), [width, max(1, width // 2), width]

    def distance(self, features: Tensor, projection: Tensor, past: Tensor) -> Tensor:
        return cosine_distance(self.predictor(features), past)
