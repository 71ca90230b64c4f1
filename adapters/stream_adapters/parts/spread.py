"""How varied the features of recent frames are, beside the frozen model's for the same frames."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

WINDOW = 128  # frames
VARIED = 0.1  # Frames show different things if the frozen model's unit features have this much variance.
# An embedding has collapsed below either share of the frozen model's: of variance, or of dimensions in use.
LEAST_VARIANCE, LEAST_DIMENSIONS = 0.05, 0.2


def effective_rank(features: Tensor) -> float:
    """The exponential of the entropy of the singular values (Roy and Vetterli, 2007)."""
    rows = features.cpu().double()
    values = torch.linalg.eigvalsh(rows @ rows.T).clamp_min(0).sqrt()
    return float(torch.special.entr(values / values.sum().clamp_min(1e-12)).sum().exp())


class Spread:
    def __init__(self, features: int, device: torch.device) -> None:
        self.recent = torch.zeros(2, 0, features, device=device)

    def add(self, learned: Tensor, frozen: Tensor) -> None:
        self.recent = torch.cat([self.recent, F.normalize(torch.stack([learned, frozen]), dim=2)], 1)[
            :, -WINDOW:
        ]

    def gauges(self) -> dict[str, float]:
        return {"effective_rank": effective_rank(self.recent[0])} if self.recent.shape[1] else {}

    def shares(self) -> Tensor:
        """The variance and the number of dimensions, as shares of the frozen model's; then its variance."""
        centred = self.recent - self.recent.mean(1, keepdim=True)
        gram = centred @ centred.mT / centred.shape[1]
        variance = gram.diagonal(0, 1, 2).sum(1)
        dimensions = variance.square() / gram.square().sum((1, 2)).clamp_min(1e-20)
        return torch.stack([variance[0] / variance[1], dimensions[0] / dimensions[1], variance[1]])

    def collapsed(self) -> bool:
        """A still scene says nothing either way: a good embedding gives all its frames the same features."""
        if self.recent.shape[1] < WINDOW:
            return False
        variance, dimensions, varied = self.shares().tolist()
        return bool(varied > VARIED and (variance < LEAST_VARIANCE or dimensions < LEAST_DIMENSIONS))

    def state_dict(self) -> dict[str, Any]:
        return {"recent": self.recent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recent = state["recent"].to(self.recent.device, copy=True)
