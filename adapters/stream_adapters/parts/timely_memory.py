"""RoTTA's memory."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stream_adapters.parts.memory import ClassSlots, FrameStore


class Item(NamedTuple):
    predicted: int
    uncertainty: float
    born: int


@functools.lru_cache(8)
def _staleness_by_age(capacity: int) -> Callable[[int], float]:
    return functools.lru_cache(4096)(lambda age: 1 / (1 + math.exp(-age / capacity)))


class TimelyMemory:
    """Even over predicted classes. A new frame displaces only one that is older or more uncertain."""

    def __init__(self, capacity: int, classes: int, device: torch.device) -> None:
        self.frames, self._quota = FrameStore(capacity, device), capacity / classes
        self.items: list[Item] = []
        self._held, self._offered = ClassSlots(), 0

    def offer(self, images: Tensor, classes: list[int], uncertainties: list[float]) -> None:
        """`uncertainties` are entropies as a share of the largest possible."""
        slots = []
        for predicted, uncertainty in zip(classes, uncertainties, strict=True):
            item = Item(predicted, uncertainty, self._offered)
            slots.append(slot := self._choose_slot(item))
            if slot is not None:
                self.items[slot : slot + 1] = [item]
                self._held.assign(slot, predicted)
            self._offered += 1
        self.frames.put_chosen(slots, images)

    def staleness(self, item: Item) -> float:
        """0.5 when new, and toward 1 with age."""
        return _staleness_by_age(self.frames.capacity)(self._offered - item.born)

    def _choose_slot(self, new: Item) -> int | None:
        rivals = self._held.of(new.predicted)
        if len(rivals) < self._quota:
            if len(self.items) < self.frames.capacity:
                return len(self.items)
            rivals = self._held.of_largest()
        items, by_age, now = self.items, _staleness_by_age(self.frames.capacity), self._offered
        scores = [by_age(now - items[slot].born) + items[slot].uncertainty for slot in rivals]
        worst, slot = max(zip(scores, rivals, strict=True))
        return slot if worst > by_age(0) + new.uncertainty else None

    def state_dict(self) -> dict[str, Any]:
        return self.frames.state_dict() | {"items": list(map(tuple, self.items)), "offered": self._offered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frames.load_state_dict(state)
        self.items, self._offered = [Item(*item) for item in state["items"]], state["offered"]
        self._held = ClassSlots(item.predicted for item in self.items)
