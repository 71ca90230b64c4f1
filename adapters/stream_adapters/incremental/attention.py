"""The attention over a frame and all prototypes that CEC and LIMIT share."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.parts.heads import COSINE_SCALE
from stream_adapters.training.stage import BaseStage

DROPOUT, LR = 0.5, 1e-3


def attended_logits(features: Tensor, prototypes: Tensor, weights: Tensor, training: bool = False) -> Tensor:
    """Each frame forms a set with the prototypes, so no answer depends on the rest of its batch.

    `weights` [3, D, D] make the queries, the keys, and the values already through the output layer.
    """

    def sets(own: Tensor, shared: Tensor) -> Tensor:
        return torch.cat([own[:, None], shared.expand(len(own), -1, -1)], 1)

    width = features.shape[1]
    own, shared = (F.normalize(part) * width**0.5 for part in (features, prototypes))
    queries, keys, values = (sets(own @ weight, shared @ weight) for weight in weights)
    change = (queries @ keys.mT / width**0.5).softmax(2) @ values
    members = F.normalize(
        F.layer_norm(sets(own, shared) + F.dropout(change, DROPOUT, training), [width]), dim=2
    )
    return COSINE_SCALE * (members[:, 1:] * members[:, :1]).sum(2)


def train_attention(stage: BaseStage, episode: Callable[[], tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    """An episode is the features of some queries, the prototypes, and each query's prototype."""
    width = stage.model.feature_size
    start = torch.randn(3, width, width) / width**0.5
    start[2] = 0  # so that it starts by changing nothing
    weights = nn.Parameter(start.to(stage.model.device))
    optimizer = torch.optim.Adam([weights], LR * 8 / width**0.5)
    for _ in range(stage.recipe.episodes):
        features, prototypes, targets = episode()
        F.cross_entropy(attended_logits(features, prototypes, weights, training=True), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights
