"""Small pieces of state that belong to no larger part."""

from typing import Any

import torch
from torch import Tensor


class Values(dict[str, Any]):
    """Named tensors and plain values, for a learner to `keep`. Replace a tensor; never change it in place."""

    def __init__(self, device: torch.device, **values: Any) -> None:
        super().__init__(values)
        self._device = device

    def follow(self, name: str, value: Any, rate: float = 0.1) -> None:
        """One step of a moving average, which starts at its first value if it was None."""
        self[name] = value if self[name] is None else (1 - rate) * self[name] + rate * value

    def state_dict(self) -> dict[str, Any]:
        return dict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self:
            value = state[name]
            self[name] = value.to(self._device, copy=True) if isinstance(value, Tensor) else value
