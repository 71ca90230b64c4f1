"""Finds the BatchNorm layers that alone read a convolution's output, and folds them into its weights."""

import copy
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stream_adapters.models.compiled import forward
from stream_adapters.models.kernels import use_kernels
from stream_adapters.parts.norms import Norm, batch_norms, swap_norms

MOST_ERROR = 1e-4  # of the logits' norm


class Folding(NamedTuple):
    net: nn.Module
    """It keeps its first BatchNorm layer, whose input some learners read."""
    sole_readers: frozenset[str]


def try_folding(net: nn.Module, x: Tensor) -> Folding | None:
    """None if there is nothing to fold, if the network objects, or if its answer to `x` would change."""
    if not (norms := batch_norms(net)):
        return None
    with torch.inference_mode(False), torch.no_grad(), suppress(Exception):
        pairs = _find_pairs(net, x)
        twin = _folded(net, {norm: pairs[norm] for norm in pairs if norm != norms[0][0]})
        swap_norms(twin, Norm, pairs)
        expected = forward(net, x.clone())
        if (forward(twin, x.clone()) - expected).norm() <= MOST_ERROR * expected.norm():
            return Folding(twin, frozenset(pairs))
    return None


def _find_pairs(net: nn.Module, x: Tensor) -> dict[str, str]:
    """For each such layer's name, the convolution's. One pass's autograd graph shows who reads what."""
    names = {layer: name for name, layer in net.named_modules()}
    calls, makers, readers = Counter[nn.Module](), dict[Any, nn.Module](), dict[nn.Module, Any]()

    def made(conv: nn.Module, _: object, output: Tensor) -> None:
        calls[conv] += 1
        makers[output.grad_fn] = conv

    def read(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        calls[norm] += 1
        readers[norm] = inputs[0].grad_fn

    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        for layer in names:
            if isinstance(layer, nn.Conv2d) and "weight" in dict(layer.named_parameters(recurse=False)):
                stack.enter_context(layer.register_forward_hook(made))
        for _, layer in batch_norms(net):
            stack.enter_context(layer.register_forward_pre_hook(read))
        logits = forward(net, x.clone().requires_grad_().clone())
    uses = _uses(logits.grad_fn)
    return {
        names[norm]: names[makers[node]]
        for norm, node in readers.items()
        if node in makers and uses[node] == calls[norm] == calls[makers[node]] == 1
    }


def _folded(net: nn.Module, pairs: Mapping[str, str]) -> nn.Module:
    """A copy with the pairs folded. It shares every other tensor."""
    kept = [*net.parameters(), *net.buffers()]
    twin = copy.deepcopy(net, {id(each): each for each in kept})
    for norm_name, conv_name in pairs.items():
        norm: Any = twin.get_submodule(norm_name)
        conv: Any = twin.get_submodule(conv_name)
        conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        use_kernels(conv)
        twin.set_submodule(norm_name, nn.Sequential(*norm.children()))  # timm's fused activation
    return twin


def _uses(root: Any) -> Counter[Any]:
    uses, unvisited = Counter[Any](), [root] if root else []
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            uses[node] += 1
            if node is not None and uses[node] == 1:
                unvisited.append(node)
    return uses
