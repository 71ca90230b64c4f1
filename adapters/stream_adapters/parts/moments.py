"""Normalisation by any function of per-image moments, in few passes over the activations.

A layer calls `instance_moments`, does its own arithmetic on [N, C] tensors, and calls `scale_shift`.
Autograd sees only that small arithmetic; the large tensor is handled here.
"""

from typing import Any

import torch
from torch import Tensor

_SPACE = (2, 3)


def instance_moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` to hand to `scale_shift`, then the mean and biased variance of each image and channel."""
    x, mean, square = _Moments.apply(x) if x.requires_grad else _Moments.forward(x)
    return x, mean, torch.addcmul(square, mean, mean, value=-1).clamp_min(0)


def pooled(mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and biased variance of a whole batch, from those of its images."""
    centre = mean.mean(0)
    return centre, (var + (mean - centre).square()).mean(0)


def scale_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """x * scale + shift, for coefficients of shape [C] or [N, C]."""
    scale, shift = scale.expand(x.shape[:2]), shift.expand(x.shape[:2])
    learning = torch.is_grad_enabled() and (x.requires_grad or scale.requires_grad)
    result: Tensor = _ScaleShift.apply(x, scale, shift) if learning else _ScaleShift.forward(x, scale, shift)
    return result


class _Moments(torch.autograd.Function):
    """Passes x through, so that both of its gradients meet here and are summed in place."""

    @staticmethod
    def forward(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Plain sums are ten times faster than torch.var_mean on channels-last activations.
        return x.view_as(x), x.mean(_SPACE), (x * x).mean(_SPACE)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        through, mean, square = grads
        area = x.shape[2] * x.shape[3]
        return through.addcmul_(x, square[..., None, None], value=2 / area).add_(mean[..., None, None] / area)


class _ScaleShift(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return torch.addcmul(shift[..., None, None], x, scale[..., None, None], out=torch.empty_like(x))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, scale = ctx.saved_tensors
        (grad,) = grads
        buffer = x * grad  # x first: the result takes its layout
        by_scale = buffer.sum(_SPACE)
        by_x = torch.mul(grad, scale[..., None, None], out=buffer) if ctx.needs_input_grad[0] else None
        return by_x, by_scale, grad.sum(_SPACE)
