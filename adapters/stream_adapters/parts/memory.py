"""Bounded stores of uint8 frames."""

import random
from bisect import insort
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.device import sent
from stream_adapters.models.card import Size


def resized(images: Tensor, size: Size) -> Tensor:
    """Whole uint8 images at another size."""
    if images.shape[2:] == size:
        return images
    if images.is_cpu:  # only the CPU has a uint8 kernel
        return F.interpolate(images, size, mode="bilinear", antialias=True)
    return F.interpolate(images.float(), size, mode="bilinear", antialias=True).round_().byte()


def _index(rows: list[int], device: torch.device) -> slice | Tensor:
    """Indexing with the list itself would wait for a GPU's queued work."""
    start, stop = rows[0], rows[0] + len(rows)
    return slice(start, stop) if rows == list(range(start, stop)) else sent(rows, device)


class FrameStore:
    """Numbered slots, filled from 0, that copy frames in at the size of the first."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity, self._device = capacity, device
        self._slots: Tensor | None = None
        self.count = 0

    @property
    def images(self) -> Tensor:
        assert self._slots is not None, "nothing is stored"
        return self._slots[: self.count]

    def put(self, slots: list[int], images: Tensor) -> None:
        if not slots:
            return
        if self._slots is None:
            height, width = images.shape[2:]
            self._slots = images.new_empty(self.capacity, height, width, 3, device=self._device)
            self._slots = self._slots.permute(0, 3, 1, 2)
        if (count := max(slots) + 1) > self.capacity:
            raise IndexError(f"There is no slot {count - 1} in a store of {self.capacity} frames.")
        images = resized(images.to(self._device), (self._slots.shape[2], self._slots.shape[3]))
        self._slots[_index(slots, self._device)] = images
        self.count = max(self.count, count)

    def put_chosen(self, slots: list[int | None], images: Tensor) -> None:
        """Store each image that has a slot. Of several with the same slot, the last stays."""
        if kept := {slot: index for index, slot in enumerate(slots) if slot is not None}:
            self.put(list(kept), images[_index(list(kept.values()), images.device)])

    def append(self, images: Tensor) -> None:
        self.put(list(range(self.count, self.count + len(images))), images)

    def state_dict(self) -> dict[str, Any]:
        return {"images": self.images if self.count else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._slots, self.count = None, 0
        if state["images"] is not None:
            self.append(state["images"])


class ClassSlots:
    """The class in each slot, and each class's slots in rising order."""

    def __init__(self, classes: Iterable[int] = ()) -> None:
        self.classes: list[int] = []
        self.most = 0  # The size of the largest class.
        self._slots: dict[int, list[int]] = {}
        self._sizes: Counter[int] = Counter()  # How many classes have at least each size.
        for slot, predicted in enumerate(classes):
            self.assign(slot, predicted)

    def of(self, predicted: int) -> list[int]:
        return self._slots.get(predicted, [])

    def of_largest(self) -> list[int]:
        most = self.most
        return sorted([slot for slots in self._slots.values() if len(slots) == most for slot in slots])

    def assign(self, slot: int, predicted: int) -> None:
        """Give a used slot, or the next new one, to a class."""
        if slot < len(self.classes):
            if (old := self.classes[slot]) == predicted:
                return
            slots = self._slots[old]
            self._sizes[len(slots)] -= 1
            self.most -= not self._sizes[self.most]
            slots.remove(slot)
            if not slots:
                del self._slots[old]
        self.classes[slot : slot + 1] = [predicted]
        insort(slots := self._slots.setdefault(predicted, []), slot)
        self._sizes[len(slots)] += 1
        self.most = max(self.most, len(slots))


class BalancedReservoir:
    """NOTE's memory: as even over predicted classes as the stream allows, a uniform sample within each."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.frames = FrameStore(capacity, device)
        self._held = ClassSlots()
        self._offered: Counter[int] = Counter()

    @property
    def classes(self) -> list[int]:
        return self._held.classes

    def offer(self, images: Tensor, classes: list[int], seed: int) -> None:
        """The draws depend on the seed and the frame's number alone, so batching changes nothing."""
        slots = []
        for number, predicted in enumerate(classes, self._offered.total()):
            slots.append(slot := self._choose_slot(predicted, f"{seed}/{number}"))
            if slot is not None:
                self._held.assign(slot, predicted)
        self.frames.put_chosen(slots, images)

    def _choose_slot(self, predicted: int, seed: str) -> int | None:
        self._offered[predicted] += 1
        if len(self.classes) < self.frames.capacity:
            return len(self.classes)
        rng, own, most = random.Random(seed), self._held.of(predicted), self._held.most
        if len(own) < most:
            # The largest classes are equally large, so a uniform item of them is a uniform class, then item.
            return rng.choice(self._held.of_largest())
        if rng.random() * self._offered[predicted] < most:
            return rng.choice(own)
        return None

    def state_dict(self) -> dict[str, Any]:
        return self.frames.state_dict() | {"classes": self.classes, "offered": dict(self._offered)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frames.load_state_dict(state)
        self._held, self._offered = ClassSlots(state["classes"]), Counter(state["offered"])
