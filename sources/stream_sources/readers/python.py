"""Frames that a Python program hands over."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa

from stream_sources.errors import SourceError
from stream_sources.images import as_rgb, from_pillow
from stream_sources.readers.columns import Columns, Layout, labelled
from stream_sources.readers.listing import printable
from stream_sources.source import Frame, Reading, Source


class PythonItems(Source):
    """Record batches, tables, arrays, tensors, Pillow images, file contents, paths and (image, label) pairs.

    An array with four dimensions is a batch, and may be paired with one label for each of its images.
    """

    name, portable = "python", False

    def __init__(self, items: Any, columns: Columns) -> None:
        if isinstance(items, pa.Table | pa.RecordBatch | bytes) or hasattr(items, "ndim"):
            items = [items]
        elif not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
            raise SourceError(f"A source must be a path, a URL or an iterable of images, not {items!r}.")
        self._items, self._columns = items, columns

    @property
    def seekable(self) -> bool:
        """An iterator is used up, and a data loader may shuffle."""
        return hasattr(self._items, "__len__") and hasattr(self._items, "__getitem__")

    def frames(self, reading: Reading) -> Iterator[Frame]:
        for item in self._items:
            if isinstance(item, pa.Table | pa.RecordBatch):
                layout = Layout(item.schema, self._columns)
                for batch in item.to_batches() if isinstance(item, pa.Table) else [item]:
                    yield from layout.frames(batch)
            elif isinstance(item, dict):  # a row of a Hugging Face data set
                image, label = self._columns.image or "image", self._columns.label or "label"
                yield from _frames(item.get(image, item), item.get(label))
            else:
                yield from (
                    _frames(*item) if isinstance(item, tuple | list) and len(item) == 2 else _frames(item)
                )


def _frames(item: Any, label: Any = None) -> Iterator[Frame]:
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(item, Frame):
        yield item
    elif isinstance(item, bytes):
        yield labelled(Frame(item), label)
    elif isinstance(item, str | os.PathLike):
        yield labelled(Frame(Path(item), path=printable(item)), label)
    elif isinstance(item, PIL.Image.Image):
        yield labelled(Frame(from_pillow(item)), label)
    elif (array := np.asarray(item)).ndim != 4:
        yield labelled(Frame(as_rgb(array)), label)
    else:
        labels = [None] * len(array) if label is None else label
        if not isinstance(labels, list | tuple) or len(labels) != len(array):
            raise SourceError(f"A batch of {len(array)} images needs as many labels, not {label!r}.")
        for image, each in zip(array, labels, strict=True):
            yield labelled(Frame(as_rgb(image)), each)
