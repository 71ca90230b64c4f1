"""FSLL (Mazumder et al., "Few-Shot Lifelong Learning", 2021).

Rule: an increment trains only each layer's smallest weights, with a triplet loss, a loss on the cosine
between new and old class means, and an L1 penalty on leaving their earlier values. Answers are by class mean.

Departures: the smallest weights are those of the base model, for every increment. The penalty is applied by
soft thresholding, with a far smaller weight and fewer, larger steps. There is no rotation task.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.incremental.few_shot import IncrementLearner, new_means
from stream_adapters.incremental.trained import top_layers
from stream_adapters.options import Options, option
from stream_adapters.parts.neighbours import cosines
from stream_adapters.parts.values import all_finite

MARGIN = 0.1


@dataclass(frozen=True, kw_only=True)
class FsllOptions(Options):
    share: float = option(0.1, "The share of each layer's weights that may move.", low=0.001, high=1)
    steps: int = option(5, "Gradient steps when new classes arrive.", high=1000)
    lr: float = option(0.01, "Their learning rate.")
    penalty: float = option(0.001, "Weight of the L1 penalty.")


class Fsll(IncrementLearner[FsllOptions]):
    """Class means, after fitting the backbone's least important weights to each few new classes."""

    options_type = FsllOptions

    def build_parts(self) -> None:
        super().build_parts()
        net = self.source.net
        names = top_layers(
            [name for name in self.source.backbone_names() if net.get_parameter(name).ndim > 1], 1
        )
        self.model = self.keep("model", self.source.clone(owns=names))
        sizes = (net.get_parameter(name).abs() for name in names)
        self.free = [
            s <= s.flatten().kthvalue(max(1, int(self.options.share * s.numel()))).values for s in sizes
        ]

    def increment(self, images: Tensor, rows: Tensor, old: Tensor) -> None:
        options, weights = self.options, self.model.parameters
        before = [weight.detach().clone() for weight in weights]
        for _ in range(options.steps):
            features = self.model.embed(images)
            loss = _triplet(features, rows) + cosines(new_means(features, rows, len(old)), old).mean()
            if not all_finite(gradients := torch.autograd.grad(loss, weights, materialize_grads=True)):
                return
            with torch.no_grad():
                for weight, start, gradient, free in zip(weights, before, gradients, self.free, strict=True):
                    change = F.softshrink(
                        weight - start - options.lr * gradient, options.lr * options.penalty
                    )
                    weight.copy_(start + change * free)


def _triplet(features: Tensor, rows: Tensor) -> Tensor:
    """Each image's least like of its own class should be liker than its likest of another."""
    similarity, own = cosines(features, features), rows[:, None] == rows
    return F.relu(similarity.where(~own, -1).amax(1) - similarity.where(own, 1).amin(1) + MARGIN).mean()
