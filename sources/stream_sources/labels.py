"""Matching a source's labels to a model's classes."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Literal

from stream_sources.errors import SourceError

UNLABELLED = -1
OtherNames = Literal["ignored", "taken", "expected"]
"""What a learner makes of labels that are none of the model's classes."""


class Classes:
    """A model's classes, found by name or alias whatever the case, spacing and accents' encoding."""

    def __init__(
        self,
        names: Sequence[str],
        aliases: Mapping[str, int] | None = None,
        other_names: OtherNames = "ignored",
    ) -> None:
        self.count, self.other_names = len(names), other_names
        self.named = list(names) != [str(index) for index in range(self.count)]
        self._exact = {name: index for index, name in enumerate(names)}
        self._loose = _unambiguous(aliases or {}) | _unambiguous(self._exact)

    def find(self, name: str) -> int | None:
        return self._exact[name] if name in self._exact else self._loose.get(loosely(name))

    def match(self, label: int | None, name: str | None) -> int | None:
        """A frame's class id, `UNLABELLED`, or None for a name that the model lacks. Names come first."""
        if name is not None and (self.named or label is None):
            return self.find(name)
        if label is None or label == UNLABELLED:
            return UNLABELLED
        if not 0 <= label < self.count:
            raise SourceError(
                f"The label {label} is not one of the model's classes, 0 to {self.count - 1}. "
                "Use class names, or -1 for no label."
            )
        return label

    def read(self, text: str) -> int | None:
        """As `match`, for a label as a table's cell holds it: a name, else a class id, or nothing."""
        if (found := self.find(text := text.strip())) is not None:
            return found
        if number := re.fullmatch(r"(-?\d+)([.,]0*)?", text):
            return self.match(int(number[1]), None)
        return None if text else UNLABELLED


def loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def _unambiguous(ids: Mapping[str, int]) -> dict[str, int]:
    owners: dict[str, set[int]] = {}
    for name, index in ids.items():
        owners.setdefault(loosely(name), set()).add(index)
    return {key: min(found) for key, found in owners.items() if len(found) == 1}
