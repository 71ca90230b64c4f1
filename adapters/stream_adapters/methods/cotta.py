"""CoTTA (Wang, Fink, Van Gool and Dai, "Continual Test-Time Domain Adaptation", CVPR 2022).

Rule: a moving-average teacher answers. When the source weights are unsure of a batch, its logits are
averaged over augmented views. A student learns that answer with all its weights, and a random few of them
then return to the source. All three networks use batch statistics, each view its own.

As in the authors' code and unlike the paper, the gate is per batch and logits are averaged.
Departures: dropout stays off; small batches are gathered, and answered by the teacher without views.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stream_adapters.batch_learner import BatchLearner, BatchOptions
from stream_adapters.learner import Answer
from stream_adapters.models.pixels import unit_range
from stream_adapters.options import option
from stream_adapters.parts.anchors import move_toward, restore_randomly
from stream_adapters.parts.augment import Augmentation, augment_option, generator_from, views
from stream_adapters.parts.losses import cross_entropy, symmetric_cross_entropy
from stream_adapters.parts.norms import BatchStatistics, Observation
from stream_adapters.parts.trainer import Optimizer, Trainer, lr_option, optimizer_option

PASS_PIXELS = {"cpu": 2**16, "cuda": 2**21}  # As much as stays in a CPU's cache, and as keeps a GPU busy.


@dataclass(frozen=True, kw_only=True)
class CottaOptions(BatchOptions):
    optimizer: Optimizer = optimizer_option("adam", imagenet="nesterov")
    lr: float = lr_option(1e-3, imagenet=0.01)
    teacher_momentum: float = option(0.999, "Share of the teacher that each update keeps.", high=1)
    restore: float = option(0.01, "Chance that a weight returns to the source.", imagenet=0.001, high=1)
    gate: float = option(
        0.92,
        "Average over views below this mean confidence; 1 is always.",
        cifar100=0.72,
        imagenet=0.1,
        high=1,
    )
    views: int = option(32, "Augmented views to average.", low=1)
    augment: Augmentation = augment_option()
    symmetric: bool = option(False, "Use the symmetric cross-entropy.", imagenet=True)


class Cotta(BatchLearner[CottaOptions]):
    """A teacher, averaged views and stochastic restore. Slow; lasts on long streams, fails on class runs."""

    options_type = CottaOptions
    answers_slowly = True
    replays = True

    def build(self) -> None:
        named = dict(self.source.net.named_parameters())
        trained = [name for name in named if name.rpartition(".")[2] in ("weight", "bias")]
        self.origin = [named[name] for name in trained]
        self.anchor = self.source.clone(norm=BatchStatistics)
        self.model = self.keep("teacher", self.source.clone(owns=trained, trains=False, norm=BatchStatistics))
        self.student = self.keep("student", self.source.clone(owns=trained, norm=BatchStatistics))
        self.trainer = self.keep("trainer", Trainer(self.student, self.options.optimizer, self.options.lr))

    def answer(self, images: Tensor) -> Answer:
        options = self.options
        # With views, this pass only supplies the statistics that small batches and exports use.
        logits, observation = self.model.observe(images)
        if options.gate == 1 or self.anchor.observe(images)[0].softmax(1).amax(1).mean() < options.gate:
            logits = self._over_views(unit_range(images).contiguous())
        return Answer(logits, observation)

    def update(self, images: Tensor, answer: Answer) -> int:
        options = self.options
        loss = symmetric_cross_entropy if options.symmetric else cross_entropy
        self.trainer.step(loss(answer.logits, self.student.observe(images)[0]).mean())
        answer.observation.commit()
        move_toward(self.model.parameters, self.student.parameters, 1 - options.teacher_momentum)
        generator = generator_from(self.rng("restore"), images.device)
        restore_randomly(self.student.parameters, self.origin, options.restore, generator)
        return 1

    def _over_views(self, pixels: Tensor) -> Tensor:
        """Small views share a pass, in which each keeps its own statistics."""
        options, rng, total = self.options, self.rng("views"), []
        room = PASS_PIXELS[pixels.device.type] if pixels.is_cpu or self.source.execution.graphs else 0
        together = max(1, room // pixels[:, 0].numel())
        for done in range(0, options.views, together):
            count = min(together, options.views - done)
            joined = views(pixels, options.augment, rng, count)
            total.append(self.model.observe(joined, Observation(count))[0])
        return torch.cat(total).view(options.views, len(pixels), -1).mean(0)
