"""Nested tensors and plain values as bytes, without pickle: safetensors, with the nesting as JSON."""

import json
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

_TREE = "tree"


def encode(state: Any) -> bytes:
    tensors: dict[str, Tensor] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            # Axes are stored in memory order, since a layout can change the last digits of later sums.
            axes = sorted(range(value.ndim), key=lambda axis: -value.stride()[axis])
            stored = value.detach().permute(axes).to("cpu", memory_format=torch.contiguous_format, copy=True)
            tensors[name := str(len(tensors))] = stored
            return {"tensor": name, "axes": axes}
        if isinstance(value, dict):
            return {"dict": [[describe(key), describe(item)] for key, item in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": list(map(describe, value))}
        return list(map(describe, value)) if isinstance(value, list) else value

    tree = bytearray(json.dumps(describe(state)).encode())
    return safetensors.torch.save(tensors | {_TREE: torch.frombuffer(tree, dtype=torch.uint8)})


def decode(data: bytes) -> Any:
    """What `encode` was given, with its tensors on the CPU."""
    tensors = safetensors.torch.load(data)

    def build(node: dict[str, Any]) -> Any:
        if "tensor" in node:
            return tensors[node["tensor"]].permute([node["axes"].index(a) for a in range(len(node["axes"]))])
        return dict(node["dict"]) if "dict" in node else tuple(node["tuple"])

    return json.loads(tensors[_TREE].numpy().tobytes(), object_hook=build)
