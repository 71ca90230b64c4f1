"""Normalisation by any function of moments, in few passes over the activations and few small operations.

A layer takes moments, does its own arithmetic on [N, C] tensors, and calls `normalise`. Autograd sees only
that small arithmetic, and not even that if the layer gives an `Influence`.
A compiler is given the plain formulas, with sums taken image by image, which it fuses best.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

_SPACE = (2, 3)
_CACHE_LINE = 16  # float32 values


class Influence(NamedTuple):
    """Stands in for the gradient of moments that all images share.

    Moving an image's values x by dx moves the mean by share * mean(dx), and the variance by
    2 * share * mean((x - centre) * dx).
    """

    share: Tensor | float  # [N, 1], or the same for each
    centre: Tensor  # [N, C], or [1, C] for all


def instance_moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` to hand to `normalise`, then the mean and biased variance of each image and channel."""
    if x.requires_grad and not is_compiling():
        return _Moments.apply(x)  # type: ignore[no-any-return]
    return x, *_moments(x)


def batch_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and biased variance of each channel, without a gradient."""
    x = x.detach()
    if is_compiling() or not x.is_cpu or x.stride(1) != 1:
        return pooled(*_moments(x))
    # Each column of the images is summed on its own, which is faster and rounds less.
    columns = x.permute(0, 2, 3, 1).reshape(-1, x.shape[3] * x.shape[1])
    mean, var = torch.batch_norm_update_stats(columns, None, None, 0)
    return pooled(mean.view(x.shape[3], -1), var.view(x.shape[3], -1))


def pooled(mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and biased variance of a whole batch, from those of its images along the first dimension."""
    centre = mean.mean(0)
    gap = mean - centre
    return centre, torch.addcmul(var, gap, gap).mean(0)


def scale_shift(x: Tensor, scale: Tensor, shift: Tensor, overwrite: bool = False) -> Tensor:
    """x * scale + shift, for coefficients of shape [C] or [N, C]. With `overwrite`, x may be lost.

    Call it only where no gradient is taken, or under a compiler.
    """
    scale, shift = scale.view(-1, x.shape[1], 1, 1), shift.view(-1, x.shape[1], 1, 1)
    if is_compiling():
        return x * scale + shift
    return torch.addcmul(shift, x, scale, out=x if overwrite else torch.empty_like(x))


def normalise(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    influence: Influence | None,
    overwrite: bool,
) -> Tensor:
    """Normalise by moments that are [C] or [N, C]. Without an `influence`, gradients reach them too."""
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        if influence is not None:
            return _Shared.apply(x, mean, var, weight, bias, eps, *influence)  # type: ignore[no-any-return]
        if not is_compiling():
            return _Own.apply(x, mean, var, weight, bias, eps)  # type: ignore[no-any-return]
    return _normalised(x, mean, var, weight, bias, eps, overwrite)[0]


def _normalised(
    x: Tensor, mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor, eps: float, overwrite: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, one over the standard deviation, and that times the weight."""
    unit = (var + eps).rsqrt_()
    scale = weight * unit
    return scale_shift(x, scale, torch.addcmul(bias, mean, scale, value=-1), overwrite), unit, scale


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    # Plain sums are ten times faster than torch.var_mean on channels-last activations.
    mean = x.mean(_SPACE)
    if is_compiling():
        square = (x * x).mean(_SPACE)
    else:  # a norm writes no squares to memory
        square = torch.linalg.vector_norm(x, dim=_SPACE).square_().div_(x.shape[2] * x.shape[3])
    return mean, square.addcmul_(mean, mean, value=-1).relu_()


class _Moments(torch.autograd.Function):
    """Passes x through, so that both of its gradients meet here and are summed in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, var = _moments(x)
        ctx.save_for_backward(x, mean)
        return x.view_as(x), mean, var

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        through, by_mean, by_var = grads
        area, shape = x.shape[2] * x.shape[3], (*mean.shape, 1, 1)
        through.addcmul_(x, by_var.reshape(shape), value=2 / area)
        return through.add_(torch.addcmul(by_mean, mean, by_var, value=-2).view(shape), alpha=1 / area)


class _Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, *rest: Any) -> Tensor:
        y, unit, scale = _normalised(x, mean, *rest)
        ctx.save_for_backward(x, mean, unit, scale)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Autograd sums each result over the images, if its input had no such dimension."""
        x, mean, unit, scale = ctx.saved_tensors
        (grad,) = grads
        buffer = x * grad  # x first: the result takes its layout
        by_bias = grad.sum(_SPACE)
        by_weight = buffer.sum(_SPACE).addcmul_(mean, by_bias, value=-1).mul_(unit)
        by_x = None
        if ctx.needs_input_grad[0]:
            by_x = torch.mul(grad, scale.view(-1, x.shape[1], 1, 1), out=buffer)
        return (
            by_x,
            (by_bias * scale).neg_(),
            (by_weight * scale).mul_(unit).mul_(-0.5),
            by_weight,
            by_bias,
            None,
        )


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mean: Tensor,
        var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        share: Tensor | float,
        centre: Tensor,
    ) -> Tensor:
        y, unit, scale = _normalised(x, mean, var, weight, bias, eps)
        ctx.save_for_backward(x, mean, unit, scale, scale * (share / -(x.shape[2] * x.shape[3])), centre)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, unit, scale, pull, centre = ctx.saved_tensors
        (grad,) = grads
        by_x, (by_weight, by_bias) = None, _affine_gradients(grad, x, mean, unit)
        if ctx.needs_input_grad[0]:
            slope = by_weight * unit
            by_x = scale_shift(x, pull * slope, pull * torch.addcmul(by_bias, slope, centre, value=-1))
            by_x.addcmul_(grad, scale.view(-1, 1, 1))
        return by_x, None, None, by_weight, by_bias, None, None, None


def _affine_gradients(grad: Tensor, x: Tensor, mean: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
    # The kernel below is slow where its threads' sums share a cache line.
    if is_compiling() or not x.is_cpu or x.shape[1] % _CACHE_LINE:
        return (x - mean.view(-1, 1, 1)).mul_(grad).sum(_SPACE).sum(0) * unit, grad.sum(_SPACE).sum(0)
    _, by_weight, by_bias = torch.ops.aten.native_batch_norm_backward.default(
        grad, x, unit, None, None, mean, unit, True, 0.0, (False, True, True)
    )
    return by_weight, by_bias
