"""Labels as users give them, and as learners get them."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from stream_adapters.errors import AdapterError

Label = int | str
Labels = Sequence[Label | None] | Tensor | np.ndarray[Any, Any]


def check_count(labels: Labels, images: int) -> None:
    if isinstance(labels, str):
        raise AdapterError(f"Give a list with one label for each image, not the text {labels!r}.")
    if len(labels) != images:
        raise AdapterError(f"There are {len(labels)} labels for {images} images. Give one each.")


def read_labels(labels: Labels, class_names: Sequence[str]) -> list[Label | None]:
    """The name of one of the model's classes becomes its id. None, -1 and empty text mean no label."""
    ids = {name: index for index, name in enumerate(class_names)}

    def read(label: object) -> Label | None:
        if label is None or isinstance(label, str):
            return ids.get(label, str(label)) if label else None
        if isinstance(label, numbers.Integral) and int(label) >= -1:
            return None if label == -1 else int(label)
        raise AdapterError(f"A label is a name or an id from 0, or None or -1 for no label, not {label!r}.")

    return [read(label) for label in (labels.tolist() if isinstance(labels, Tensor | np.ndarray) else labels)]
