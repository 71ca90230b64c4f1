"""Heads on a frozen backbone, which take no gradient and cannot forget."""

from abc import abstractmethod
from contextlib import ExitStack
from typing import ClassVar

import torch
from torch import Tensor, nn

from stream_adapters.gallery import embed_all
from stream_adapters.incremental.learner import ClassLearner
from stream_adapters.labels import Label, Labels
from stream_adapters.learner import autograd
from stream_adapters.models.classifier import Classifier
from stream_adapters.options import Options, option


def stages_option(default: int) -> int:
    return option(default, "Earlier stages of a convolutional network whose pooled output is joined.", high=8)


def stage_ends(model: Classifier, count: int) -> list[nn.Conv2d]:
    """The last convolutions that shrink the map, one for each width. Their input is a stage's output."""
    ends: dict[int, nn.Conv2d] = {}
    for layer in model.net.modules():
        if isinstance(layer, nn.Conv2d) and layer.stride[0] > 1 and layer.in_channels > 3:
            ends.setdefault(layer.in_channels, layer)
    return list(ends.values())[::-1][:count]


class ClosedFormLearner[OptionsT: Options](ClassLearner[OptionsT]):
    """A method supplies `absorb` and `scores`. Its features are the frozen model's."""

    fixed_features: ClassVar[bool] = True
    """False for a method that does adapt its backbone at times."""

    @abstractmethod
    def absorb(self, features: Tensor, rows: Tensor) -> None: ...

    @property
    def feature_size(self) -> int:
        return self.source.feature_size + sum(end.in_channels for end in self._ends)

    @property
    def embedding_version(self) -> tuple[int, int]:
        return (0, 0) if self.fixed_features else super().embedding_version

    def tap(self, stages: int) -> None:
        self._ends = stage_ends(self.source, stages)

    def build(self) -> None:
        self.tap(0)
        super().build()

    def features(self, images: Tensor) -> Tensor:
        """Each earlier stage is scaled to the length of the last."""
        pooled: dict[nn.Module, Tensor] = {}

        def collect(end: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            pooled[end] = inputs[0].mean((2, 3))

        with ExitStack() as hooks:
            for end in self._ends:
                hooks.enter_context(end.register_forward_pre_hook(collect))
            last = self.model.embed(images)
        length = last.norm(dim=1, keepdim=True)
        earlier = (nn.functional.normalize(pooled[end]) * length for end in self._ends)
        return torch.cat([last, *earlier], 1)

    def learn_rows(self, images: Tensor, rows: Tensor) -> int:
        with autograd(False):
            self.absorb(embed_all(self, images).nan_to_num(0, 0, 0), rows)
        return 1

    def teach_features(self, features: Tensor, labels: Labels) -> None:
        """As `teach` with a label for every image, from what `embed` gave. It needs `fixed_features`."""
        known: list[Label] = [label for label in self._read(labels, len(features)) if label is not None]
        with autograd(False):
            self.absorb(features, self.number(known))
        self.version += 1
