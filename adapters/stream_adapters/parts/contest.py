"""Label-free evidence on whether an adapted model is doing better than the frozen one."""

import math

import torch
from torch import Tensor, nn


def margin(logits: Tensor) -> Tensor:
    """How far each frame's best logit leads its second."""
    best, second = logits.topk(2).values.unbind(1)
    return best - second


class Recent(nn.Module):
    """The mean of per-frame values over about the last `memory` frames, whatever the batch size."""

    mean: Tensor
    weight: Tensor

    def __init__(self, width: int, memory: float, device: torch.device) -> None:
        super().__init__()
        self.memory = memory
        self.register_buffer("mean", torch.zeros(width, device=device))
        self.register_buffer("weight", torch.zeros((), device=device))

    def including(self, values: Tensor, frames: Tensor | float | None = None) -> Tensor:
        """What the mean would be with these rows, which may be a sample of `frames`. Changes nothing."""
        return self._blend(values, frames)[0]

    def add(self, values: Tensor, frames: Tensor | float | None = None) -> None:
        torch._foreach_copy_([self.mean, self.weight], list(self._blend(values, frames)))

    def filled(self, frames: int = 0) -> float:
        """From 0 to 1: how much of the memory has been used, with this many frames more."""
        return 1 - (1 - float(self.weight)) * math.exp(-frames / self.memory)

    def clear(self) -> None:
        torch._foreach_zero_([self.mean, self.weight])

    def _blend(self, values: Tensor, frames: Tensor | float | None) -> tuple[Tensor, Tensor]:
        age = (len(values) if frames is None else frames) / -self.memory
        kept = age.exp() if isinstance(age, Tensor) else math.exp(age)
        rate = 1 - kept
        weight = self.weight * kept + rate
        return self.mean.lerp(values.mean(0), rate / weight), weight


def compare(frozen: Tensor, adapted: Tensor) -> Tensor:
    """Per frame: each model's margin, and whether they disagree. Average the rows for `verdict`."""
    differ = frozen.argmax(1) != adapted.argmax(1)
    return torch.stack([margin(frozen), margin(adapted), differ], 1).nan_to_num(0, 0, 0)


def movement(logits: Tensor, previous: Tensor | None) -> Tensor:
    """How far each row of logits is from the one before, apart from a common offset. Shape [..., N]."""
    steps = logits.diff(dim=-2, prepend=logits[..., :1, :] if previous is None else previous)
    return (steps - steps.mean(-1, keepdim=True)).square().sum(-1).sqrt().nan_to_num(0, 0, 0)


def log_ratio(adapted: Tensor, frozen: Tensor) -> Tensor:
    return ((adapted + 1e-4) / (frozen + 1e-4)).log()


def verdict(means: Tensor) -> tuple[Tensor, Tensor]:
    """The log of how many times surer the adapted model is, and the share of frames in dispute."""
    frozen, adapted, disputed = means
    return log_ratio(adapted, frozen), disputed
