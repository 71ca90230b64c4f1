"""The set-up that Tent and its descendants share."""

from dataclasses import dataclass

from torch import Tensor

from stream_adapters.batch_learner import BatchLearner, BatchOptions
from stream_adapters.learner import Answer
from stream_adapters.parts.anchors import move_toward
from stream_adapters.parts.norms import BatchStatistics
from stream_adapters.parts.trainer import Optimizer, Trainer, lr_option, optimizer_option


@dataclass(frozen=True, kw_only=True)
class AffineOptions(BatchOptions):
    optimizer: Optimizer = optimizer_option("adam", imagenet="nesterov")
    lr: float = lr_option(1e-3, imagenet=2.5e-4)


class AffineLearner[AffineOptionsT: AffineOptions](BatchLearner[AffineOptionsT]):
    """Answers with batch statistics, and trains the normalisation layers' scales and shifts on that pass."""

    options_type = AffineOptions
    needs = "any norm layer"
    keeps_graph = True

    def trained_names(self) -> list[str]:
        return self.source.affine_names()

    def build(self) -> None:
        names = self.trained_names()
        self.origin = [self.source.net.get_parameter(name) for name in names]
        self.model = self.keep("model", self.source.clone(owns=names, norm=BatchStatistics))
        self.trainer = self.keep("trainer", Trainer(self.model, self.options.optimizer, self.options.lr))

    def answer(self, images: Tensor) -> Answer:
        return Answer(*self.model.observe(images))

    def restore(self) -> None:
        """Return to the source weights, and forget the optimiser's momentum."""
        move_toward(self.model.parameters, self.origin, 1)
        self.trainer.load_state_dict({})
