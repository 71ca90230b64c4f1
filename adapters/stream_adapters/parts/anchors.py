"""Ways to tie one set of weights to another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def move_toward(weights: Sequence[Tensor], targets: Sequence[Tensor], rate: float) -> None:
    """One step of a moving average: of a teacher toward its student, or a student toward the source."""
    torch._foreach_lerp_(list(weights), list(targets), rate)


@torch.no_grad()
def restore_randomly(
    weights: Sequence[Tensor], sources: Sequence[Tensor], rate: float, generator: torch.Generator
) -> None:
    """Return each scalar to its source value with probability `rate`."""
    for weight, source in zip(weights, sources, strict=True):
        chosen = torch.rand(weight.shape, generator=generator, device=weight.device) < rate
        torch.where(chosen, source, weight, out=weight)


class ElasticAnchor:
    """EwC (Kirkpatrick et al., 2017): a penalty sum(importance * (weight - anchor)^2) after the first task.

    A task's importance is the mean square of the gradients that training took anyway, so estimating it makes
    no pass and moves nothing. It is scaled to a mean of 1, and averaged over the tasks.
    """

    def __init__(self, weights: Sequence[Tensor], strength: float) -> None:
        self._weights, self._strength = [weight.detach() for weight in weights], strength
        self.anchors = [weight.clone() for weight in self._weights]
        self.importances = [torch.zeros_like(weight) for weight in self._weights]
        self.squares = [torch.zeros_like(weight) for weight in self._weights]
        self.tasks = 0

    def pull(self, gradients: Sequence[Tensor]) -> None:
        """Count the task's gradients toward its importance, then add the penalty's gradient to them."""
        gradients = list(gradients[: len(self._weights)])
        torch._foreach_addcmul_(self.squares, gradients, gradients)
        if self.tasks:
            drift = torch._foreach_sub(self._weights, self.anchors)
            torch._foreach_addcmul_(gradients, self.importances, drift, 2 * self._strength)

    def consolidate(self) -> None:
        total = float(torch.stack(torch._foreach_norm(self.squares, 1)).sum())
        if total > 1e-20:
            self.tasks += 1
            torch._foreach_mul_(self.squares, sum(map(torch.numel, self.squares)) / total)
            move_toward(self.importances, self.squares, 1 / self.tasks)
            move_toward(self.anchors, self._weights, 1)
            torch._foreach_zero_(self.squares)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("anchors", "importances", "squares", "tasks")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("anchors", "importances", "squares"):
            for own, saved in zip(getattr(self, name), state[name], strict=True):
                own.copy_(saved)
        self.tasks = state["tasks"]
