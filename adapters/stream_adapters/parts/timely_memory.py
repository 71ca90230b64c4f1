"""RoTTA's memory."""

import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stream_adapters.parts.memory import FrameStore


class Item(NamedTuple):
    predicted: int
    uncertainty: float
    born: int


class TimelyMemory:
    """Even over predicted classes. A new frame displaces only one that is older or more uncertain."""

    def __init__(self, capacity: int, classes: int, device: torch.device) -> None:
        self.frames, self._quota = FrameStore(capacity, device), capacity / classes
        self.items: list[Item] = []
        self._offered = 0

    def offer(self, images: Tensor, classes: list[int], uncertainties: list[float]) -> None:
        """`uncertainties` are entropies as a share of the largest possible."""
        slots = []
        for predicted, uncertainty in zip(classes, uncertainties, strict=True):
            item = Item(predicted, uncertainty, self._offered)
            slots.append(slot := self._choose_slot(item))
            if slot is not None:
                self.items[slot : slot + 1] = [item]
            self._offered += 1
        self.frames.put_chosen(slots, images)

    def staleness(self, item: Item) -> float:
        """0.5 when new, and toward 1 with age."""
        return 1 / (1 + math.exp((item.born - self._offered) / self.frames.capacity))

    def _choose_slot(self, new: Item) -> int | None:
        held = Counter(item.predicted for item in self.items)
        if held[new.predicted] >= self._quota:
            rivals = {new.predicted}
        elif len(self.items) < self.frames.capacity:
            return len(self.items)
        else:
            most = max(held.values())
            rivals = {predicted for predicted, count in held.items() if count == most}
        worst, slot = max(
            (self.staleness(item) + item.uncertainty, slot)
            for slot, item in enumerate(self.items)
            if item.predicted in rivals
        )
        return slot if worst > self.staleness(new) + new.uncertainty else None

    def state_dict(self) -> dict[str, Any]:
        return self.frames.state_dict() | {"items": list(map(tuple, self.items)), "offered": self._offered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frames.load_state_dict(state)
        self.items, self._offered = [Item(*item) for item in state["items"]], state["offered"]
