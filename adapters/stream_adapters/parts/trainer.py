"""The one place where gradients are taken and applied."""

import copy
from typing import Any, Literal

import torch
from torch import Tensor

from stream_adapters.errors import AdapterError
from stream_adapters.models.classifier import Classifier
from stream_adapters.options import option

Optimizer = Literal["adam", "sgd", "nesterov"]


def optimizer_option(default: Optimizer, imagenet: Optimizer | None = None) -> Optimizer:
    return option(default, "Adam, or SGD with plain or Nesterov momentum 0.9.", imagenet=imagenet)


def lr_option(default: float, imagenet: float | None = None) -> float:
    return option(default, "Learning rate.", imagenet=imagenet)


class Trainer:
    """Optimises the parameters that a classifier owns."""

    def __init__(self, model: Classifier, optimizer: Optimizer, lr: float) -> None:
        self.parameters = model.parameters
        if not self.parameters:
            raise AdapterError("It trains normalisation layers' scales and shifts, and there are none.")
        self._optimizer = (
            torch.optim.Adam(self.parameters, lr, foreach=True)
            if optimizer == "adam"
            else torch.optim.SGD(
                self.parameters, lr, momentum=0.9, nesterov=optimizer == "nesterov", foreach=True
            )
        )

    def gradients(self, loss: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss, self.parameters, materialize_grads=True)

    def apply(self, gradients: tuple[Tensor, ...]) -> None:
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        self._optimizer.step()
        self._optimizer.zero_grad()

    def step(self, loss: Tensor) -> None:
        self.apply(self.gradients(loss))

    def state_dict(self) -> dict[str, Any]:
        return dict(self._optimizer.state_dict()["state"])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the moments and keep this trainer's own settings."""
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": copy.deepcopy(state)})
