"""FACT (Zhou et al., "Forward Compatible Few-Shot Class-Incremental Learning", 2022).

Rule: the base stage reserves room with virtual classes. Each image has one as its second choice, and a
mixture of two classes has one as its first. New classes are class means, and a tenth of each answer comes
from comparing a frame and a mean through the virtual classes.

Departures: the mixtures are made at the input of the last block (see memo), in the same pass as their
images. The virtual losses count from the first epoch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.incremental.blocks import embed_stacked, last_block
from stream_adapters.incremental.few_shot import FewShotLearner
from stream_adapters.incremental.statistics import cosine_logits
from stream_adapters.options import Options
from stream_adapters.parts.neighbours import cosines
from stream_adapters.training.stage import BaseStage

GAMMA, ALPHA, ETA = 0.01, 0.5, 0.1
OPEN_TO, CLOSEST = 3, 40
MASKED = 1e4


class Fact(FewShotLearner[Options]):
    """Class means in a space where the base stage has left room for new classes."""

    def scores(self, features: Tensor) -> Tensor:
        direct = super().scores(features)
        if (virtual := self.part("virtual")) is None:
            return direct
        near = cosines(features, virtual)
        near = near.where(near >= near.topk(min(CLOSEST, len(virtual))).values[:, -1:], 0)
        indirect = near @ cosines(virtual, self.means.means.float())
        return direct.softmax(1).lerp(indirect.softmax(1), ETA).log()


def reserving_loss(logits: Tensor, mixed: Tensor, ids: Tensor, closed: Tensor) -> Tensor:
    """For the logits of images and of mixtures over base and virtual classes; `closed` is [base, virtual]."""

    def without(scores: Tensor, columns: Tensor) -> Tensor:
        return scores - MASKED * F.one_hot(columns, scores.shape[1])

    base = len(closed)
    second = base + (logits[:, base:] - MASKED * closed[ids]).argmax(1)
    first = base + mixed[:, base:].argmax(1)
    loss = F.cross_entropy(without(logits, ids), second)
    mixtures = F.cross_entropy(mixed, first, reduction="sum")
    mixtures += F.cross_entropy(without(mixed, first), mixed[:, :base].argmax(1), reduction="sum")
    return loss + mixtures / max(1, len(mixed))


def base_stage(stage: BaseStage) -> None:
    model, base, count = stage.model, stage.classes, stage.recipe.virtual
    virtual = nn.init.orthogonal_(torch.empty(count, model.feature_size)).to(model.device)
    rows = nn.Parameter(torch.cat([stage.first_rows(), F.normalize(virtual)]))
    closed = (torch.rand(base, count).argsort(0) >= OPEN_TO).to(model.device)
    block = model.net.get_submodule(last_block(model))

    def loss_of(views: Tensor, ids: Tensor) -> Tensor:
        share = float(torch.distributions.Beta(ALPHA, ALPHA).sample())
        with block.register_forward_pre_hook(
            lambda _, x: torch.cat([x[0], x[0].lerp(x[0].roll(1, 0), share)])
        ):
            logits, mixed = (cosine_logits(part, rows) for part in embed_stacked(model, views))
        reserving = reserving_loss(logits, mixed[ids != ids.roll(1)], ids, closed)
        return F.cross_entropy(logits[:, :base], ids) + GAMMA * reserving

    stage.fit(loss_of, [rows])
    stage.settle(stage.embed(stage.images))
    stage.parts["virtual"] = rows[base:]
