"""What the supervisor and an adapter say to each other."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_adapters.guard import GuardEvent
from stream_adapters.registry import Method
from stream_engine.examples import Examples


@dataclass(frozen=True)
class Plan:
    """How one stream is adapted, and what its answers hold."""

    method: Method
    seed: int = 0
    top_k: int | None = None
    probs: bool = False
    embedding: bool = False
    shadow: float | None = None
    """None turns the monitor off."""
    in_shadow: bool = False
    saved_classes: Sequence[str] = ()
    gallery: Examples | None = None
    unknown_below: float | None = None
    probe: Examples | None = None
    examples: Examples | None = None

    @property
    def takes_labels(self) -> bool:
        return self.method.teach or self.method.kind.uses_labels

    @property
    def adds_classes(self) -> bool:
        return self.method.teach or self.method.kind.adds_classes


@dataclass(frozen=True)
class Cue:
    """What goes with a batch's pixels. Labels are sent only to learners that use them."""

    frames: list[int]
    labels: list[int | str | None] | None
    after_gap: bool
    wants_preview: bool
    learns: bool
    """False for a batch of a live stream that there is no time to learn from."""


@dataclass(frozen=True)
class Answers:
    """A batch's results as arrays, keyed by output column."""

    columns: dict[str, NDArray[Any]]
    adapted: NDArray[np.int64]
    """The learner's classes, which are not the answers while it runs in the shadow."""
    added_classes: Sequence[str]
    """The names of the classes beyond the model's own."""
    seconds: float
    pictures: dict[int, bytes]
    """Frames to save, by number."""
    preview: bytes | None
    """The last frame, as a JPEG."""

    def of(self, rows: NDArray[np.bool_]) -> Answers:
        if rows.all():
            return self
        columns = {name: values[rows] for name, values in self.columns.items()}
        return replace(
            self, columns=columns, adapted=self.adapted[rows], preview=self.preview if rows[-1] else None
        )


@dataclass(frozen=True)
class Condition:
    """How a stream's learner stands."""

    version: int = 0
    learning: bool = True
    in_shadow: bool = False
    fallen_back: bool | None = None
    gauges: dict[str, float] = field(default_factory=dict)
    added_classes: Sequence[str] = ()


@dataclass
class Learned:
    """What happened after a batch was answered."""

    condition: Condition = field(default_factory=Condition)
    seconds: float = 0.0
    frozen: list[int] = field(default_factory=list)
    """The frozen model's class for each frame, or -1."""
    guard_events: list[GuardEvent] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    shifted: bool = False
    shrunk_to: int | None = None
