"""Small pieces of state that belong to no larger part, and walks over any state."""

import copy
import math
from collections.abc import Iterator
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


def copy_state(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: copy_state(value) for key, value in state.items()}
    if isinstance(state, list):
        return list(map(copy_state, state))
    return state.detach().clone() if isinstance(state, Tensor) else copy.deepcopy(state)


@torch.no_grad()
def all_finite(state: Any) -> bool:
    """Whether every floating-point value in a nested state is finite. Each device is waited for once."""
    tensors: dict[torch.device, list[Tensor]] = {}
    for value in _leaves(state):
        if isinstance(value, float) and not math.isfinite(value):
            return False
        if isinstance(value, Tensor) and value.is_floating_point():
            tensors.setdefault(value.device, []).append(value)
    return all(torch.stack(torch._foreach_norm(group)).isfinite().all() for group in tensors.values())


def _leaves(state: Any) -> Iterator[Any]:
    if isinstance(state, dict | list | tuple):
        for value in state.values() if isinstance(state, dict) else state:
            yield from _leaves(value)
    else:
        yield state
