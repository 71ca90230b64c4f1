"""Takes the tensors out of nested lists, tuples and dataclasses, and puts others in their places."""

from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor

Outline = tuple[Any, ...] | None
"""Everything but the tensors, hashable. It takes a fraction of the time of torch's own pytrees."""


def flatten(value: Any) -> tuple[Outline, list[Tensor]]:
    tensors: list[Tensor] = []
    return _outline(value, tensors), tensors


def build(outline: Outline, tensors: Iterable[Tensor]) -> Any:
    return _built(outline, iter(tensors))


def _outline(value: Any, tensors: list[Tensor]) -> Outline:
    if isinstance(value, Tensor):
        tensors.append(value)
        return None
    if type(value) in (list, tuple):
        return type(value), (), tuple([_outline(each, tensors) for each in value])
    if is_dataclass(value):
        named = vars(value)
        return type(value), tuple(named), tuple([_outline(each, tensors) for each in named.values()])
    return None, (), value


def _built(outline: Any, tensors: Iterator[Tensor]) -> Any:
    if outline is None:
        return next(tensors)
    kind, names, content = outline
    if kind is None:
        return content
    parts = [next(tensors) if each is None else _built(each, tensors) for each in content]
    return kind(**dict(zip(names, parts, strict=True))) if names else kind(parts)
