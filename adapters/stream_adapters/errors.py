"""The error that models and learners raise, and help for mistyped names."""

from collections.abc import Iterable
from difflib import get_close_matches


class AdapterError(ValueError):
    """A model, method or option cannot be used as it was given. The message names the remedy."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or nothing when none is close."""
    matches = get_close_matches(name.lower(), list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
