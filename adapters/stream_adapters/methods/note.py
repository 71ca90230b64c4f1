"""NOTE (Gong et al., "Robust Continual Test-time Adaptation Against Temporal Correlation", NeurIPS 2022).

Rule: instance-aware normalisation answers each frame on its own. Frames enter a reservoir that is balanced
over predicted classes. Every 64 frames the reservoir moves the stored statistics and gives one entropy
step on the layers' scales and shifts.

Departures: the layers are swapped into an ordinary checkpoint, where the paper trains with them, which
costs accuracy on clean images. A batch is answered whole, before any update that falls inside it.
"""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from stream_adapters.learner import Answer, Learner
from stream_adapters.models.classifier import BATCH_NORM
from stream_adapters.options import Options, option
from stream_adapters.parts.instance_aware import InstanceAware
from stream_adapters.parts.memory import BalancedReservoir
from stream_adapters.parts.schedule import spans
from stream_adapters.parts.trainer import Optimizer, Trainer, lr_option, optimizer_option


@dataclass(frozen=True, kw_only=True)
class NoteOptions(Options):
    optimizer: Optimizer = optimizer_option("adam")
    lr: float = lr_option(1e-4)
    kappa: float = option(4.0, "Standard errors within which an image's statistics are ignored.")
    momentum: float = option(0.01, "Share of the stored statistics that each update replaces.", high=1)
    memory: int = option(64, "Frames in the reservoir.", low=1, high=4096)
    update_every: int = option(64, "Frames between updates.", low=1)


class Note(Learner[NoteOptions]):
    """Instance-aware normalisation and a balanced memory. Made for class runs; costs accuracy when clean."""

    options_type = NoteOptions
    needs = "BatchNorm"
    replays = True

    def build(self) -> None:
        options = self.options
        layer = partial(InstanceAware, kappa=options.kappa, momentum=options.momentum)
        model = self.source.clone(owns=self.source.affine_names(BATCH_NORM), norm=layer)
        self.model = self.keep("model", model.with_norms())
        self.trainer = self.keep("trainer", Trainer(model, options.optimizer, options.lr))
        self.memory = self.keep("memory", BalancedReservoir(options.memory, model.device))

    def answer(self, images: Tensor) -> Answer:
        return Answer(self.model(images))

    def update(self, images: Tensor, answer: Answer) -> int:
        classes, updates = answer.logits.argmax(1).tolist(), 0
        for span, due in spans(self.frames, len(images), self.options.update_every):
            self.memory.offer(images[span], classes[span], self.seed)
            if due:
                logits, observation = self.model.observe(self.memory.frames.images)
                probs = logits.softmax(1)
                self.trainer.step(-(probs * (probs + 1e-6).log()).mean())
                observation.commit()
                updates += 1
        return updates
