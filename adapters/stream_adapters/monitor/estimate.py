"""Estimates accuracy without labels, from how often a second opinion upholds the answers.

The second opinion is the frozen model's, on a restored and displaced frame. It never learns, so it cannot
collapse along with a learner, and it never looks at which classes are common. Everything is measured against
the stream's own mean margin, so a model's habitual confidence plays no part.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.models.classifier import Classifier
from stream_adapters.parts import screen
from stream_adapters.parts.contest import margin
from stream_adapters.parts.restoration import Restorer

ROUNDS = 9  # The estimate covers this many rounds,
MIN_OPINIONS = 32  # if they hold this many second opinions.
DISPLACEMENT = 1 / 16  # of each side
PACE = 4  # For the restorer, a sampled frame stands for this many.
# Fitted on the development streams of `benchmarks/monitor.py`.
FIRMNESS = 4.0  # How quickly an opinion turns from against to for, per mean margin.
CLARITY_WEIGHT, USUAL_CLARITY = 4.0, 0.75


class AccuracyEstimator:
    """Takes in a round of frames at a time. What it keeps of them is on the CPU."""

    def __init__(self, source: Classifier) -> None:
        self._source, self._restorer = source, Restorer(source.device)
        self._rounds: list[tuple[Tensor, Tensor]] = []
        self.estimate: float | None = None

    def margins(self, logits: Tensor) -> Tensor:
        """How clear each answer was."""
        return margin(self._levelled(logits))

    def opinions(self, images: Tensor, classes: Tensor) -> Tensor:
        """Per frame that is not blank: the second opinion's lead for the class, and its own margin."""
        shown = ~screen.blank(images)
        if not shown.any():
            return torch.empty(0, 2)
        restored, levels = self._restorer(screen.chosen(images, shown), PACE)
        self._restorer.update(levels, PACE)
        logits = self._levelled(self._source.quick(_displaced(restored)))
        answers = screen.chosen(classes, shown)[:, None]
        lead = logits.gather(1, answers)[:, 0] - logits.scatter(1, answers, -torch.inf).amax(1)
        rows = torch.stack([lead, margin(logits)], 1).cpu()
        return rows[rows.isfinite().all(1)]

    def add(self, margins: Tensor, opinions: Tensor) -> None:
        """Take in a round: the margins of all its answers, and the opinions on some."""
        counted = margins.cpu().nan_to_num(0, 0, 0) if len(opinions) else torch.empty(0)
        self._rounds = [*self._rounds, (counted, opinions)][-ROUNDS:]
        self.estimate = _estimate(*(torch.cat(column) for column in zip(*self._rounds, strict=True)))

    def gap(self) -> None:
        self._restorer.levels.clear()

    def state_dict(self) -> dict[str, Any]:
        return {"restorer": self._restorer.state_dict(), "rounds": self._rounds, "estimate": self.estimate}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restorer.load_state_dict(state["restorer"])
        self._rounds = [(margins.cpu(), opinions.cpu()) for margins, opinions in state["rounds"]]
        self.estimate = state["estimate"]

    def _levelled(self, logits: Tensor) -> Tensor:
        """Logits whose largest is the answer, for a model with a threshold too."""
        threshold = self._source.card.threshold
        return logits if threshold is None else logits - logits.new_tensor([1 - threshold, threshold]).log()


def _displaced(images: Tensor) -> Tensor:
    down, across = (int(DISPLACEMENT * side) for side in images.shape[2:])
    return F.pad(images[:, :, down:, across:], (0, across, 0, down), mode="reflect")


def _estimate(margins: Tensor, opinions: Tensor) -> float | None:
    """The share of answers upheld, with its odds raised as few of all the answers were close calls."""
    if len(opinions) < MIN_OPINIONS:
        return None
    lead, own_margin = opinions.T
    upheld = (FIRMNESS * lead / own_margin.mean().clamp_min(1e-9)).sigmoid().mean()
    clarity = (2 * margins / margins.mean().clamp_min(1e-9)).tanh().mean()
    return float((upheld.logit(1e-3) + CLARITY_WEIGHT * (clarity - USUAL_CLARITY)).sigmoid())
