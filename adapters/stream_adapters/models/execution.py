"""How a network's passes are run: eagerly, compiled or as CUDA graphs, in float32 or in mixed precision."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from stream_adapters.errors import AdapterError
from stream_adapters.models import compiled

Precision = Literal["float32", "bfloat16"]
Listener = Callable[[Tensor], None]
Listeners = Sequence[tuple[str, Listener]]


@dataclass(frozen=True)
class Execution:
    """`bfloat16` is for the network's products alone: weights, statistics and logits stay float32.

    With `graphs`, a GPU also gets pinned copies, fused Adam and CoTTA's views in few passes.
    """

    precision: str = "float32"
    compile: bool = False
    graphs: bool = False

    def __post_init__(self) -> None:
        if self.precision not in get_args(Precision):
            raise AdapterError(f"The precision must be float32 or bfloat16, not {self.precision!r}.")

    def check(self, device: torch.device) -> None:
        if self.precision == "bfloat16" and device.type == "cuda" and not torch.cuda.is_bf16_supported(False):
            raise AdapterError(f"{torch.cuda.get_device_name(device)} has no bfloat16. Use float32.")

    def run(self, net: nn.Module, x: Tensor, listeners: Listeners) -> Any:
        """The network's output. Each listener is given the input of the layer that it names."""
        mixed = self.precision == "bfloat16"
        if self.compile:
            with torch.autocast(x.device.type, torch.bfloat16, mixed):
                output, inputs = compiled.run(net, x, {name for name, _ in listeners})
            for name, listen in listeners:
                for each in inputs[name]:
                    listen(each.float())
            return output
        with ExitStack() as hooks, torch.autocast(x.device.type, torch.bfloat16) if mixed else nullcontext():
            for name, listen in listeners:
                layer = net.get_submodule(name)
                hooks.enter_context(layer.register_forward_pre_hook(partial(_tell, listen), prepend=True))
            return compiled.forward(net, x)


def _tell(listen: Listener, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    listen(inputs[0].float())
