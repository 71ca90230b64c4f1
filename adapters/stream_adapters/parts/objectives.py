"""Self-supervised objectives on the features of two views, and the small networks that they need."""

import itertools
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.options import option

ObjectiveName = Literal["barlow", "simsiam"]


def objective_option(default: ObjectiveName) -> ObjectiveName:
    return option(default, "Barlow Twins or SimSiam.")


def standardised(z: Tensor) -> Tensor:
    return F.batch_norm(z, None, None, training=True)


def barlow_twins(first: Tensor, second: Tensor, redundancy: float) -> Tensor:
    """The loss per dimension. A batch smaller than the width never forms the width's square matrix."""
    a, b = standardised(first), standardised(second)
    count, width = a.shape
    diagonal = (a * b).mean(0)
    squares = ((a @ a.T) * (b @ b.T) if count < width else (a.T @ b).square()).sum() / count**2
    return ((1 - diagonal).square().sum() + redundancy * (squares - diagonal.square().sum())) / width


def cosine_distance(predicted: Tensor, target: Tensor) -> Tensor:
    """From 0 to 2. The target gets no gradient."""
    return 1 - F.cosine_similarity(predicted, target.detach()).mean()


def mlp(widths: Sequence[int], generator: torch.Generator) -> nn.Sequential:
    """Linear layers with batch statistics and a ReLU between them. It stores no statistics."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        linear = nn.utils.skip_init(nn.Linear, inputs, outputs, bias=False)
        nn.init.uniform_(linear.weight, -(inputs**-0.5), inputs**-0.5, generator)
        layers += [linear, nn.BatchNorm1d(outputs, track_running_stats=False), nn.ReLU()]
    return nn.Sequential(*layers[:-2])


class Objective(nn.Module):
    """A projector, and Barlow Twins or SimSiam on what it gives. Each view has its own batch statistics."""

    def __init__(
        self, name: ObjectiveName, widths: Sequence[int], redundancy: float, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.redundancy, self.width = redundancy, widths[-1]
        self.projector = mlp(widths, generator)
        bottleneck = self.width, self.width // 4, self.width
        self.predictor = mlp(bottleneck, generator) if name == "simsiam" else None

    def project(self, features: Tensor) -> Tensor:
        return standardised(self.projector(features))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """The loss for the projections of two views."""
        if self.predictor is None:
            return barlow_twins(first, second, self.redundancy)
        return (
            self.distance(self.predictor(first), second) + self.distance(self.predictor(second), first)
        ) / 2

    def distance(self, predicted: Tensor, target: Tensor) -> Tensor:
        """How far a prediction is from a fixed target, in this objective's own terms."""
        if self.predictor is None:
            return barlow_twins(predicted, target.detach(), self.redundancy)
        return cosine_distance(predicted, target)
