"""What travels with a network's weights: its preprocessing and its classes."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from stream_adapters.errors import AdapterError

Size = tuple[int, int]
Channels = tuple[float, float, float]

ATTRIBUTE = "stream_engine_card"
MAX_SIDE = 4096
STORED = ("size", "mean", "std", "crop_fraction", "interpolation", "class_names", "threshold")


@dataclass(frozen=True, kw_only=True)
class Card:
    """`mean` and `std` apply to RGB in [0, 1]. `aliases` are other names for classes, such as WordNet ids."""

    size: Size | None = None
    mean: Channels | None = None
    std: Channels | None = None
    crop_fraction: float | None = None
    interpolation: str = "bilinear"
    class_names: tuple[str, ...] | None = None
    aliases: Mapping[str, int] = field(default_factory=dict, repr=False)
    threshold: float | None = None
    parts: Mapping[str, Tensor] = field(default_factory=dict, repr=False, compare=False)
    """What a base stage has trained beside the network, for a few-shot method."""

    def override(self, **given: Any) -> "Card":
        """A card with each value that is not None checked and put in."""
        values = {key: value for key, value in given.items() if value is not None}
        if "size" in values:
            values["size"] = _size(values["size"])
        for key in values.keys() & {"mean", "std"}:
            values[key] = _channels(key, values[key])
        if "class_names" in values:
            values["class_names"] = _names(values["class_names"])
            if values["class_names"] != self.class_names:
                values.setdefault("aliases", {})
        if not 0 < values.get("threshold", 0.5) < 1:
            raise AdapterError(f"The threshold must lie between 0 and 1, not {values['threshold']}.")
        return replace(self, **values)

    def to_json(self) -> str:
        return json.dumps({key: getattr(self, key) for key in STORED})


def card_of(net: nn.Module) -> Card:
    """The card that `load_model` attached. Any other timm network has at least its mean and deviation."""
    config = getattr(net, "pretrained_cfg", {})
    return getattr(net, ATTRIBUTE, None) or Card().override(mean=config.get("mean"), std=config.get("std"))


def _size(value: int | Sequence[int]) -> Size:
    sides = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(sides) != 2 or not all(isinstance(side, int) and 1 <= side <= MAX_SIDE for side in sides):
        raise AdapterError(
            f"The size must be a side or (height, width), from 1 to {MAX_SIDE}, not {value!r}."
        )
    return sides[0], sides[1]


def _channels(key: str, value: Any) -> Channels:
    if hasattr(value, "flatten"):  # an array or a tensor
        value = value.flatten().tolist()
    values = [float(item) for item in (value if isinstance(value, Sequence) else [value])]
    values *= 3 if len(values) == 1 else 1
    if len(values) != 3 or not all(math.isfinite(item) and (item > 0 or key == "mean") for item in values):
        raise AdapterError(f"The {key} must be one number or three (R, G, B), and no std 0, not {value!r}.")
    if key == "mean" and max(values) > 1:
        raise AdapterError(f"The mean {value!r} is for pixels from 0 to 255. Divide mean and std by 255.")
    return values[0], values[1], values[2]


def _names(value: Sequence[str]) -> tuple[str, ...]:
    names = tuple(map(str, value))
    if isinstance(value, str) or len(names) < 2 or not all(names):
        raise AdapterError(f"Name every class, in order; a single logit has two classes. Got {value!r}.")
    return names
