"""Test-time batch normalisation (Nado et al., 2020; Schneider et al., NeurIPS 2020).

Rule: every BatchNorm layer normalises a batch by that batch's own mean and variance.

Departure: small batches are gathered, see `BatchLearner`.
"""

from torch import Tensor

from stream_adapters.batch_learner import BatchLearner, BatchOptions
from stream_adapters.learner import Answer
from stream_adapters.parts.norms import BatchStatistics


class BatchNormAdaptation(BatchLearner[BatchOptions]):
    """Normalises each batch by its own statistics. Fails when a batch is mostly one class."""

    needs = "BatchNorm"
    replays = True

    def build(self) -> None:
        self.model = self.keep("model", self.source.clone(norm=BatchStatistics).with_norms())

    def answer(self, images: Tensor) -> Answer:
        return Answer(*self.model.observe(images))

    def update(self, images: Tensor, answer: Answer) -> int:
        answer.observation.commit()
        return 1
