"""EATA (Niu et al., "Efficient Test-Time Model Adaptation without Forgetting", ICML 2022).

Rule: Tent on frames that are confident and unlike recent predictions, weighted by confidence, with a penalty
for moving weights that matter to the source model. ETA is `fisher=0`. RDumb (Press et al., NeurIPS 2023)
is ETA with `reset_every=1000`.

Departures: what matters is estimated on the stream's first frames, unless `calibrate` is given clean images
first. The similarity bound follows the number of classes, where a fixed one rejects every frame of a model
with few. Small batches are gathered.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from stream_adapters.affine_learner import AffineLearner, AffineOptions
from stream_adapters.learner import Answer, Images, autograd
from stream_adapters.options import option
from stream_adapters.parts.losses import confident, entropy, margin_option
from stream_adapters.parts.norms import BatchStatistics
from stream_adapters.parts.trainer import Optimizer, optimizer_option
from stream_adapters.parts.values import Values

# A confident prediction's cosine with an even mix of K classes is 1 / sqrt(K). The published bounds lie near.
_PUBLISHED_BOUNDS = {10: 0.4, 100: 0.1, 1000: 0.05}


@dataclass(frozen=True, kw_only=True)
class EataOptions(AffineOptions):
    optimizer: Optimizer = optimizer_option("adam", imagenet="sgd")
    margin: float = margin_option(0.4)
    similarity: float = option(0.0, "Skip frames this like recent ones; 0 follows the classes.", high=1)
    fisher: float = option(1.0, "Weight of the penalty for forgetting.", imagenet=2000.0)
    fisher_frames: int = option(2000, "Frames on which the weights' importance is estimated.", low=1)
    reset_every: int = option(0, "Return to the source after so many batches; 0 is never.")


class Eata(AffineLearner[EataOptions]):
    """Tent on selected frames, with a penalty for forgetting. Fails on class runs with BatchNorm."""

    options_type = EataOptions
    replays = True

    def build(self) -> None:
        super().build()
        self._pristine = self.source.clone(owns=self.trained_names(), norm=BatchStatistics)
        self.state = self.keep(
            "state", Values(self.source.device, recent=None, batches=0, importance=0.0, weighed=0)
        )
        classes, bounds = self.source.num_classes, _PUBLISHED_BOUNDS
        ratios = [bound * math.sqrt(count) for count, bound in bounds.items()]
        ratio = float(np.interp(math.log(classes), np.log(list(bounds)), ratios))
        self.similarity = self.options.similarity or ratio / math.sqrt(classes)

    def calibrate(self, images: Images) -> None:
        """Add one batch to the estimate of each weight's importance."""
        with autograd(True):
            logits, _ = self._pristine.observe(self.accept(images))
            loss = F.cross_entropy(logits, logits.argmax(1))
            gradients = torch.autograd.grad(loss, self._pristine.parameters, materialize_grads=True)
        self.state["weighed"] += len(logits)
        self.state.follow(
            "importance", parameters_to_vector(gradients).square(), len(logits) / self.state["weighed"]
        )

    def update(self, images: Tensor, answer: Answer) -> int:
        options, state, probs = self.options, self.state, answer.logits.detach().softmax(1)
        if options.fisher and state["weighed"] < options.fisher_frames:
            self.calibrate(images)
        kept = confident(answer.logits, options.margin)
        if state["recent"] is not None:
            kept &= F.cosine_similarity(probs, state["recent"]) < self.similarity
        if learned := bool(kept.any()):
            state.follow("recent", probs[kept].mean(0))
            entropies = entropy(answer.logits[kept])
            weights = (options.margin * math.log(probs.shape[1]) - entropies.detach()).exp()
            drift = parameters_to_vector(self.model.parameters) - parameters_to_vector(self.origin)
            self.trainer.step(
                (weights * entropies).mean() + options.fisher * (state["importance"] * drift.square()).sum()
            )
        answer.observation.commit()
        state["batches"] += 1
        if options.reset_every and state["batches"] % options.reset_every == 0:
            self.restore()
            state["recent"] = None
        return int(learned)
