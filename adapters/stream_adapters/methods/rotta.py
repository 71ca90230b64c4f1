"""RoTTA (Yuan, Xie and Li, "Robust Test-Time Adaptation in Dynamic Scenarios", CVPR 2023).

Rule: a moving-average teacher answers with slowly moving statistics. Confident, recent frames fill a memory
that is even over classes. Every 64 frames a student learns the teacher's answers from augmented memory
frames, the newer ones counting more.

Departure: a batch is answered whole, before any update that falls inside it.
"""

import math
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from stream_adapters.device import sent
from stream_adapters.learner import Answer, Learner
from stream_adapters.models.classifier import BATCH_NORM
from stream_adapters.models.pixels import unit_range
from stream_adapters.options import Options, option
from stream_adapters.parts.anchors import move_toward
from stream_adapters.parts.augment import Augmentation, augment, augment_option
from stream_adapters.parts.losses import cross_entropy, entropy
from stream_adapters.parts.moving_norms import Robust
from stream_adapters.parts.schedule import spans
from stream_adapters.parts.timely_memory import TimelyMemory
from stream_adapters.parts.trainer import Optimizer, Trainer, lr_option, optimizer_option


@dataclass(frozen=True, kw_only=True)
class RottaOptions(Options):
    optimizer: Optimizer = optimizer_option("adam")
    lr: float = lr_option(1e-3)
    momentum: float = option(0.05, "Share of the stored statistics that each update replaces.", high=1)
    teacher_momentum: float = option(0.999, "Share of the teacher that each update keeps.", high=1)
    memory: int = option(64, "Frames in the memory.", low=1, high=4096)
    update_every: int = option(64, "Frames between updates.", low=1)
    augment: Augmentation = augment_option()


class Rotta(Learner[RottaOptions]):
    """Slow statistics, a balanced memory and a teacher. Made for class runs; slow to follow a shift."""

    options_type = RottaOptions
    needs = "BatchNorm"
    replays = True

    def build(self) -> None:
        options, source = self.options, self.source
        clone = partial(
            source.clone,
            owns=source.affine_names(BATCH_NORM),
            norm=partial(Robust, momentum=options.momentum),
        )
        self.model = self.keep("teacher", clone(trains=False).with_norms())
        self.student = self.keep("student", clone())
        self.trainer = self.keep("trainer", Trainer(self.student, options.optimizer, options.lr))
        self.memory = self.keep("memory", TimelyMemory(options.memory, source.num_classes, source.device))

    def answer(self, images: Tensor) -> Answer:
        return Answer(self.model(images))

    def update(self, images: Tensor, answer: Answer) -> int:
        classes, updates = answer.logits.argmax(1).tolist(), 0
        uncertainties = (entropy(answer.logits) / math.log(self.source.num_classes)).tolist()
        for span, due in spans(self.frames, len(images), self.options.update_every):
            self.memory.offer(images[span], classes[span], uncertainties[span])
            if due:
                self._rehearse(f"views {updates}")
                updates += 1
        return updates

    def _rehearse(self, draw: str) -> None:
        pixels = unit_range(self.memory.frames.images)
        targets, by_teacher = self.model.observe(pixels)
        logits, by_student = self.student.observe(augment(pixels, self.options.augment, self.rng(draw)))
        freshness = 1 - sent(list(map(self.memory.staleness, self.memory.items)), pixels.device)
        self.trainer.step((freshness * cross_entropy(targets, logits)).mean())
        by_teacher.commit()
        by_student.commit()
        move_toward(self.model.parameters, self.student.parameters, 1 - self.options.teacher_momentum)
