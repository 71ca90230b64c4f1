"""Tent (Wang et al., "Fully Test-Time Adaptation by Entropy Minimization", ICLR 2021).

Rule: answer with batch statistics, then take one step on the normalisation layers' scales and shifts to
lower the mean entropy of that answer.

Departures: GroupNorm and LayerNorm are trained too; dropout stays off; small batches are gathered.
"""

from dataclasses import dataclass

from torch import Tensor

from stream_adapters.batch_learner import BatchLearner, BatchOptions
from stream_adapters.learner import Answer
from stream_adapters.parts.losses import entropy
from stream_adapters.parts.norms import BatchStatistics
from stream_adapters.parts.trainer import Optimizer, Trainer, lr_option, optimizer_option


@dataclass(frozen=True, kw_only=True)
class TentOptions(BatchOptions):
    optimizer: Optimizer = optimizer_option("adam", imagenet="nesterov")
    lr: float = lr_option(1e-3, imagenet=2.5e-4)


class Tent(BatchLearner[TentOptions]):
    """Batch statistics and entropy minimisation. Fails on runs of one class, and drifts on long streams."""

    options_type = TentOptions
    needs = "BatchNorm, GroupNorm or LayerNorm"
    keeps_graph = True

    def build(self) -> None:
        self.model = self.keep(
            "model", self.source.clone(owns=self.source.affine_names(), norm=BatchStatistics)
        )
        self.trainer = self.keep("trainer", Trainer(self.model, self.options.optimizer, self.options.lr))

    def answer(self, images: Tensor) -> Answer:
        return Answer(*self.model.observe(images))

    def update(self, images: Tensor, answer: Answer) -> int:
        self.trainer.step(entropy(answer.logits).mean())
        answer.observation.commit()
        return 1
