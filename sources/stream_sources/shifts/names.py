"""Refusing a misspelt name."""

from collections.abc import Collection
from difflib import get_close_matches

from stream_sources.errors import SourceError


def check_name(kind: str, name: str, valid: Collection[str]) -> None:
    """Raise unless `name` is valid, suggesting the nearest name that is."""
    if name not in valid:
        hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name.lower(), valid, n=1))
        raise SourceError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(valid)}.")
