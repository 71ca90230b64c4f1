"""Small trainable modules, hooked into a copy of a frozen network. Each function returns their parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.errors import AdapterError
from stream_adapters.models.classifier import Classifier

TOKENS, BOTTLENECK, ADAPTER_SCALE = 5, 64, 0.1


def scales_and_shifts(model: Classifier, generator: torch.Generator) -> list[nn.Parameter]:
    """SSF: after every linear, convolutional and LayerNorm layer of the backbone. They start neutral."""

    def apply(pair: Tensor, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        # timm's LayerNorm2d is a LayerNorm whose channels come first.
        maps = isinstance(layer, nn.Conv2d) or output.shape[-1] != pair.shape[1]
        scale, shift = pair[..., None, None] if maps else pair
        return torch.addcmul(shift, output, 1 + scale)

    pairs = []
    for name, layer in model.net.named_modules():
        if (
            name != model.head
            and isinstance(layer, nn.Linear | nn.Conv2d | nn.LayerNorm)
            and layer.weight is not None
        ):
            pairs.append(nn.Parameter(layer.weight.new_zeros(2, len(layer.weight))))
            layer.register_forward_hook(partial(apply, pairs[-1]))
    if not pairs:
        raise AdapterError("It trains the layers before the last, and there are none.")
    return pairs


def adapters(model: Classifier, generator: torch.Generator) -> list[nn.Parameter]:
    """A bottleneck beside the MLP of each transformer block. It starts silent."""

    def apply(down: Tensor, up: Tensor, mlp: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + ADAPTER_SCALE * F.relu(inputs[0] @ down) @ up

    blocks, width = _transformer(model)
    made = []
    for block in blocks:
        down = nn.Parameter(
            (torch.randn(width, BOTTLENECK, generator=generator) / width**0.5).to(model.device)
        )
        made += [down, nn.Parameter(down.new_zeros(BOTTLENECK, width))]
        block.get_submodule("mlp").register_forward_hook(partial(apply, down, made[-1]))
    return made


def prompts(model: Classifier, generator: torch.Generator, *, deep: bool) -> list[nn.Parameter]:
    """Further tokens, at the input of the first block or of each. They are the same for every frame."""

    def append(tokens: Tensor, module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([inputs[0], tokens.expand(len(inputs[0]), -1, -1)], 1)

    blocks, width = _transformer(model)
    made = []
    for module in blocks if deep else [blocks]:
        made.append(nn.Parameter(0.02 * torch.randn(TOKENS, width, generator=generator).to(model.device)))
        module.register_forward_pre_hook(partial(append, made[-1]))
        module.register_forward_hook(lambda _, inputs, output: output[:, :-TOKENS])
    return made


def _transformer(model: Classifier) -> tuple[nn.Sequential, int]:
    blocks, width = getattr(model.net, "blocks", None), getattr(model.net, "embed_dim", None)
    if not (isinstance(blocks, nn.Sequential) and width and all(hasattr(block, "mlp") for block in blocks)):
        raise AdapterError("Prompts and adapters need a vision transformer from timm. Try variant=ssf.")
    return blocks, width


INSERTS: dict[str, Callable[[Classifier, torch.Generator], list[nn.Parameter]]] = {
    "ssf": scales_and_shifts,
    "adapter": adapters,
    "prompt": partial(prompts, deep=True),
    "shallow-prompt": partial(prompts, deep=False),
}
