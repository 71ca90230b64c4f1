"""A past version of a network, for the present one to stay predictable from."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from stream_adapters.models.classifier import Classifier
from stream_adapters.parts.anchors import move_toward


class Teacher:
    """A copy of a backbone's trained weights and of a `head` on its features. It starts equal to them."""

    def __init__(self, student: Classifier, head: nn.Module) -> None:
        self.model = student.clone(owns=student.owned_names, trains=False)
        self.head = copy.deepcopy(head).requires_grad_(False)
        self._own = [*self.model.parameters, *self.head.parameters()]
        self._students = [*student.parameters, *head.parameters()]

    @torch.no_grad()
    def features(self, images: Tensor) -> Tensor:
        return self.model.embed(images)

    def follow(self, rate: float) -> None:
        """One step of a moving average. A rate of 1 takes a snapshot."""
        move_toward(self._own, self._students, rate)

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "head": self.head.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.head.load_state_dict(state["head"])
