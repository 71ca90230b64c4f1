"""MetaFSCIL (Chi et al., "A Meta-Learning Approach for Few-Shot Class Incremental Learning", 2022).

Rule: each increment takes a few gradient steps on its images. The base stage imitates sequences of
increments, and trains the weights that they start from so that all classes so far are right afterwards.
A modulator, which sees the frame and the classifier, scales the features.

Departures: the meta-gradient is of first order. Only the last block (see memo) adapts, and only the final
features are modulated. The head is the class means. No code was published, so the sizes are our own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.incremental.blocks import last_block, names_in
from stream_adapters.incremental.few_shot import IncrementLearner, new_means
from stream_adapters.incremental.statistics import cosine_logits
from stream_adapters.models.classifier import Classifier
from stream_adapters.options import Options, option
from stream_adapters.parts.values import all_finite
from stream_adapters.training.stage import BaseStage

INCREMENTS, WAYS, SHOTS, QUERIES = 2, 3, 5, 32
EPISODES_SHARE = 0.1  # of the recipe's, as these pass images through the network
META_LR, MODULATOR_LR = 1e-4, 1e-2


@dataclass(frozen=True, kw_only=True)
class MetaOptions(Options):
    steps: int = option(2, "Gradient steps when new classes arrive.", high=1000)
    lr: float = option(0.002, "Their learning rate.")


class MetaFscil(IncrementLearner[MetaOptions]):
    """Class means, on a backbone that has been trained to adapt to each few new classes."""

    options_type = MetaOptions

    def build_parts(self) -> None:
        super().build_parts()
        self.model = self.keep(
            "model", self.source.clone(owns=names_in(self.source, last_block(self.source)))
        )

    def scores(self, features: Tensor) -> Tensor:
        return modulated_logits(features, self.means.means.float(), self.part("modulator"))

    def increment(self, images: Tensor, rows: Tensor, old: Tensor) -> None:
        _adapt(self.model, self.model.parameters, images, rows, old, self.part("modulator"), self.options)


def modulated_logits(features: Tensor, prototypes: Tensor, modulator: Tensor | None) -> Tensor:
    """`modulator` [2 D, D] maps a frame and the mean prototype to a mask."""
    if modulator is not None:
        summary = F.normalize(prototypes).mean(0).expand_as(features)
        features = features * 2 * (torch.cat([F.normalize(features), summary], 1) @ modulator).sigmoid()
    return cosine_logits(features, prototypes)


def _adapt(
    model: Classifier,
    weights: Sequence[Tensor],
    images: Tensor,
    rows: Tensor,
    old: Tensor,
    modulator: Tensor | None,
    options: MetaOptions,
) -> None:
    for _ in range(options.steps):
        features = model.embed(images)
        prototypes = torch.cat([old, new_means(features.detach(), rows, len(old))])
        loss = F.cross_entropy(modulated_logits(features, prototypes, modulator), rows)
        if all_finite(gradients := torch.autograd.grad(loss, weights, materialize_grads=True)):
            with torch.no_grad():
                torch._foreach_add_(list(weights), gradients, alpha=-options.lr)


def base_stage(stage: BaseStage) -> None:
    stage.cosine()
    model, width = stage.model, stage.model.feature_size
    weights = [model.net.get_parameter(name).requires_grad_() for name in names_in(model, last_block(model))]
    modulator = nn.Parameter(torch.zeros(2 * width, width, device=model.device))
    optimizer = torch.optim.Adam(weights, META_LR)
    optimizer.add_param_group({"params": [modulator], "lr": MODULATOR_LR})
    ways = max(1, min(WAYS, stage.classes // (1 + INCREMENTS)))
    for _ in range(max(1, round(EPISODES_SHARE * stage.recipe.episodes))):
        start, order = [weight.detach().clone() for weight in weights], torch.randperm(stage.classes)
        prototypes = stage.means[order[: max(1, stage.classes - INCREMENTS * ways)]]
        for new in order[len(prototypes) :].split(ways):
            old, support = len(prototypes), stage.take(stage.draw(new, SHOTS).flatten())
            rows = torch.arange(old, old + len(new), device=model.device).repeat_interleave(SHOTS)
            _adapt(model, weights, support, rows, prototypes, modulator, MetaOptions())
            prototypes = torch.cat([prototypes, new_means(stage.embed(support), rows, old)])
            targets = torch.randint(len(prototypes), (QUERIES,))
            queries = model.embed(stage.take(stage.draw(order[targets], 1)[:, 0]))
            F.cross_entropy(modulated_logits(queries, prototypes, modulator), targets.to(rows)).backward()
        with torch.no_grad():
            torch._foreach_copy_(list[Tensor](weights), start)
        optimizer.step()
        optimizer.zero_grad()
    model.net.requires_grad_(False)
    stage.settle(stage.embed(stage.images))
    stage.parts["modulator"] = modulator
