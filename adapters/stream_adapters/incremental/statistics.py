"""Sums by class, which do not depend on the order of arrival."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.parts.heads import COSINE_SCALE


def cosine_logits(features: Tensor, prototypes: Tensor) -> Tensor:
    return COSINE_SCALE * F.normalize(features) @ F.normalize(prototypes).T


def sums_by_row(features: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The sums [count, D] and counts [count, 1]. A product, as scattered sums vary on a GPU."""
    members = F.one_hot(rows, count).T.to(features)
    return members @ features, members.sum(1, keepdim=True)


class ClassMeans:
    """In float64. `solution` caches whatever a head works out from them; it is None after any change."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.sums = torch.zeros(0, width, dtype=torch.float64, device=device)
        self.counts = self.sums[:, :1]
        self.solution: Tensor | None = None

    @property
    def means(self) -> Tensor:
        return self.sums / self.counts.clamp_min(1)

    def add(self, features: Tensor, rows: Tensor) -> None:
        count = max(len(self.sums), int(rows.max()) + 1)
        sums, counts = sums_by_row(features.detach().double(), rows, count)
        room = 0, 0, 0, count - len(self.sums)
        self.sums, self.counts = F.pad(self.sums, room) + sums, F.pad(self.counts, room) + counts
        self.solution = None

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "counts": self.counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (width := state["sums"].shape[1]) != self.sums.shape[1]:
            raise ValueError(f"its class means have {width} features, not {self.sums.shape[1]}.")
        self.sums, self.counts = (state[name].to(self.sums, copy=True) for name in ("sums", "counts"))
        self.solution = None


class ClassMoments(ClassMeans):
    """Also the sum of every feature vector's product with itself."""

    def __init__(self, width: int, device: torch.device, precision: torch.dtype) -> None:
        super().__init__(width, device)
        self.products = torch.zeros(width, width, dtype=precision, device=device)

    def add(self, features: Tensor, rows: Tensor) -> None:
        super().add(features, rows)
        self.products.addmm_(features.T.to(self.products), features.to(self.products))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"products": self.products}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.products.copy_(state["products"])


def solve(matrix: Tensor, ridge: Tensor, targets: Tensor) -> Tensor:
    """(matrix + ridge I)^-1 targets, for a positive semi-definite matrix, which is left as it is."""
    steadied = matrix.clone()
    steadied.diagonal().add_(ridge + 1e-9)
    return torch.cholesky_solve(targets.to(matrix), torch.linalg.cholesky_ex(steadied).L)
