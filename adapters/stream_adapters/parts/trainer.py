"""The one place where gradients are taken and applied."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stream_adapters.errors import AdapterError
from stream_adapters.models.classifier import Classifier
from stream_adapters.options import option
from stream_adapters.parts.anchors import ElasticAnchor
from stream_adapters.parts.values import Values, all_finite

Optimizer = Literal["adam", "sgd", "nesterov"]


def optimizer_option(default: Optimizer, imagenet: Optimizer | None = None) -> Optimizer:
    return option(default, "Adam, or SGD with plain or Nesterov momentum 0.9.", imagenet=imagenet)


def lr_option(default: float, imagenet: float | None = None) -> float:
    return option(default, "Learning rate.", imagenet=imagenet)


def _laid_out(tensor: Tensor, parameter: Tensor) -> Tensor:
    """The fused kernel walks memory, so a parameter, its gradient and its moments must have one layout."""
    return tensor if tensor.stride() == parameter.stride() else torch.empty_like(parameter).copy_(tensor)


class Trainer:
    """Optimises the parameters that a classifier owns."""

    def __init__(self, model: Classifier, optimizer: Optimizer, lr: float) -> None:
        self.parameters = model.parameters
        if not self.parameters:
            raise AdapterError("It trains normalisation layers' scales and shifts, and there are none.")
        fused = model.graphs.enabled or all(each.ndim == 1 and each.is_cpu for each in self.parameters)
        self._optimizer = (
            torch.optim.Adam(self.parameters, lr, foreach=not fused, fused=fused)
            if optimizer == "adam"
            else torch.optim.SGD(
                self.parameters, lr, momentum=0.9, nesterov=optimizer == "nesterov", foreach=True
            )
        )

    def gradients(self, loss: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss, self.parameters, materialize_grads=True)

    def apply(self, gradients: tuple[Tensor, ...]) -> None:
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = _laid_out(gradient, parameter)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def step(self, loss: Tensor) -> None:
        self.apply(self.gradients(loss))

    def state_dict(self) -> dict[str, Any]:
        return dict(self._optimizer.state_dict()["state"])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the moments and keep this trainer's own settings."""
        moments = {
            key: each | {"step": each["step"].cpu()} if "step" in each else each
            for key, each in state.items()
        }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": copy.deepcopy(moments)})
        for parameter, own in self._optimizer.state.items():
            own.update({name: _laid_out(each, parameter) for name, each in own.items() if each.ndim > 2})


class RelativeTrainer(Trainer):
    """Adam for a whole backbone and new `heads`, warming up over its first steps.

    Trained networks differ tenfold in the size of their weights, and BatchNorm hides that from everything but
    the optimiser. So each backbone tensor's rate is `lr` times its root mean square, to a power of two.
    """

    WARM_UP = 10  # steps
    LEAST_SIZE = 0.01

    def __init__(
        self,
        backbone: Sequence[nn.Parameter],
        lr: float,
        heads: Sequence[nn.Parameter],
        head_lr: float,
        fused: bool = False,
    ) -> None:
        self.parameters = [*backbone, *heads]
        groups: dict[float, list[nn.Parameter]] = {}
        for weight in backbone:
            size = max(weight.detach().square().mean().sqrt().item(), self.LEAST_SIZE)
            groups.setdefault(2.0 ** round(math.log2(size)), []).append(weight)
        self._rates = [*(lr * size for size in groups), head_lr]
        self._optimizer = torch.optim.Adam(
            [{"params": list(g)} for g in (*groups.values(), heads)], foreach=not fused, fused=fused
        )

    def apply(self, gradients: tuple[Tensor, ...]) -> None:
        steps = float(self._optimizer.state[self.parameters[0]].get("step", 0))
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * min(1, (steps + 1) / self.WARM_UP)
        super().apply(gradients)

    def descend(self, loss: Tensor, anchor: ElasticAnchor | None = None, log: Values | None = None) -> bool:
        """Take a step, unless the loss or a gradient is not finite. `log` follows the loss."""
        gradients = self.gradients(loss)
        if not all_finite([loss, gradients]):
            return False
        if anchor is not None:
            anchor.pull(gradients)
        self.apply(gradients)
        if log is not None:
            log.follow("loss", loss.detach())
        return True

    def grow(self) -> None:
        """Give the rows that a parameter has gained moments of their own."""
        for parameter, moments in self._optimizer.state.items():
            if parameter.ndim and (missing := len(parameter) - len(moments["exp_avg"])):
                mean, square = moments["exp_avg"], moments["exp_avg_sq"]
                # Adam has one step count for all rows, so a zero variance would make the first steps huge.
                moments["exp_avg"] = torch.cat([mean, mean.new_zeros(missing, *mean.shape[1:])])
                moments["exp_avg_sq"] = torch.cat([square, square.mean().expand(missing, *square.shape[1:])])
