"""Passes through torch.compile, which fuses their kernels."""

import functools
import logging
import threading
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

MOST_GRAPHS = 64  # Kinds of pass that one process compiles. After that it runs eagerly.
_HOOK_KEY = -1  # The compiler tells hooks apart by their keys, and torch gives each registration a new one.

_heard: list[tuple[nn.Module, Tensor]] = []
_lock = threading.Lock()
_refused: set[tuple[type[nn.Module], ...]] = set()  # networks, by their layers' types


def run(net: nn.Module, x: Tensor, taps: Collection[str]) -> tuple[Any, dict[str, list[Tensor]]]:
    """The network's output, and the inputs of the layers named in `taps`."""
    layers = {name: net.get_submodule(name) for name in taps}
    with _lock:
        for layer in layers.values():
            layer._forward_pre_hooks[_HOOK_KEY] = _hear
        try:
            output = _compiled_or_eager(net, x)
            inputs = {name: [x for by, x in _heard if by is layers[name]] for name in taps}
        finally:
            _heard.clear()
            for layer in layers.values():
                del layer._forward_pre_hooks[_HOOK_KEY]
    return output, inputs


def _hear(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    _heard.append((layer, inputs[0]))


def forward(net: nn.Module, x: Tensor) -> Any:
    """An eager pass. A Hugging Face model wraps its logits."""
    output = net(x)
    return getattr(output, "logits", output)


@functools.cache
def _compiled() -> Callable[[nn.Module, Tensor], Any]:
    # A pass that is compiled in pieces is slower than an eager one.
    whole = torch.compile(forward, fullgraph=True, options={"size_asserts": False})
    settings = torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS, skip_nnmodule_hook_guards=False)
    return settings(whole)  # type: ignore[no-any-return]


def _compiled_or_eager(net: nn.Module, x: Tensor) -> Any:
    if _refused and tuple(map(type, net.modules())) in _refused:
        return forward(net, x)
    try:
        return _compiled()(net, x)
    except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
        reason = str(error).strip().partition("\n")[0]
    output = forward(net, x)  # if this fails too, the compiler was not at fault
    _refused.add(tuple(map(type, net.modules())))
    logging.getLogger("stream_engine").warning("%s runs without compiling: %s", type(net).__name__, reason)
    return output
