"""CEC (Zhang et al., "Few-Shot Incremental Learning with Continually Evolved Classifiers", 2021).

Rule: class means on a frozen backbone. Before they are compared, a frame and all the means pass through one
self-attention layer. The base stage trains it in episodes of real classes beside fake new ones, which are the
same images rotated.

Departures: the backbone stays frozen during the episodes, so they run on stored features, and each class has
one rotation throughout. The attention has no biases, and its LayerNorm no scale.
"""

import torch
from torch import Tensor

from stream_adapters.incremental.attention import attended_logits, train_attention
from stream_adapters.incremental.few_shot import FewShotLearner
from stream_adapters.options import Options
from stream_adapters.parts.memory import resized
from stream_adapters.training.stage import BaseStage

WAYS, QUERIES = 15, 3


class Cec(FewShotLearner[Options]):
    """Class means that attend to each other and to the frame, as trained on rotated classes."""

    def scores(self, features: Tensor) -> Tensor:
        if (weights := self.part("attention")) is None:
            return super().scores(features)
        return attended_logits(features, self.means.means.float(), weights)


def base_stage(stage: BaseStage) -> None:
    stage.cosine()
    rotated, size = torch.empty_like(stage.features), (stage.images.shape[2], stage.images.shape[3])
    for turns in range(1, min(3, stage.classes) + 1):
        chosen = stage.ids % 3 == turns - 1
        rotated[chosen] = stage.embed(resized(stage.images[chosen.cpu()].rot90(turns, (2, 3)), size))

    def episode() -> tuple[Tensor, Tensor, Tensor]:
        rows = stage.draw(torch.randperm(stage.classes)[:WAYS], 1 + QUERIES)
        features = torch.cat([stage.features[rows], rotated[rows]])
        targets = torch.arange(len(features), device=features.device).repeat_interleave(QUERIES)
        return features[:, 1:].flatten(0, 1), features[:, 0], targets

    stage.parts["attention"] = train_attention(stage, episode)
