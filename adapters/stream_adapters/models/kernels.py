"""Quicker convolutions and matrix products on a CPU.

torch multiplies matrices with MKL, which leaves AVX-512 unused on AMD processors, so a large product is made
a 1 x 1 convolution. Those are oneDNN's, which rearranges the weights on every call unless given them packed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEAST_ROWS, LEAST_PRODUCTS = 128, 2**22  # A smaller matrix product is not worth converting.
SMALL_IMAGE, SMALL_WEIGHT = 20480, 2**17  # values; the first is torch's own limit


class Packing:
    """A packed copy of a weight that streams share.

    Its layout suits one shape of input, the last to have come twice in a row. Answers do not depend on it.
    """

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._packed: tuple[object, Tensor] = None, weight
        self._last: object = None

    def __deepcopy__(self, _: object) -> "Packing":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Packing, (self._weight,)

    def serves(self, x: Tensor, weight: Tensor) -> bool:
        """A stream's own copy of the weight is not packed: it changes, and would take twice the memory."""
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return False
        return weight is self._weight and x.ndim == 4 and x.stride(1) == 1

    def convolve(self, x: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        """`geometry` is the padding, stride, dilation and groups."""
        ops, key, (packed_for, packed) = torch.ops.mkldnn, (x.shape, self._weight._version), self._packed
        if key != packed_for:
            packed = self._weight if self._weight.ndim == 4 else self._weight[:, :, None, None]
            if key == self._last:
                packed = ops._reorder_convolution_weight(packed, *geometry, x.shape)
                self._packed = key, packed
        self._last = key
        result: Tensor = ops._convolution_pointwise.default(x, packed, bias, *geometry, "none", [], "")
        return result


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, packing: Packing | None = None) -> Tensor:
    """As `F.linear`."""
    if not x.is_cpu or x.numel() < LEAST_ROWS * x.shape[-1] or x.numel() * weight.shape[0] < LEAST_PRODUCTS:
        return F.linear(x, weight, bias)
    pixels = x.contiguous().view(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    if packing is not None and packing.serves(pixels, weight):
        pixels = packing.convolve(pixels, bias, (0, 0), (1, 1), (1, 1), 1)
    else:  # the dilation changes nothing, but keeps a process of one thread from going back to MKL
        pixels = F.conv2d(pixels, weight[:, :, None, None], bias, dilation=2)
    return pixels.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class Linear(nn.Linear):
    packing: Packing

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, self.packing)


class Conv2d(nn.Conv2d):
    packing: Packing

    def forward(self, input: Tensor) -> Tensor:
        padded_with_zeros = self.padding_mode == "zeros" and not isinstance(self.padding, str)
        if padded_with_zeros and self.packing.serves(input, self.weight) and not self._is_small(input):
            return self.packing.convolve(
                input, self.bias, self.padding, self.stride, self.dilation, self.groups
            )
        return super().forward(input)

    def _is_small(self, x: Tensor) -> bool:
        """Whether torch has a kernel of its own for this, which is done before oneDNN has begun."""
        return (
            x.shape[0] == self.groups == 1
            and x.numel() <= SMALL_IMAGE
            and self.weight.numel() <= SMALL_WEIGHT
        )


_QUICK: dict[type, type] = {nn.Linear: Linear, Linear: Linear, nn.Conv2d: Conv2d, Conv2d: Conv2d}


def use_kernels(net: nn.Module) -> None:
    """Give torch's own layers these kernels, for the weights that they have now. Their hooks stay."""
    for layer in net.modules() if torch.backends.mkldnn.is_available() else ():
        if quick := _QUICK.get(type(layer)):
            layer.__class__, vars(layer)["packing"] = quick, Packing(layer.weight)  # type: ignore[arg-type]


def use_plain(net: nn.Module) -> None:
    for layer in net.modules():
        if isinstance(layer, Linear | Conv2d):
            layer.__class__ = type(layer).__bases__[0]
            del layer.packing
