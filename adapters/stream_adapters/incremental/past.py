"""The network as it was at the last boundary."""

from typing import Any

import torch
from torch import Tensor, nn

from stream_adapters.incremental.trained import linear_logits
from stream_adapters.models.classifier import Classifier
from stream_adapters.parts.teacher import Teacher


class Past(Teacher):
    """A teacher with a head of as many rows as there were."""

    def __init__(self, student: Classifier) -> None:
        super().__init__(student, nn.Identity())
        self.weight = torch.zeros(0, student.feature_size, device=student.device)

    def take(self, weight: Tensor) -> None:
        self.follow(1)
        self.weight = weight.detach().clone()

    def __call__(self, images: Tensor) -> Tensor:
        return linear_logits(self.features(images), self.weight)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"weight": self.weight}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.weight = state["weight"].to(self.weight, copy=True)
