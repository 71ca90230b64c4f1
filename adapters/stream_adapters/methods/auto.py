"""The default learner. It takes no gradient and changes no weight; docs/auto.md has the measurements.

Rule, for each batch:
1. The frozen model answers the frames as they came.
2. The frames are restored to a natural spectrum, and the model answers again with BatchNorm statistics that
   track the shift but not the class.
3. The two answers are mixed. The second gains weight as it is the surer and the more responsive to what the
   frames show, as the two disagree, and as the spectrum is strange. On a clean stream it has little or none.
4. A temporal filter smooths the classes. They are the second output, and tell the tracker what it saw.

In video, where neighbouring frames show one scene, each frame counts for less in 2 and 3.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stream_adapters.graphs.cache import Graphs
from stream_adapters.learner import Answer, Images, Learner, autograd, plain_answer
from stream_adapters.options import Options, option
from stream_adapters.parts.contest import Recent, compare, log_ratio, movement, verdict
from stream_adapters.parts.familiarity import Familiarity
from stream_adapters.parts.pace import Pace
from stream_adapters.parts.restoration import Restorer
from stream_adapters.parts.temporal import TemporalFilter
from stream_adapters.parts.tracking import Reading, ShiftTracker
from stream_adapters.parts.values import Values

CONTEST_MEMORY = 64  # frames
MAX_STRANGENESS = 1.0
MAX_WEIGHT = 0.9
# Two vetoes, however sure the adapted model is. Its weight fades to nothing between each pair of values.
LIFELESS = (-0.2, -0.4)  # It reacts to the frames less than the frozen model does.
UNFAMILIAR = (0.2, 0.3)  # Restoration leads away from the training data, which were not photographs.


@dataclass(frozen=True, kw_only=True)
class AutoOptions(Options):
    restore: bool = option(True, "Undo changes of contrast, sharpness and noise before the adapted pass.")
    strength: float = option(
        0.6, "The share of the tracked change in BatchNorm statistics to apply.", imagenet=0.3, high=1
    )
    contest: bool = option(True, "Mix with the frozen model by evidence. If false, give the adapted answer.")


@dataclass(frozen=True)
class Work:
    pace: Tensor
    thumbnails: Tensor
    levels: Tensor
    reading: Reading
    first_layer: Tensor
    comparison: Tensor


class Auto(Learner[AutoOptions]):
    """Restores frames and tracks the shift, falling back on the frozen model when that does not help."""

    options_type = AutoOptions
    exportable = False
    replays = True

    @property
    def checks_itself(self) -> bool:
        """Tells a guard that the answers have been weighed against the frozen model's already."""
        return self.options.contest

    @property
    def embedding_version(self) -> tuple[int, int]:
        return 0, 0  # the features are the frozen model's

    def embed(self, images: Images) -> Tensor:
        with autograd(False):
            return self.source.quick.embed(self.accept(images))

    def gap(self) -> None:
        self.pace.forget()
        self.filter.forget()
        self.last["logits"] = None

    def build(self) -> None:
        device = self.source.device
        self.pace = self.keep("pace", Pace(device))
        self.restorer = self.keep("restorer", Restorer(device))
        self.tracker = self.keep("tracker", ShiftTracker(self.source, self.options.strength))
        self.model = self.tracker.model
        self.contest = self.keep("contest", Recent(5, CONTEST_MEMORY, device))
        self.familiarity = self.keep("familiarity", Familiarity(self.source))
        self.last = self.keep("last", Values(device, logits=None))
        self.filter = self.keep("filter", TemporalFilter(self.source.num_classes))
        self._graphs = Graphs(self.source.graphs.enabled)

    def answer(self, images: Tensor) -> Answer:
        answer, last_logits = self._graphs(self._weighed, images, self.last["logits"])
        smoothed, filter_state = self.filter(answer.logits)
        return replace(answer, smoothed=smoothed, work=(answer.work, last_logits, filter_state))

    def update(self, images: Tensor, answer: Answer) -> int:
        work, self.last["logits"], filter_state = answer.work
        assert answer.smoothed is not None
        self._graphs(self._follow, work, self.tracker.weigh(work.reading, answer.smoothed))
        self.filter.load_state_dict(filter_state)
        return 1

    def _weighed(self, images: Tensor, last_logits: Tensor | None) -> tuple[Answer, Tensor]:
        """Steps 1 to 3, and both models' logits for the last frame."""
        pace, thumbnails = self.pace(images)
        restored, levels = self.restorer(images, pace)
        with self.familiarity.reading(self.source, self.model) as first_layer:
            plain = plain_answer(self.source, images)
            with self.model.features() as found:
                adapted, reading = self.tracker(restored if self.options.restore else images, pace)
        frozen = plain.logits
        both = torch.stack([frozen, adapted])
        comparison = torch.cat([compare(frozen, adapted), movement(both, last_logits).T], 1)
        weight = self._weight(comparison, levels, first_layer, pace)
        logits = self._mixed(frozen, adapted, weight)
        evidence = None if plain.features is None else self._mixed(plain.features, found[0], weight)
        work = Work(pace, thumbnails, levels, reading, first_layer, comparison)
        answer = Answer(logits, features=plain.features, work=work, evidence=evidence)
        return answer, both[:, -1:].nan_to_num(0, 0, 0)

    def _follow(self, work: Work, design: Tensor) -> None:
        self.pace.update(work.thumbnails)
        self.restorer.update(work.levels, work.pace)
        self.tracker.update(work.reading, design)
        self.familiarity.update(work.first_layer, len(design))
        self.contest.add(work.comparison, work.pace * len(design))

    def _mixed(self, frozen: Tensor, adapted: Tensor, weight: Tensor) -> Tensor:
        mixed = frozen.lerp(adapted, weight) if self.options.contest else adapted
        return torch.where(mixed.isfinite().all(1, keepdim=True), mixed, frozen)

    def _weight(self, comparison: Tensor, levels: Tensor, first_layer: Tensor, pace: Tensor) -> Tensor:
        means = self.contest.including(comparison, pace * len(comparison))
        surer, disputed = verdict(means[:3])
        livelier = log_ratio(means[4], means[3])
        strange = self.restorer.strangeness(levels, pace).clamp_max(MAX_STRANGENESS)
        unfamiliar = self.familiarity.loss(first_layer, len(levels))
        weight = (surer + livelier + disputed + strange / 2).clamp(0, MAX_WEIGHT)
        return weight * _fade(livelier, *LIFELESS) * _fade(unfamiliar, *UNFAMILIAR)


def _fade(value: Tensor, full: float, none: float) -> Tensor:
    return ((value - none) / (full - none)).clamp(0, 1)
