"""Evens out the directions of an embedding, so that what all frames share does not decide their cosines."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MEMORY = 4096  # frames
PRIOR = 256  # The first frames count as if so many blank ones had come before.
# Whitening in full would leave a stream of one object with nothing but noise. So some of the mean stays, and
# directions with less variance than FLOOR times an even share are left alone.
CENTRING, FLOOR = 0.8, 1.0


class Whitening(nn.Module):
    """Works on unit features. `add` gathers their moments, and only `refit` changes the map."""

    weight: Tensor
    total: Tensor
    products: Tensor
    centre: Tensor
    factor: Tensor

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("weight", torch.tensor(float(PRIOR)))
        for name, shape in (("total", [width]), ("centre", [width]), ("products", [width, width])):
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("factor", torch.eye(width))
        self.to(device)

    def forward(self, features: Tensor) -> Tensor:
        centred = F.normalize(features) - self.centre
        return F.normalize(torch.linalg.solve_triangular(self.factor, centred, upper=True, left=False))

    def add(self, features: Tensor) -> None:
        unit, kept = F.normalize(features), (1 - 1 / MEMORY) ** len(features)
        self.weight.mul_(kept).add_(len(unit))
        self.total.mul_(kept).add_(unit.sum(0))
        self.products.addmm_(unit.T, unit, beta=kept)

    def refit(self) -> None:
        mean = self.total / self.weight
        covariance = torch.addr(self.products / self.weight, mean, mean, alpha=-1)
        covariance.diagonal().add_(FLOOR / len(mean))
        self.factor.copy_(torch.linalg.cholesky_ex(covariance, upper=True).L)
        self.centre = CENTRING * mean
