"""A network's last block, and passes that put further rows through it."""

import torch
from torch import Tensor

from stream_adapters.errors import AdapterError
from stream_adapters.models.classifier import Classifier

LARGEST_SHARE = 0.8


def last_block(model: Classifier) -> str:
    """The largest module around the backbone's last weights that has at most 80% of its parameters."""
    sizes = {name: model.net.get_parameter(name).numel() for name in model.backbone_names()}
    if not (weights := [name for name in sizes if model.net.get_parameter(name).ndim > 1]):
        raise AdapterError("It trains the layers before the last, and there are none.")
    steps = weights[-1].split(".")[:-1]
    around = [".".join(steps[:depth]) for depth in range(1, len(steps) + 1)]
    most = LARGEST_SHARE * sum(sizes.values())
    return next(
        (block for block in around if sum(map(sizes.__getitem__, names_in(model, block))) <= most),
        ".".join(steps),
    )


def names_in(model: Classifier, block: str) -> list[str]:
    return [name for name in model.backbone_names() if name.startswith(f"{block}.")]


def embed_stacked(model: Classifier, images: Tensor) -> tuple[Tensor, ...]:
    """The features of a pass in which a hook has stacked further batches under the first: one for each."""
    head = model.net.get_submodule(model.head)
    with model.features() as found, head.register_forward_pre_hook(lambda _, x: x[0][: len(images)]):
        model(images)
    return torch.split(found[0], len(images))
