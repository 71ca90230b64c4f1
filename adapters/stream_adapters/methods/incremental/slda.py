"""Streaming LDA (Hayes and Kanan, "Lifelong Machine Learning with Deep Streaming LDA", 2020).

Rule: on a frozen backbone, keep each class's mean m and one covariance S that all classes share. A frame h
scores h'S^-1 m - m'S^-1 m / 2.

Departures: S is the exact pooled covariance, so the order of arrival does not matter, where the paper's
running form depends on it. S is shrunk toward its mean variance, and the more while labels are few.
Features have unit length, and are joined with those of two earlier stages (stages=0 gives the paper's).
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.incremental.closed_form import ClosedFormLearner, stages_option
from stream_adapters.incremental.statistics import ClassMoments, solve
from stream_adapters.options import Options, option


@dataclass(frozen=True, kw_only=True)
class SldaOptions(Options):
    shrinkage: float = option(0.01, "Mean variances added to the covariance's diagonal, at least.", low=1e-6)
    stages: int = stages_option(2)


class Slda(ClosedFormLearner[SldaOptions]):
    """Linear discriminant analysis on the frozen model's features, the same for any order of labels."""

    options_type = SldaOptions

    def build_parts(self) -> None:
        self.tap(self.options.stages)
        self.moments = self.keep(
            "moments", ClassMoments(self.feature_size, self.source.device, torch.float64)
        )

    def absorb(self, features: Tensor, rows: Tensor) -> None:
        self.moments.add(F.normalize(features), rows)

    def scores(self, features: Tensor) -> Tensor:
        moments, means = self.moments, self.moments.means
        if moments.solution is None:
            count = moments.counts.sum()
            covariance = (moments.products - moments.sums.T @ means) / count
            # With one image of each class, or equal ones, there is no variance within them to go by.
            variance = covariance.diagonal().mean().maximum(1e-3 * means.square().mean())
            ridge = variance * (self.options.shrinkage + len(covariance) / count)
            moments.solution = solve(covariance, ridge, means.T)
        scores = (F.normalize(features).double() @ moments.solution) - (means.T * moments.solution).sum(0) / 2
        return (scores - scores.amax(1, keepdim=True)).float()
