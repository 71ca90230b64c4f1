"""LIMIT (Zhou et al., "Few-Shot Class-Incremental Learning by Sampling Multi-Phase Tasks", 2022).

Rule: cec's attention, trained on other episodes. Some base classes' means are replaced by a single image, and
queries of all classes are scored, which imitates well-known classes beside barely known ones.

Departures: as cec. An episode has one phase, as in the authors' code. At most half of the classes are
replaced, so that a small base set still has both kinds.
"""

import torch
from torch import Tensor

from stream_adapters.incremental.attention import train_attention
from stream_adapters.methods.incremental.cec import Cec
from stream_adapters.training.stage import BaseStage

WAYS, QUERIES = 16, 64


class Limit(Cec):
    """Class means that attend to each other and to the frame, as trained on imitated increments."""


def base_stage(stage: BaseStage) -> None:
    stage.cosine()

    def episode() -> tuple[Tensor, Tensor, Tensor]:
        fake, prototypes = torch.randperm(stage.classes)[: min(WAYS, stage.classes // 2)], stage.means.clone()
        prototypes[fake] = stage.features[stage.draw(fake, 1)[:, 0]]
        rows = torch.randint(len(stage.ids), (QUERIES,))
        return stage.features[rows], prototypes, stage.ids[rows]

    stage.parts["attention"] = train_attention(stage, episode)
