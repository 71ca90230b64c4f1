"""The loop that the methods with gradients share."""

import math
import random
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.errors import AdapterError
from stream_adapters.gallery import embed_all
from stream_adapters.incremental.learner import ClassLearner
from stream_adapters.options import Options, option
from stream_adapters.parts.anchors import ElasticAnchor
from stream_adapters.parts.heads import COSINE_SCALE, GrowingHead
from stream_adapters.parts.losses import cross_entropy
from stream_adapters.parts.replay import Replay, megabytes_option, memory_option
from stream_adapters.parts.trainer import RelativeTrainer
from stream_adapters.parts.values import Values
from stream_adapters.parts.views import random_view

TEMPERATURE = 2
IMPRINT = 8  # images that a new row starts from, at most


@dataclass(frozen=True, kw_only=True)
class TrainedOptions(Options):
    lr: float = option(
        0.02, "Adam's step, as a share of the size of each layer's weights.", imagenet=0.005, high=1
    )
    head_lr: float = option(0.003, "Adam's step for the head.", high=1)
    depth: float = option(
        1.0, "The share of the backbone's layers that learn, from the top.", low=0.01, high=1
    )
    batch: int = option(
        32, "Labelled frames in a step at most, and frames to rehearse in it.", low=1, high=4096
    )
    steps: int = option(1, "Gradient steps for each such batch.", low=1, high=1000)
    crop: float = option(0.8, "The least share of an image's area in a view.", low=0.01, high=1)
    mirror: bool = option(True, "Mirror half of the views. Turn it off to tell left from right.")


@dataclass(frozen=True, kw_only=True)
class RehearsalOptions(TrainedOptions):
    memory: int = memory_option(2000)
    megabytes: float = megabytes_option()


def linear_logits(features: Tensor, weight: Tensor) -> Tensor:
    """Features have unit length, so that one learning rate suits any backbone. Rows have any length."""
    return COSINE_SCALE * F.normalize(features) @ weight.T


class LinearHead(GrowingHead):
    def __call__(self, features: Tensor) -> Tensor:
        return linear_logits(features, self.weight)


def distillation(logits: Tensor, past: Tensor) -> Tensor:
    """On the classes that `past` has, with no factor for the temperature."""
    return cross_entropy(past / TEMPERATURE, logits[:, : past.shape[1]] / TEMPERATURE).mean()


def within_task(logits: Tensor, rows: Tensor, old: int) -> Tensor:
    """Cross-entropy in which an image of a new class competes among the new classes only."""
    hidden = (rows[:, None] >= old) & (torch.arange(logits.shape[1], device=rows.device) < old)
    return F.cross_entropy(logits.masked_fill(hidden, -torch.inf), rows)


def aligned(weight: Tensor, old: int) -> Tensor:
    """Weight aligning: the new rows, scaled to the mean length of the old ones."""
    if not 0 < old < len(weight):
        return weight
    lengths = weight.norm(dim=1)
    return torch.cat(
        [weight[:old], weight[old:] * lengths[:old].mean() / lengths[old:].mean().clamp_min(1e-6)]
    )


def top_layers(names: list[str], share: float) -> list[str]:
    if not names:
        raise AdapterError("It trains the layers before the last, and there are none.")
    return names[-math.ceil(share * len(names)) :]


class TrainedLearner[TrainedOptionsT: TrainedOptions](ClassLearner[TrainedOptionsT]):
    """Steps on labelled frames as they come, joined with a batch from `memory` if the method has one.

    Normalisation layers keep their stored statistics, so a step can be taken on a single frame.
    """

    options_type = TrainedOptions

    memory: Replay | None = None
    anchor: ElasticAnchor | None = None

    @abstractmethod
    def loss(self, views: Tensor, features: Tensor, rows: Tensor) -> Tensor: ...

    def build_method(self) -> Sequence[nn.Parameter]:
        """Make the method's own parts. Return the parameters that train with the head."""
        return ()

    def remember(self, images: Tensor, features: Tensor, rows: Tensor, rng: random.Random) -> None:
        if self.memory is not None:
            self.memory.offer(images, rng, rows)

    def build_parts(self) -> None:
        source, options = self.source, self.options
        self.model = self.keep("model", source.clone(owns=top_layers(source.backbone_names(), options.depth)))
        self.state = self.keep("state", Values(source.device, updates=0, loss=None))
        self.heads: list[LinearHead] = []
        others = self.build_method()
        trainer = RelativeTrainer(
            self.model.parameters, options.lr, [*others, *(h.weight for h in self.heads)], options.head_lr
        )
        self.trainer = self.keep("trainer", trainer)

    def add_head(self, name: str, width: int) -> LinearHead:
        """A head that grows with the classes, on the first `width` features."""
        self.heads.append(self.keep(name, LinearHead(width, self.source.device)))
        return self.heads[-1]

    def features(self, images: Tensor) -> Tensor:
        return self.model.embed(images)

    def scores(self, features: Tensor) -> Tensor:
        return self.heads[0](features)

    def learn_rows(self, images: Tensor, rows: Tensor) -> int:
        self.grow(images, rows)
        order = self.fresh_rng().sample(range(len(rows)), len(rows))
        parts = torch.tensor(order, device=rows.device).split(self.options.batch)
        return sum(self._train(images[part], rows[part]) for part in parts)

    def grow(self, images: Tensor, rows: Tensor) -> None:
        if new := range(len(self.heads[0].weight), self.rows):
            first = torch.cat([(rows == row).nonzero()[:IMPRINT, 0] for row in new])
            features = embed_all(self, images[first])
            for head in self.heads:
                head.number(new)
                head.grow(features[:, : head.weight.shape[1]], rows[first])
            self.trainer.grow()

    def fresh_rng(self) -> random.Random:
        """Other numbers at each call, which do not depend on whether labels came with their frames."""
        self.state["updates"] += 1
        return random.Random(f"{self.seed}/{self.state['updates']}")

    def rehearsed(self, rng: random.Random) -> tuple[Tensor, Tensor]:
        """A batch from the memory, or all of a smaller one."""
        assert self.memory is not None
        slots = self.memory.sample(min(self.options.batch, len(self.memory)), rng)
        return self.memory.frames.images[slots], self.memory.labels[slots]

    def view(self, images: Tensor, rng: random.Random) -> Tensor:
        return random_view(images, rng, crop=self.options.crop, colour=0, mirror=self.options.mirror)

    def descend(self, loss: Tensor) -> bool:
        return self.trainer.descend(loss, self.anchor, self.state)

    def gauges(self) -> dict[str, float]:
        loss = {} if self.state["loss"] is None else {"loss": float(self.state["loss"])}
        return super().gauges() | loss | ({} if self.memory is None else self.memory.gauges())

    def _train(self, images: Tensor, rows: Tensor) -> bool:
        rng, moved = self.fresh_rng(), False
        for _ in range(self.options.steps):
            views, targets = self.view(images, rng), rows
            if self.memory:
                past, past_rows = self.rehearsed(rng)
                # A model without a size takes frames of any, and the memory keeps those of the first.
                past = F.interpolate(self.view(past, rng), views.shape[2:])
                views, targets = torch.cat([views, past]), torch.cat([rows, past_rows])
            features = self.features(views)
            moved |= self.descend(self.loss(views, features, targets))
        self.remember(images, features[: len(rows)].detach().nan_to_num(0, 0, 0), rows, rng)
        return moved
