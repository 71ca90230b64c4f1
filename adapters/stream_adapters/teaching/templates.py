"""Decides between a model's own classes and taught ones, with no source data.

A row of the model's last layer is a template of its class, as the mean feature of the examples is of a taught
one. A frame's margin is its correlation with a taught template less that with the best of the model's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.models.classifier import Classifier

MARGIN = 0.3  # over the root of the number of own classes: few templates leave wide gaps between them
HANDICAP = 0.25  # A single example is a template too, but a poorer one than the mean.
FALSE_ALARMS = 0.005  # The share of other frames that all taught classes together may claim.
LONE_LIKENESS = 0.8  # stands in for the correlation among a class's examples, if it has only one
SLACK = 0.75  # A class's frames may fall short of its examples' margin by this share of their unlikeness,
LEAST_SLACK = 0.02  # by this much at least,
SAME_ANSWER_SLACK = 0.25  # and by this much if the model takes them for what it took an example for.
FEWEST_OTHERS, LEAST_OTHERS_SHARE = 16, 0.35


def standardised(features: Tensor) -> Tensor:
    """Rows whose products are correlations."""
    finite = features.nan_to_num(0, 0, 0)
    return F.normalize(finite - finite.mean(1, keepdim=True))


def own_templates(model: Classifier) -> Tensor:
    rows: Tensor = model.net.get_parameter(f"{model.head}.weight")
    rows = rows.reshape(len(rows), model.feature_size, -1).sum(2)
    rows = F.pad(rows, (0, 0, 1, 0)) if len(rows) == 1 else rows
    return standardised(rows - rows.mean(0))


@dataclass(frozen=True)
class Templates:
    """All features are `standardised`."""

    own: Tensor
    corrections: Tensor
    """Frames that were named as one of the model's own classes."""
    keys: Sequence[Tensor]
    """The examples [N, D], in each way that they have been seen."""
    members: Tensor
    """Which examples each class has: [C, N], of 0 and 1."""

    @property
    def least_margin(self) -> float:
        return MARGIN / math.sqrt(len(self.own))

    def likeness(self, features: Tensor) -> Tensor:
        """Each frame's correlation [N, C] with each taught class."""
        owners = self.members.argmax(0).expand(len(features), -1)
        found = [
            (features @ F.normalize(self.members @ keys).T).scatter_reduce(
                1, owners, features @ keys.T - HANDICAP, "amax"
            )
            for keys in self.keys
        ]
        return torch.stack(found).amax(0)

    def rival(self, features: Tensor) -> Tensor:
        """The correlation [N, 1] that a taught class has to beat."""
        rivals = [features @ self.own.T, features @ self.corrections.T - self.least_margin]
        return torch.cat(rivals, 1).amax(1, keepdim=True)

    def thresholds(self, recent: Tensor) -> Tensor:
        """The margin [C] that each class needs: more than the least if the stream's other frames reach it.

        The recent frames may show the taught classes in any share, so only those count that lie clearly
        below every class's examples or below the least margin. Their tail follows from median and spread.
        """
        keys, counts = self.keys[-1], self.members.sum(1)
        among = (keys * F.normalize(self.members.T @ (self.members @ keys) - keys)).sum(1)
        likeness = (self.members @ among / counts).where(counts > 1, LONE_LIKENESS)
        usual, slack = likeness - self.members @ self.rival(keys)[:, 0] / counts, SLACK * (1 - likeness)
        slack = slack.clamp_min(LEAST_SLACK)
        margins = self.likeness(recent) - self.rival(recent)
        same = (self._answers(recent)[:, None] == self._answers(keys)).float() @ self.members.T > 0
        clearly_below = usual - slack.maximum(same * SAME_ANSWER_SLACK)
        others = margins[(margins < clearly_below.clamp_min(self.least_margin)).all(1)]
        if len(recent) < FEWEST_OTHERS:  # nothing is known of the stream, so stay close to the examples
            return (usual - 2 * slack).clamp_min(self.least_margin)
        if len(others) < max(FEWEST_OTHERS, LEAST_OTHERS_SHARE * len(recent)):
            return (usual - (2 * slack).clamp_min(SAME_ANSWER_SLACK)).clamp_min(self.least_margin)
        low, middle, high = others.quantile(others.new_tensor([0.16, 0.5, 0.84]), 0)
        spread = (high - low) / 2
        deviations = NormalDist().inv_cdf(1 - FALSE_ALARMS / len(usual))
        tail: Tensor = middle + deviations * spread
        end = others.amax(0) + spread * (deviations - 2) / 3
        # The tail can be shorter than the spread suggests. It ends near the highest of the others, and
        # below that of all the frames, give or take their number.
        everything = margins.amax(1).quantile(1 - FALSE_ALARMS) + spread * FEWEST_OTHERS / len(recent)
        return tail.minimum(end).minimum(everything).clamp_min(self.least_margin)

    def _answers(self, features: Tensor) -> Tensor:
        return (features @ self.own.T).argmax(1)
