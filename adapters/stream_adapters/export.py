"""Adapted weights that load without this package."""

import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from stream_adapters.errors import AdapterError
from stream_adapters.guard import Guard
from stream_adapters.learner import Learner, autograd
from stream_adapters.models.weights import METADATA_KEY


def check_export(learner: Learner[Any], path: Path) -> None:
    """Refuse a learner that has no model worth exporting, or a format that cannot hold it."""
    suffix = path.suffix.lower()
    if learner.adds_classes:
        raise AdapterError(
            f"The method {learner.name!r} keeps its added classes outside the network, so weights cannot "
            "hold them. Keep it with --state, or make a model with those classes with `stream-engine train`."
        )
    if not (learner.learner if isinstance(learner, Guard) else learner).exportable:
        raise AdapterError(
            f"The method {learner.name!r} changes no weight, so there is nothing to export. "
            "Choose one that changes them, such as tent, note or rotta."
        )
    if isinstance(learner, Guard) and learner.fallen_back:
        raise AdapterError(
            f"The guard finds {learner.name!r} worse than the frozen model on these frames, so its "
            "weights are not exported. Try another method, or turn the guard off."
        )
    if suffix not in (".safetensors", ".pt2"):
        raise AdapterError(f"Cannot export to {path}. The name must end in .safetensors or .pt2.")
    if suffix == ".safetensors" and not all(layer.standard for layer in learner.model.norms):
        raise AdapterError(
            f"The method {learner.name!r} has layers of its own, which weights alone cannot hold. "
            f"Export a torch.export program: {path.with_suffix('.pt2')}."
        )
    if suffix == ".pt2" and learner.model.card.size is None:
        raise AdapterError("A .pt2 program needs the input size. Give adapt() a size.")


def export(learner: Learner[Any], path: str | os.PathLike[str]) -> None:
    """Write the adapted network, which takes the same input and gives the same outputs as the original.

    A `.safetensors` file holds a state dict for the original architecture; a `.pt2` file is a
    `torch.export` program for any batch size. Either carries the preprocessing as JSON.
    """
    path = Path(path)
    check_export(learner, path)
    card = learner.model.card
    metadata = {METADATA_KEY: card.to_json()}
    with autograd(False):
        if path.suffix.lower() == ".safetensors":
            state, adapted = learner.source.net.state_dict(), learner.model.net.state_dict()
            tensors = {
                key: adapted.get(key, value).cpu().contiguous().clone() for key, value in state.items()
            }
            save_file(tensors, path, metadata)
        else:
            assert card.size is not None
            net = learner.model.plain_net().cpu()
            batch = {0: torch.export.Dim.AUTO}
            program = torch.export.export(net, (torch.zeros(2, 3, *card.size),), dynamic_shapes=(batch,))
            torch.export.save(program, path, extra_files=metadata)
