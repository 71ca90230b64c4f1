"""Finding and reading the image and label columns of Arrow data."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from stream_sources.errors import SourceError
from stream_sources.images import Image, Stored, as_rgb
from stream_sources.source import Frame

ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Columns:
    """The user's choice of columns. Images and labels are otherwise found by name or type."""

    image: str | None = None
    label: str | None = None
    domain: str | None = None


class Layout:
    """How one schema's rows become frames. Paths in a Hugging Face struct must lie inside `folder`."""

    def __init__(self, schema: pa.Schema, columns: Columns, folder: Path | None = None) -> None:
        self._folder = folder
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features", {})
        image = _choose(schema, "image", columns.image, lambda field: _holds_images(field.type))
        if image is None:
            raise SourceError(
                f"None of the columns ({', '.join(schema.names)}) holds images as encoded bytes, "
                "structs of bytes and path, or fixed-shape uint8 tensors."
            )
        self.image = image
        self.label = _choose(
            schema, "label", columns.label, lambda field: "names" in features.get(field.name, {})
        )
        self.label_names: list[str] | None = features.get(self.label, {}).get("names")
        self.domain = columns.domain and _choose(schema, "domain", columns.domain, lambda _: False)
        self._domain_names: list[str] | None = features.get(self.domain, {}).get("names")
        if not _holds_images(kind := schema.field(image).type):
            raise SourceError(
                f"The column {image!r} holds {kind}. Images must be encoded bytes, structs of bytes and "
                "path, or fixed-shape uint8 tensors."
            )

    @property
    def names(self) -> list[str]:
        return [name for name in (self.image, self.label, self.domain) if name]

    def frames(self, batch: pa.RecordBatch) -> Iterator[Frame]:
        for start in range(0, len(batch), ROWS_AT_ONCE):
            yield from self._frames(batch.slice(start, ROWS_AT_ONCE))

    def _frames(self, batch: pa.RecordBatch) -> Iterator[Frame]:
        labels, domains = (
            batch[name].to_pylist() if name else [None] * len(batch) for name in (self.label, self.domain)
        )
        for (image, path), label, domain in zip(
            self._images(batch[self.image]), labels, domains, strict=True
        ):
            if domain is not None:
                domain = self._domain_names[domain] if self._domain_names else str(domain).strip()
            yield labelled(Frame(image, path=path, domain=domain or None), label, self.label_names)

    def _images(self, column: pa.Array) -> Iterator[tuple[Image | Stored, str | None]]:
        if isinstance(column.type, pa.FixedShapeTensorType):
            yield from ((image, None) for image in _tensors(column))
        elif pa.types.is_struct(column.type):
            for cell in column.to_pylist():
                data, path = (cell or {}).get("bytes"), (cell or {}).get("path")
                yield (self._beside(path) if data is None and path else data or b""), path
        else:
            yield from ((data or b"", None) for data in column.to_pylist())

    def _beside(self, path: str) -> Stored:
        if self._folder is not None and (file := (self._folder / path).resolve()).is_relative_to(
            self._folder
        ):
            return file
        return partial(_refuse, "the row has no bytes, and its path is not inside the data file's folder")


def labelled(frame: Frame, label: Any, names: list[str] | None = None) -> Frame:
    """Put a label on a frame: a name, a class id, or an index into the data's own `names`."""
    if isinstance(label, str):
        frame.label_name = label if label.strip() else None
    elif isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        frame.label = int(label)
        if names is not None and frame.label != -1:
            if not 0 <= frame.label < len(names):
                raise SourceError(f"The label {label} has no name among the data's {len(names)} classes.")
            frame.label_name = names[frame.label]
    elif label is not None and label == label:  # pandas stores a missing integer as NaN
        raise SourceError(f"A label must be a class id or a name, not {label!r}.")
    return frame


def _choose(schema: pa.Schema, role: str, chosen: str | None, fits: Callable[[pa.Field], bool]) -> str | None:
    if chosen is not None:
        if chosen not in schema.names:
            raise SourceError(
                f"There is no {role} column {chosen!r}. The columns: {', '.join(schema.names)}."
            )
        return chosen
    found: list[str] = [name for name in schema.names if name.lower() in (role, f"{role}s")]
    found = found or [field.name for field in schema if fits(field)]
    if len(found) > 1:
        raise SourceError(
            f"Any of {', '.join(found)} could be the {role} column. Choose with --{role}-column."
        )
    return found[0] if found else None


def _holds_images(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.FixedShapeTensorType):
        return kind.value_type in (pa.uint8(), pa.uint16())
    if pa.types.is_struct(kind):
        return "bytes" in kind.names
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)


def _tensors(column: pa.Array) -> Iterator[Image | Stored]:
    kind = column.type
    axes = [name[:1].upper() for name in kind.dim_names or ()]  # names and shape are in stored order
    order = list(kind.permutation or range(len(kind.shape)))
    # pyarrow and the format's text read these two in opposite senses. They only move the channels.
    if order in ([1, 2, 0], [2, 0, 1]):
        order = [0, 1, 2]
    channels_first = axes[order[0]] == "C" if "C" in axes else None
    rows = iter(column.storage.flatten().to_numpy().reshape(-1, *kind.shape))  # flatten() skips null rows
    for present in column.is_valid().to_pylist():
        yield as_rgb(next(rows).transpose(order), channels_first) if present else b""


def _refuse(reason: str) -> Image:
    raise SourceError(reason)
