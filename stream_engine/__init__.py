"""Keeps a vision model adapted to live image streams, without labels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stream_adapters import AdapterError, Learner, Output, adapt, load_model
    from stream_adapters.export import export
    from stream_engine.api import run
    from stream_engine.errors import RunError, UsageError
    from stream_sources import SourceError

__all__ = [
    "AdapterError",
    "Learner",
    "Output",
    "RunError",
    "SourceError",
    "UsageError",
    "adapt",
    "export",
    "load_model",
    "run",
]

_HOMES = {
    "export": "stream_adapters.export",
    "run": "stream_engine.api",
    "RunError": "stream_engine.errors",
    "UsageError": "stream_engine.errors",
    "SourceError": "stream_sources",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "stream_adapters")), name)
