"""Reading weight files without running anything that is in them."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from stream_adapters.errors import AdapterError
from stream_adapters.models.card import STORED

METADATA_KEY = "stream_engine"
PARTS_PREFIX = f"{METADATA_KEY}."
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPER_PREFIXES = ("", "module.", "_orig_mod.", "model.")


@dataclass(frozen=True)
class Weights:
    path: Path
    tensors: Mapping[str, Tensor]
    card_values: Mapping[str, Any]

    def named_for(self, net: nn.Module) -> dict[str, Tensor]:
        """The tensors, less the prefix that DataParallel, torch.compile or a training wrapper added."""
        wanted = net.state_dict().keys()
        variants = [
            {k.removeprefix(prefix): v for k, v in self.tensors.items()} for prefix in _WRAPPER_PREFIXES
        ]
        return max(variants, key=lambda tensors: len(tensors.keys() & wanted))

    def load_into(self, net: nn.Module, model: str) -> None:
        given, wanted = self.named_for(net), net.state_dict()
        faults = {
            "missing": [k for k in wanted if k not in given and not k.endswith("num_batches_tracked")],
            "not in the model": [k for k in given if k not in wanted],
            "of another shape": [k for k in given if k in wanted and given[k].shape != wanted[k].shape],
            "not finite": [k for k, tensor in given.items() if not tensor.isfinite().all()],
        }
        if found := [f"{len(keys)} {fault} (such as {keys[0]})" for fault, keys in faults.items() if keys]:
            raise AdapterError(
                f"The weights in {self.path} do not fit {model}. Tensors: {'; '.join(found)}. "
                "Name the model that they were trained with."
            )
        net.load_state_dict(given, strict=False)


def read_weights(path: Path) -> Weights:
    if not path.is_file():
        raise AdapterError(f"The weights file {path} does not exist.")
    try:
        if path.suffix.lower() == ".safetensors":
            with safe_open(path, "pt") as file:
                stored = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
            extra = [key for key in tensors if key.startswith(PARTS_PREFIX)]
            parts = {key.removeprefix(PARTS_PREFIX): tensors.pop(key) for key in extra}
            return Weights(path, tensors, {key: stored.get(key) for key in STORED} | {"parts": parts})
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
        content = next((content[key] for key in _WRAPPER_KEYS if isinstance(content.get(key), dict)), content)
        return Weights(path, {k: v for k, v in content.items() if isinstance(v, Tensor)}, {})
    except Exception as error:  # a damaged pickle can raise anything
        raise AdapterError(
            f"{path} is damaged, or holds more than tensors, and is not safe to load. "
            "Save the weights as safetensors, or with torch.save(model.state_dict(), path)."
        ) from error
