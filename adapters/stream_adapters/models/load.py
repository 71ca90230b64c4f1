"""Networks by name, each with the card that belongs to its weights."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from stream_adapters.errors import AdapterError, nearest
from stream_adapters.models.card import ATTRIBUTE, Card, Size, card_of
from stream_adapters.models.cifar_resnet import CIFAR10_CLASSES, DEPTHS, CifarResNet
from stream_adapters.models.classifier import head_of
from stream_adapters.models.imagenet import imagenet_classes
from stream_adapters.models.weights import Weights, read_weights
from stream_adapters.user_code import import_object, names_a_file


def load_model(
    name: str,
    weights: str | os.PathLike[str] | None = None,
    *,
    size: int | Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    class_names: Sequence[str] | None = None,
    threshold: float | None = None,
) -> nn.Module:
    """Load a timm name, `torchvision:NAME`, `cifar-resnet20` or `path/to/file.py:factory`.

    The result is the plain network in evaluation mode. It carries its size, mean, deviation and class
    names for `adapt` and `run`; the keyword arguments override them.
    """
    file = None if weights is None else read_weights(Path(weights).expanduser())
    given = {"size": size, "mean": mean, "std": std, "class_names": class_names, "threshold": threshold}
    values = dict(file.card_values if file else {}) | {k: v for k, v in given.items() if v is not None}
    input_size = Card().override(**values).size  # refuses bad values before any download
    if names_a_file(name):
        net, card = _from_factory(name, file)
    elif name.startswith("torchvision:"):
        net, card = _from_torchvision(name, file)
    elif name in DEPTHS:
        net, card = _cifar_resnet(name, file)
    else:
        net, card = _from_timm(name, file, input_size)
    setattr(net, ATTRIBUTE, card.override(**values))
    return net.eval()


def _cifar_resnet(name: str, file: Weights | None) -> tuple[nn.Module, Card]:
    if file is None:
        raise AdapterError(f"{name} has no weights of its own. Give a file with --weights.")
    net = _fitted(partial(CifarResNet, DEPTHS[name]), file, name)
    names = CIFAR10_CLASSES if _outputs(net) == 10 else None
    return net, Card(size=(32, 32), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), class_names=names)


def _from_factory(name: str, file: Weights | None) -> tuple[nn.Module, Card]:
    factory = import_object(name)
    try:
        net = factory()
    except Exception as error:
        raise AdapterError(f"Calling {name} with no arguments raised {error!r}.") from error
    if not isinstance(net, nn.Module):
        raise AdapterError(f"{name} must return a torch.nn.Module, not {type(net).__name__}.")
    if file:
        file.load_into(net, name)
    from_timm = hasattr(net, "pretrained_cfg") and not hasattr(net, ATTRIBUTE)
    return net, _timm_card(net) if from_timm else card_of(net)


def _from_torchvision(name: str, file: Weights | None) -> tuple[nn.Module, Card]:
    from torchvision import models

    architecture, _, tag = name.removeprefix("torchvision:").partition(".")
    if architecture not in (known := models.list_models(models)):
        raise AdapterError(f"torchvision has no classifier {architecture!r}.{nearest(architecture, known)}")
    published = models.get_model_weights(architecture).__members__
    if (chosen := published.get(tag.upper() or "DEFAULT")) is None:
        raise AdapterError(f"{architecture} has no weights {tag!r}. It has: {', '.join(published)}.")
    build = partial(models.get_model, architecture)
    net = _fitted(build, file, name) if file else _downloaded(partial(build, weights=chosen), name)
    preset = chosen.transforms()
    return net, Card().override(
        size=preset.crop_size[0],
        mean=preset.mean,
        std=preset.std,
        crop_fraction=preset.crop_size[0] / preset.resize_size[0],
        interpolation=preset.interpolation.value,
        **(imagenet_classes() if _outputs(net) == 1000 else {}),
    )


def _from_timm(name: str, file: Weights | None, size: Size | None) -> tuple[nn.Module, Card]:
    from timm import models

    architecture, _, tag = name.partition(".")
    tagged = models.list_pretrained()
    if not models.is_model(architecture) or (tag and name not in tagged):
        known = tagged if tag else [*models.list_models(), *DEPTHS]
        raise AdapterError(
            f"Unknown model {name!r}.{nearest(name, known)} "
            "Give a timm name, torchvision:NAME, cifar-resnet20 or path/to/file.py:factory."
        )
    config = models.get_pretrained_cfg(name)
    resized: dict[str, Any] = {"img_size": size} if size and config and config.fixed_input_size else {}
    build = partial(models.create_model, name, **resized)
    net = _fitted(build, file, name) if file else _downloaded(partial(build, pretrained=True), name)
    return net, _timm_card(net)


def _timm_card(net: Any) -> Card:
    config = net.pretrained_cfg
    return card_of(net).override(
        size=config["input_size"][1:],
        crop_fraction=None if config.get("crop_mode") == "squash" else config.get("crop_pct"),
        interpolation=config.get("interpolation"),
        **(imagenet_classes() if net.num_classes == 1000 else {}),
    )


def _downloaded(build: Callable[[], nn.Module], name: str) -> nn.Module:
    try:
        return build()
    except Exception as error:  # each hub client has its own errors
        reason = str(error).partition("\n")[0]
        raise AdapterError(f"Could not get the weights of {name}: {reason} (or give --weights).") from error


def _fitted(build: Callable[..., nn.Module], file: Weights, name: str) -> nn.Module:
    """The network with as many outputs as the file's head has, and the file's weights."""
    net = build()
    key = f"{head_of(net)}.weight"
    head = file.named_for(net).get(key)
    if head is not None and head.ndim > 1 and len(head) != _outputs(net):
        net = build(num_classes=len(head))
    file.load_into(net, name)
    return net


def _outputs(net: nn.Module) -> int:
    return len(net.get_parameter(f"{head_of(net)}.weight"))
