"""From the sources that the user gave to named streams."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from stream_adapters import AdapterError
from stream_engine.errors import UsageError
from stream_engine.settings import RunSettings
from stream_sources import Region, Source, SourceError, open_source, open_sources
from stream_sources.readers.columns import Columns


@dataclass(frozen=True)
class Request:
    """A source as the user gave it, with the settings and the method's options that hold for it."""

    name: str | None
    source: object
    settings: RunSettings
    options: Mapping[str, object] = field(default_factory=dict)
    place: str | None = None
    """Where a fleet file asks for it."""


@contextmanager
def placed(request: Request) -> Iterator[None]:
    """Say where in its fleet file a mistake lies."""
    try:
        yield
    except (UsageError, AdapterError, SourceError) as error:
        if request.place is None:
            raise
        raise UsageError(f"{request.place}: {error}") from error


def listed(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, str | int) else list(value)


def regions(given: Any) -> dict[str, Region | None]:
    """By what each adds to its stream's name."""
    if not (items := listed(given)):
        return {"": None}
    if isinstance(given, Mapping):
        boxes = list(given.items())
    elif all(isinstance(item, int | float) for item in items):
        boxes = [("", items)]
    else:
        boxes = [item.rpartition("=")[::2] if isinstance(item, str) else ("", item) for item in items]
    found: dict[str, Region | None] = {}
    for number, (name, box) in enumerate(boxes, 1):
        if (suffix := f"/{name or number}" if name or len(boxes) > 1 else "") in found:
            raise UsageError(f"Two regions are named {name!r}. Give each its own name.")
        found[suffix] = Region.parse(box)
    return found


def named_sources(requests: Sequence[Request]) -> dict[str, tuple[Request, Source]]:
    def how(settings: RunSettings) -> dict[str, Any]:
        columns = Columns(settings.image_column, settings.label_column)
        return {"columns": columns, "watch": settings.watch, "labels": settings.labels}

    sources: dict[str, tuple[Request, Source]] = {}
    for request in requests:
        if request.name in sources:
            raise UsageError(f"Two streams are named {request.name!r}. Give each its own name.")
        if request.name is not None:
            with placed(request):
                sources[request.name] = request, open_source(request.source, **how(request.settings))
    if unnamed := [request for request in requests if request.name is None]:  # they have the same settings
        for source in open_sources([request.source for request in unnamed], **how(unnamed[0].settings)):
            choices = (f"{source.name}-{number}" if number > 1 else source.name for number in count(1))
            sources[next(name for name in choices if name not in sources)] = unnamed[0], source
    return sources
