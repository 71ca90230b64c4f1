"""ADAM, now called APER (Zhou et al., "Revisiting Class-Incremental Learning with Pre-Trained Models", 2023).

Rule: adapt a copy of the backbone on the first task only, in full or through small inserted modules. From
then on use class means on the features of the adapted and the original backbone, joined.

Departures: the first task is the labels before the first boundary, and `first` of them at most. They are held
until then, and answered by plain class means. Training is a few epochs of Adam under a cosine head.
"""

import random
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.gallery import embed_all
from stream_adapters.incremental.closed_form import ClosedFormLearner
from stream_adapters.incremental.inserts import INSERTS
from stream_adapters.incremental.statistics import ClassMeans, cosine_logits
from stream_adapters.incremental.trained import top_layers
from stream_adapters.options import Options, option
from stream_adapters.parts.augment import generator_from
from stream_adapters.parts.memory import FrameStore
from stream_adapters.parts.trainer import RelativeTrainer
from stream_adapters.parts.values import Values
from stream_adapters.parts.views import random_view

Variant = Literal["ssf", "finetune", "adapter", "prompt", "shallow-prompt"]
BATCH, CROP = 32, 0.8


@dataclass(frozen=True, kw_only=True)
class AdamOptions(Options):
    variant: Variant = option("ssf", "What adapts. Adapters and prompts need a vision transformer.")
    first: int = option(1000, "Labelled frames to adapt on, at most.", low=1, high=2**20)
    epochs: int = option(2, "Passes over them.", high=1000)
    lr: float = option(
        0.003, "Adam's step; for finetune, as a share of the size of each layer's weights.", high=1
    )
    mirror: bool = option(True, "Mirror half of the views. Turn it off to tell left from right.")


class Adam(ClosedFormLearner[AdamOptions]):
    """Adapts the backbone on the first task, then uses class means on its old and new features."""

    options_type = AdamOptions
    fixed_features = False

    @property
    def feature_size(self) -> int:
        return 2 * self.source.feature_size

    def build_parts(self) -> None:
        source, insert = self.source, INSERTS.get(self.options.variant)
        self.model = self.keep(
            "model", source.clone(owns=() if insert else top_layers(source.backbone_names(), 1))
        )
        generator = generator_from(self.rng("inserts"), torch.device("cpu"))
        self.inserted = self.keep(
            "inserted", nn.ParameterList(insert(self.model, generator) if insert else ())
        )
        self.means = self.keep("means", ClassMeans(self.feature_size, source.device))
        self.held = self.keep("held", FrameStore(self.options.first, source.device), bulky=True)
        self.first = self.keep("first", Values(source.device, rows=[], over=False))

    def features(self, images: Tensor) -> Tensor:
        original = self.source.embed(images)
        adapted = self.model.embed(images) if self.first["over"] else original
        return torch.cat([F.normalize(adapted), F.normalize(original)], 1)

    def absorb(self, features: Tensor, rows: Tensor) -> None:
        self.means.add(features, rows)

    def scores(self, features: Tensor) -> Tensor:
        return cosine_logits(features, self.means.means.float())

    def learn_rows(self, images: Tensor, rows: Tensor) -> int:
        if room := 0 if self.first["over"] else self.held.capacity - self.held.count:
            self.held.append(images[:room])
            self.first["rows"] = self.first["rows"] + rows[:room].tolist()
            super().learn_rows(images[:room], rows[:room])
            if self.held.count == self.held.capacity:
                self.end_task()
        return super().learn_rows(images[room:], rows[room:]) if len(rows) > room else 1

    def end_task(self) -> None:
        if not self.first["over"]:
            images, rows = self.held.images, torch.tensor(self.first["rows"], device=self.source.device)
            self._adapt(images, rows)
            self.first.update(rows=[], over=True)
            self.held.load_state_dict({"images": None})
            self.means.load_state_dict(ClassMeans(self.feature_size, rows.device).state_dict())
            self.absorb(embed_all(self, images).nan_to_num(0, 0, 0), rows)

    def _adapt(self, images: Tensor, rows: Tensor) -> None:
        options, rng = self.options, random.Random(self.seed)
        head = nn.Parameter(F.normalize(self.means.means[:, : self.source.feature_size].float()))
        trainer = RelativeTrainer(self.model.parameters, options.lr, [*self.inserted, head], options.lr)
        for _ in range(options.epochs):
            for part in torch.tensor(rng.sample(range(len(rows)), len(rows))).split(BATCH):
                views = random_view(images[part], rng, crop=CROP, colour=0, mirror=options.mirror)
                loss = F.cross_entropy(cosine_logits(self.model.embed(views), head), rows[part])
                trainer.descend(loss)
