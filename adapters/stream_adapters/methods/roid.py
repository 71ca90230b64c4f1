"""ROID (Marsden, Döbler and Yang, "Universal Test-time Adaptation through Weight Ensembling, Diversity
Weighting, and Prior Correction", WACV 2024).

Rule: learn from the frames least like recent predictions, weighted by that and by certainty, with a soft
likelihood ratio and consistency with an augmented view. After each step the weights move back toward the
source. The answer is the logits times the batch's smoothed class prior.

Departures: that prior is scaled to a mean of 1, which changes no class and keeps the probabilities usable
as confidences. Identical frames get equal weights rather than NaN. Small batches are gathered.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.affine_learner import AffineLearner, AffineOptions
from stream_adapters.learner import Answer
from stream_adapters.models.pixels import unit_range
from stream_adapters.options import option
from stream_adapters.parts.anchors import move_toward
from stream_adapters.parts.augment import augment
from stream_adapters.parts.losses import entropy, soft_likelihood_ratio, symmetric_cross_entropy
from stream_adapters.parts.values import Values


@dataclass(frozen=True, kw_only=True)
class RoidOptions(AffineOptions):
    consistency: bool = option(True, "Also agree with an augmented view.")
    source_pull: float = option(0.01, "Share of the way back to the source after each step.", high=1)
    prior: bool = option(True, "Correct the answer by the batch's class prior.")


class Roid(AffineLearner[RoidOptions]):
    """Weighted self-training, pulled toward the source. Strong when shuffled; fails on class runs."""

    options_type = RoidOptions
    replays = True

    def build(self) -> None:
        super().build()
        classes, device = self.source.num_classes, self.source.device
        self.state = self.keep(
            "state", Values(device, recent=torch.full((classes,), 1 / classes, device=device))
        )

    def answer(self, images: Tensor) -> Answer:
        logits, observation = self.model.observe(images)
        prior = logits.detach().softmax(1).mean(0)
        prior = prior + 1 / min(logits.shape) / prior.max()
        return Answer(
            logits * (prior / prior.mean()) if self.options.prior else logits, observation, work=logits
        )

    def update(self, images: Tensor, answer: Answer) -> int:
        logits: Tensor = answer.work
        probs = logits.detach().softmax(1)
        diversity = _scaled(1 - F.cosine_similarity(probs, self.state["recent"]))
        certainty = _scaled(-entropy(logits.detach()))
        kept = (diversity >= diversity.mean()).nonzero()[:, 0]
        losses = soft_likelihood_ratio(logits[kept])
        if self.options.consistency:
            view = augment(unit_range(images[kept]), "strong", self.rng("view"), plain=True)
            losses = losses + symmetric_cross_entropy(self.model.observe(view)[0], logits[kept])
        self.trainer.step(((3 * diversity * certainty).exp()[kept] * losses).sum() / len(images))
        answer.observation.commit()
        self.state.follow("recent", probs.mean(0))
        move_toward(self.model.parameters, self.origin, self.options.source_pull)
        return 1


def _scaled(values: Tensor) -> Tensor:
    """From 0 to 1 within the batch; near 0 throughout if the values differ only by rounding."""
    low, high = values.aminmax()
    return (values - low) / (high - low).clamp_min(1e-4)
