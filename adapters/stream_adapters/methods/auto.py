"""The default learner. It takes no gradient and changes no weight; docs/auto.md has the measurements.

Rule, for each batch:
1. The frozen model answers the frames as they came.
2. The frames are restored to a natural spectrum, and the model answers again with BatchNorm statistics that
   track the shift but not the class.
3. The two answers are mixed. The second gains weight as it is the surer, as the two disagree, and as the
   stream's spectrum is strange. On a clean stream its weight is near zero.
4. A temporal filter smooths the classes. They are the second output, and tell the tracker what it saw.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stream_adapters.learner import Answer, Learner
from stream_adapters.options import Options, option
from stream_adapters.parts.contest import Recent, compare, verdict
from stream_adapters.parts.restoration import Restorer
from stream_adapters.parts.temporal import TemporalFilter
from stream_adapters.parts.tracking import Reading, ShiftTracker

CONTEST_MEMORY = 64  # frames
MAX_STRANGENESS = 1.5
MAX_WEIGHT = 0.9


@dataclass(frozen=True, kw_only=True)
class AutoOptions(Options):
    restore: bool = option(True, "Undo changes of contrast, sharpness and noise before the adapted pass.")
    strength: float = option(
        0.6, "The share of the tracked change in BatchNorm statistics to apply.", imagenet=0.3, high=1
    )
    contest: bool = option(True, "Mix with the frozen model by evidence. If false, give the adapted answer.")


@dataclass(frozen=True)
class Work:
    levels: Tensor
    reading: Reading
    comparison: Tensor
    filter_state: dict[str, Tensor]


class Auto(Learner[AutoOptions]):
    """Restores frames and tracks the shift, falling back on the frozen model when that does not help."""

    options_type = AutoOptions

    @property
    def checks_itself(self) -> bool:
        """Tells a guard that the answers have been weighed against the frozen model's already."""
        return self.options.contest

    def build(self) -> None:
        device = self.source.device
        self.restorer = self.keep("restorer", Restorer(device))
        self.tracker = self.keep("tracker", ShiftTracker(self.source, self.options.strength))
        self.model = self.keep("model", self.tracker.model)
        self.contest = self.keep("contest", Recent(3, CONTEST_MEMORY, device))
        self.filter = self.keep("filter", TemporalFilter(self.source.num_classes))

    def answer(self, images: Tensor) -> Answer:
        frozen = self.source(images)
        restored, levels = self.restorer(images)
        adapted, reading = self.tracker(restored if self.options.restore else images)
        comparison = compare(frozen, adapted)
        logits = frozen.lerp(adapted, self._weight(comparison, levels)) if self.options.contest else adapted
        logits = torch.where(logits.isfinite().all(1, keepdim=True), logits, frozen)
        smoothed, filter_state = self.filter(logits)
        return Answer(logits, smoothed=smoothed, work=Work(levels, reading, comparison, filter_state))

    def update(self, images: Tensor, answer: Answer) -> int:
        work: Work = answer.work
        assert answer.smoothed is not None
        self.restorer.update(work.levels)
        self.tracker.update(work.reading, answer.smoothed)
        self.contest.add(work.comparison)
        self.filter.load_state_dict(work.filter_state)
        return 1

    def _weight(self, comparison: Tensor, levels: Tensor) -> Tensor:
        surer, disputed = verdict(self.contest.including(comparison))
        strange = self.restorer.strangeness(levels).clamp_max(MAX_STRANGENESS)
        return (surer + disputed + strange / 2).clamp(0, MAX_WEIGHT)
