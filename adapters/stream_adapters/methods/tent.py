"""Tent (Wang et al., "Fully Test-Time Adaptation by Entropy Minimization", ICLR 2021).

Rule: answer with batch statistics, then take one step on the normalisation layers' scales and shifts to
lower the mean entropy of that answer.

Departures: GroupNorm and LayerNorm are trained too; dropout stays off; small batches are gathered.
"""

from torch import Tensor

from stream_adapters.affine_learner import AffineLearner, AffineOptions
from stream_adapters.learner import Answer
from stream_adapters.parts.losses import entropy


class Tent(AffineLearner[AffineOptions]):
    """Batch statistics and entropy minimisation. Fails on runs of one class, and drifts on long streams."""

    replays = True

    def update(self, images: Tensor, answer: Answer) -> int:
        self.trainer.step(entropy(answer.logits).mean())
        answer.observation.commit()
        return 1
