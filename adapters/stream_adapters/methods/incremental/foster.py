"""FOSTER (Wang et al., "Feature Boosting and Compression for Class-Incremental Learning", 2022).

Rule: boost, then compress. A new backbone learns beside the frozen old one, under a joint head whose logits
are scaled by class size, a head of its own, and distillation of the old classes. At the end of the task the
pair is distilled into one backbone, with the teacher's probabilities weighted toward small classes.

Departures: as icarl. Compression is a bounded number of steps on the exemplars, so it starts from the new
backbone and not from the old. Class sizes are those of the memory plus the labels of this task.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.gallery import embed_all
from stream_adapters.incremental.herding import BudgetOptions, HerdingLearner
from stream_adapters.incremental.past import Past
from stream_adapters.incremental.trained import TEMPERATURE, distillation, linear_logits
from stream_adapters.options import option

BOOST_BETA, COMPRESS_BETA = 0.96, 0.97


@dataclass(frozen=True, kw_only=True)
class FosterOptions(BudgetOptions):
    compress: int = option(16, "Steps of distillation into one backbone, at a boundary.", high=10**6)


class Foster(HerdingLearner[FosterOptions]):
    """Learns each task in a second backbone, then distils the two into one."""

    options_type = FosterOptions

    @property
    def feature_size(self) -> int:
        return 2 * self.source.feature_size

    def build_method(self) -> Sequence[nn.Parameter]:
        self.head = self.add_head("head", self.feature_size)
        self.own = self.add_head("own", self.source.feature_size)
        self.past = self.keep("past", Past(self.model))
        self.add_memory(*self.past.model.parameters)
        return ()

    def features(self, images: Tensor) -> Tensor:
        new = F.normalize(self.model.embed(images))
        return torch.cat([new, F.normalize(self.past.features(images)) if self.old else 0 * new], 1)

    def loss(self, views: Tensor, features: Tensor, rows: Tensor) -> Tensor:
        new, old = features.chunk(2, 1)
        logits, loss = self.head(features), F.cross_entropy(self.own(new), rows)
        if not self.old:
            return loss + F.cross_entropy(logits, rows)
        loss = loss + distillation(logits, linear_logits(old.detach(), self.past.weight))
        # Scaling presumes logits around zero, which those of features with a common direction are not.
        centred = logits - logits.mean(1, keepdim=True)
        return loss + F.cross_entropy(centred / self.class_weights(BOOST_BETA), rows)

    def end_task(self) -> None:
        if self.old and self.options.compress:
            self._compress()
        with torch.no_grad():
            self.past.take(self.own.weight)
            self.head.weight.copy_(self.own.weight.repeat(1, 2) / 2**0.5)

    def class_weights(self, beta: float) -> Tensor:
        """The inverse of each class's effective number of frames, with a mean of 1."""
        sizes = self.memory.labels[: len(self.memory)].bincount(minlength=self.rows).float()
        sizes[self.old :] += self.tasks["labels"] / max(1, self.rows - self.old)
        weights = 1 / (1 - beta ** sizes.clamp_min(1))
        scaled: Tensor = weights / weights.mean()
        return scaled

    def _compress(self) -> None:
        rng, images = self.fresh_rng(), self.memory.frames.images
        count = min(self.options.batch, len(images))
        batches = torch.stack([self.memory.sample(count, rng) for _ in range(self.options.compress)])
        slots, places = batches.unique(return_inverse=True)
        with torch.no_grad():
            targets = self.head(embed_all(self, images[slots]))
            targets += TEMPERATURE * self.class_weights(COMPRESS_BETA).log()
        for batch, place in zip(batches, places, strict=True):
            self.descend(distillation(self.own(self.model.embed(images[batch])), targets[place]))
