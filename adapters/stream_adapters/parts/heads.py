"""Last layers for a backbone that learns."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.device import sent
from stream_adapters.labels import Label

COSINE_SCALE = 16
FOLLOW_MEMORY = 512  # frames
RIDGE = 0.03  # as a share of a feature's mean square


class GrowingHead:
    """A cosine classifier with a row for each label so far. A new row starts at its images' mean feature."""

    def __init__(self, features: int, device: torch.device) -> None:
        self.weight = nn.Parameter(torch.zeros(0, features, device=device))
        self.rows: dict[Label, int] = {}

    def __call__(self, features: Tensor) -> Tensor:
        return COSINE_SCALE * F.normalize(features) @ F.normalize(self.weight).T

    def number(self, labels: Sequence[Label]) -> Tensor:
        """Each label's row. `grow` must follow before a new one is used."""
        rows = [self.rows.setdefault(label, len(self.rows)) for label in labels]
        return sent(rows, self.weight.device)

    @torch.no_grad()
    def grow(self, features: Tensor, rows: Tensor) -> None:
        """Add the rows that are missing. The parameter stays the same object; see `Trainer.grow`."""
        new = torch.arange(len(self.weight), len(self.rows), device=rows.device)
        means = F.normalize((new[:, None] == rows).float() @ F.normalize(features).nan_to_num(0, 0, 0))
        self.weight.data = torch.cat([self.weight, means])

    def state_dict(self) -> dict[str, Any]:
        return {"weight": self.weight, "labels": list(self.rows)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weight.data = state["weight"].to(self.weight.device, copy=True).view(-1, self.weight.shape[1])
        self.rows = {label: row for row, label in enumerate(state["labels"])}


class FollowingHead(nn.Module):
    """Refits a network's own last layer, by ridge regression, to give on new features what it gave on old."""

    gram: Tensor
    cross: Tensor

    def __init__(self, original: Tensor, weight: Tensor) -> None:
        super().__init__()
        # Not parameters of this part. Features are the last axis, also for a convolution.
        self._original, self._weight = original.detach().movedim(1, -1), weight.detach().movedim(1, -1)
        width = weight.shape[1]
        self.register_buffer("gram", weight.new_zeros(width, width))
        self.register_buffer("cross", weight.new_zeros(width, weight.numel() // width))

    @torch.no_grad()
    def add(self, learned: Tensor, frozen: Tensor) -> None:
        kept = (1 - 1 / FOLLOW_MEMORY) ** len(learned)
        missing = (frozen - learned) @ self._original.flatten(0, -2).T
        self.gram.addmm_(learned.T, learned, beta=kept)
        self.cross.addmm_(learned.T, missing, beta=kept)

    @torch.no_grad()
    def refit(self) -> None:
        gram = self.gram.clone()
        gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-6)
        change = torch.cholesky_solve(self.cross, torch.linalg.cholesky_ex(gram).L)
        self._weight.copy_(self._original + change.T.reshape(self._original.shape).nan_to_num(0, 0, 0))
