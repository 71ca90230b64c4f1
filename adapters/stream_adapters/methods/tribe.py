"""TRIBE (Su, Xu and Jia, "Tri-Net Self-Training with Balanced Normalization", AAAI 2024).

Rule: normalisation statistics are kept for each predicted class and weighted equally. On confident frames a
student learns the teacher's class from an augmented view, while the teacher's logits are held near those of
an anchor with the source weights. Teacher and student share their weights, but not their statistics.

Departures: a batch with no confident frame moves the statistics only; small batches are gathered. The
statistics' rate follows the number of classes alone, so a model with few is not given ImageNet's.
"""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.batch_learner import BatchLearner, BatchOptions
from stream_adapters.learner import Answer
from stream_adapters.models.classifier import BATCH_NORM
from stream_adapters.models.pixels import unit_range
from stream_adapters.options import option
from stream_adapters.parts.augment import Augmentation, augment, augment_option
from stream_adapters.parts.losses import confident, margin_option
from stream_adapters.parts.moving_norms import Balanced, ByClass, Membership
from stream_adapters.parts.trainer import Optimizer, Trainer, lr_option, optimizer_option


@dataclass(frozen=True, kw_only=True)
class TribeOptions(BatchOptions):
    optimizer: Optimizer = optimizer_option("adam")
    lr: float = lr_option(1e-3, imagenet=5e-4)
    rate: float = option(
        0.0, "Weight of a frame in its class's statistics; 0 is classes / 2000, from 0.01.", high=1
    )
    sharing: float = option(
        0.0, "Share of that which all classes follow.", cifar100=0.1, imagenet=0.5, high=1
    )
    margin: float = margin_option(0.05, cifar100=0.2, imagenet=0.4)
    anchor: float = option(0.5, "Weight of the pull toward the anchor's logits.")
    augment: Augmentation = augment_option()


class Tribe(BatchLearner[TribeOptions]):
    """Class-balanced statistics and anchored self-training. Made for class runs and imbalance."""

    options_type = TribeOptions
    needs = "BatchNorm"
    replays = True

    def build(self) -> None:
        options, source = self.options, self.source
        self.rate = options.rate or min(1, max(0.01, source.num_classes / 2000))
        layer = partial(Balanced, classes=source.num_classes)
        teacher = source.clone(owns=source.affine_names(BATCH_NORM), norm=layer)
        self.model = self.keep("teacher", teacher.with_norms())
        self.student = self.keep("student", teacher.clone())
        self.anchor = self.keep("anchor", source.clone(norm=layer))
        self.trainer = self.keep("trainer", Trainer(teacher, options.optimizer, options.lr))

    def answer(self, images: Tensor) -> Answer:
        return Answer(self.model(images))

    def update(self, images: Tensor, answer: Answer) -> int:
        options, labels = self.options, answer.logits.argmax(1)
        membership = Membership.of(labels, self.source.num_classes, self.rate, options.sharing)
        anchor, by_anchor = self.anchor.observe(images, ByClass(membership=membership))
        teacher, by_teacher = self.model.observe(images, ByClass(membership=membership))
        kept = confident(teacher, options.margin).nonzero()[:, 0]
        # The two losses share no pass, so each gradient is taken at once. That halves the activations held.
        pull = options.anchor * F.mse_loss(teacher[kept], anchor[kept])
        gradients = self.trainer.gradients(pull) if len(kept) else ()
        view = augment(unit_range(images), options.augment, self.rng("view"))
        student, by_student = self.student.observe(view, ByClass(membership=membership))
        if gradients:
            taught = self.trainer.gradients(F.cross_entropy(student[kept], teacher[kept].argmax(1)))
            self.trainer.apply(tuple(torch._foreach_add(gradients, taught)))
        for observation in (by_teacher, by_student, by_anchor):
            observation.commit()
        return 1
