"""The classes of a learner that adds some: the model's own, then new ones in the order that they came."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from stream_adapters.errors import AdapterError
from stream_adapters.labels import Label

OUT_OF_REACH = 30  # How far below all other logits a class lies that must never be the answer.


class ClassList:
    def __init__(self, own: Sequence[str]) -> None:
        self.own, self.added = list(own), list[str]()

    @property
    def names(self) -> list[str]:
        return self.own + self.added

    def check(self, labels: Iterable[Label | None]) -> None:
        count = len(self.own) + len(self.added)
        for label in labels:
            if isinstance(label, int) and label >= count:
                raise AdapterError(
                    f"There is no class {label}: the ids run from 0 to {count - 1}. "
                    "To add a class, give its name as text."
                )
            if isinstance(label, str) and not label.strip():
                raise AdapterError(f"{label!r} is no name for a class. For no label, give None.")

    def ids(self, labels: Sequence[Label]) -> list[int]:
        """Each label's id. A new name gets the next one."""
        known = {name: index for index, name in enumerate(self.names)}
        for name in dict.fromkeys(labels):
            if isinstance(name, str) and name not in known:
                known[name] = len(self.own) + len(self.added)
                self.added.append(name)
        return [known[label] if isinstance(label, str) else label for label in labels]

    def state_dict(self) -> dict[str, Any]:
        return {"own": self.own, "added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["own"]) != len(self.own):
            raise AdapterError(f"its model had {len(state['own'])} classes, not {len(self.own)}.")
        self.added = list(state["added"])


def spread_out(scores: Tensor, ids: Sequence[int], classes: int) -> Tensor:
    """Logits [N, classes] with `scores` in the columns `ids`, and all other classes out of reach."""
    logits = (scores.amin(1, keepdim=True) - OUT_OF_REACH).repeat(1, classes)
    logits[:, list(ids)] = scores
    return logits
