"""LAME (Boudiaf, Mueller, Ben Ayed and Bertinetto, "Parameter-free Online Test-time Adaptation", CVPR 2022).

Rule: the model stays frozen. Within a batch, each frame's probabilities are pulled toward those of frames
with similar features, until nothing changes. The result is more confident than the model.

Departures: a small batch is refined together with the frames before it, and a lone frame keeps the model's
answer. Identical frames are perfect neighbours rather than NaN.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.graphs.cache import Graphs
from stream_adapters.learner import Answer, Learner
from stream_adapters.options import Options, option
from stream_adapters.parts.values import Values

_MOST_ITERATIONS = 100
_ROUND = 5  # Iterations for each look at the energy, which waits for a GPU.


@dataclass(frozen=True, kw_only=True)
class LameOptions(Options):
    affinity: Literal["rbf", "knn", "linear"] = option("rbf", "How features become a pull between frames.")
    neighbours: int = option(5, "The neighbours that count, or that set the rbf's width.", low=1)
    min_batch: int = option(16, "Smaller batches are refined with earlier frames...", low=1)
    window: int = option(64, "...up to this many in all.", low=1, high=4096)


class Lame(Learner[LameOptions]):
    """Pools the answers of similar frames in a batch. Strong on clean class runs; harmful if shuffled."""

    options_type = LameOptions
    shares_passes = True
    replays = True

    def build(self) -> None:
        self.model = self.source
        self.past = self.keep("past", Values(self.source.device, probs=None, features=None))
        self._graphs = Graphs(self.source.graphs.enabled)

    def answer(self, images: Tensor) -> Answer:
        with self.model.features() as found:
            probs = self.model.quick(images).softmax(1)
        seen, count = {"probs": probs, "features": F.normalize(found[-1])}, len(images)
        if count < self.options.min_batch and self.past["probs"] is not None:
            window = max(count, self.options.window)
            seen = {name: torch.cat([self.past[name], now])[-window:] for name, now in seen.items()}
        logits = (seen["probs"] + 1e-10).log()
        if len(logits) > 1:
            logits = self._refined(logits, self._graphs(self._affinity, seen["features"]))
        return Answer(logits[-count:], features=found[-1], work=seen)

    def update(self, images: Tensor, answer: Answer) -> int:
        self.past.update({name: values[-self.options.window :] for name, values in answer.work.items()})
        return 0

    def gap(self) -> None:
        self.past.update(probs=None, features=None)

    def _affinity(self, features: Tensor) -> Tensor:
        if self.options.affinity == "linear":
            return features @ features.T
        distances = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist")
        if self.options.affinity == "knn":
            others = distances.fill_diagonal_(torch.inf).topk(
                min(self.options.neighbours, len(features) - 1), largest=False
            )
            return torch.zeros_like(distances).scatter_(1, others.indices, 1)
        width = distances.kthvalue(min(self.options.neighbours, len(features))).values.mean()
        return (-0.5 * (distances / width.clamp_min(1e-5)).square()).exp()

    def _refined(self, evidence: Tensor, affinity: Tensor) -> Tensor:
        """The log-probabilities at which the bound optimisation's energy settles."""
        probs, before = evidence.softmax(1), torch.inf
        for start in range(0, _MOST_ITERATIONS, _ROUND):
            probs, steps, energies = self._graphs(_iterated, evidence, affinity, probs)
            for iteration, (logits, energy) in enumerate(zip(steps, energies.tolist(), strict=True), start):
                if iteration > 1 and abs(energy - before) <= 1e-8 * abs(before):
                    return logits.log_softmax(1)
                before = energy
        return steps[-1].log_softmax(1)


def _iterated(evidence: Tensor, affinity: Tensor, probs: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
    """The probabilities after a round, then the logits and the energy of each of its iterations."""
    steps, energies = [], []
    for _ in range(_ROUND):
        steps.append(logits := evidence + affinity @ probs)
        probs = logits.softmax(1)
        energies.append((probs * (probs.clamp_min(1e-20).log() - logits)).sum())
    return probs, steps, torch.stack(energies)
