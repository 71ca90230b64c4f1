"""Bounded stores of uint8 frames."""

import random
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.models.card import Size


def resized(images: Tensor, size: Size) -> Tensor:
    """Whole uint8 images at another size."""
    if images.shape[2:] == size:
        return images
    if images.is_cpu:  # only the CPU has a uint8 kernel
        return F.interpolate(images, size, mode="bilinear", antialias=True)
    return F.interpolate(images.float(), size, mode="bilinear", antialias=True).round_().byte()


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
        self._slots[slots] = resized(images.to(self._device), (self._slots.shape[2], self._slots.shape[3]))
        self.count = max(self.count, max(slots) + 1)

    def put_chosen(self, slots: list[int | None], images: Tensor) -> None:
        """Store each image that has a slot. Of several with the same slot, the last stays."""
        kept = {slot: index for index, slot in enumerate(slots) if slot is not None}
        self.put(list(kept), images[list(kept.values())])

    def append(self, images: Tensor) -> None:
        self.put(list(range(self.count, self.count + len(images))), images)

    def state_dict(self) -> dict[str, Any]:
        return {"images": self.images if self.count else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._slots, self.count = None, 0
        if state["images"] is not None:
            self.append(state["images"])


class BalancedReservoir:
    """NOTE's memory: as even over predicted classes as the stream allows, a uniform sample within each."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.frames = FrameStore(capacity, device)
        self.classes: list[int] = []
        self._offered: Counter[int] = Counter()

    def offer(self, images: Tensor, classes: list[int], seed: int) -> None:
        """The draws depend on the seed and the frame's number alone, so batching changes nothing."""
        slots = []
        for number, predicted in enumerate(classes, self._offered.total()):
            slots.append(slot := self._choose_slot(predicted, random.Random(f"{seed}/{number}")))
            if slot is not None:
                self.classes[slot : slot + 1] = [predicted]
        self.frames.put_chosen(slots, images)

    def _choose_slot(self, predicted: int, rng: random.Random) -> int | None:
        self._offered[predicted] += 1
        if len(self.classes) < self.frames.capacity:
            return len(self.classes)
        held = Counter(self.classes)
        most = max(held.values())
        if held[predicted] < most:
            # The largest classes are equally large, so a uniform item of them is a uniform class, then item.
            return rng.choice([slot for slot, stored in enumerate(self.classes) if held[stored] == most])
        if rng.random() * self._offered[predicted] < most:
            return rng.choice([slot for slot, stored in enumerate(self.classes) if stored == predicted])
        return None

    def state_dict(self) -> dict[str, Any]:
        return self.frames.state_dict() | {"classes": self.classes, "offered": dict(self._offered)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frames.load_state_dict(state)
        self.classes, self._offered = list(state["classes"]), Counter(state["offered"])
