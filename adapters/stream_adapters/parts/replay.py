"""Memories to rehearse from: uint8 frames under a byte budget, each with an optional label and key."""

import random
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.device import sent
from stream_adapters.errors import AdapterError
from stream_adapters.options import option
from stream_adapters.parts.memory import FrameStore

Policy = Literal["fifo", "reservoir", "minred"]

KEY_SIZE = 128  # A key is the start of an embedding, which keeps comparing them cheap.
KEY_MOMENTUM = 0.5
ALIKE = 0.9  # The cosine from which two keys count as duplicates.
_SAMPLE = 128
_UNKNOWN = 2.0  # more than any cosine


def policy_option(default: Policy) -> Policy:
    return option(default, "What a full memory drops: the oldest, a random frame, or the most redundant.")


def memory_option(default: int) -> int:
    return option(default, "Frames in the memory, at most.", low=1, high=2**20)


def megabytes_option() -> float:
    return option(128.0, "MiB of pixels in the memory, at most.", low=0.001, high=2**20)


class Replay:
    """First in, first out. Subclasses choose other slots. Its capacity is settled by the first frame."""

    def __init__(self, items: int, megabytes: float, device: torch.device) -> None:
        self._items, self._megabytes, self._device = items, megabytes, device
        self._clear()

    def __len__(self) -> int:
        return self.frames.count

    def offer(self, images: Tensor, rng: random.Random, labels: Tensor | None = None) -> None:
        if not len(self):
            self._allocate(images[0].numel())
        for start in range(0, len(images), self.frames.capacity):
            rows = range(start, min(start + self.frames.capacity, len(images)))
            free = range(len(self), min(len(self) + len(rows), self.frames.capacity))
            self._store(list(free), images, labels, rows[: len(free)])
            if rest := rows[len(free) :]:
                self._store(self._replace(len(rest), rng), images, labels, rest)

    def sample(self, count: int, rng: random.Random) -> Tensor:
        """Slots drawn evenly, and without repeats unless there are too few."""
        slots = range(len(self))
        drawn = rng.sample(slots, count) if count <= len(self) else rng.choices(slots, k=count)
        return sent(drawn, self._device)

    @torch.no_grad()
    def describe(self, slots: Tensor, embeddings: Tensor) -> None:
        """Move the keys of sampled frames toward embeddings that a training pass made anyway."""
        if len(slots) > len(self):  # some slot is there twice, and either embedding could be stored
            return
        start = embeddings[:, :KEY_SIZE]
        new = F.pad(F.normalize(start), (0, KEY_SIZE - start.shape[1]))
        keys = F.normalize(new.lerp(self.keys[slots], KEY_MOMENTUM))
        self.keys[slots] = keys.nan_to_num(0, 0, 0)
        self.bounds.index_fill_(0, slots, _UNKNOWN)

    def gauges(self) -> dict[str, float]:
        """Redundancy is the share of frames with a near duplicate, estimated on some of those with a key."""
        readings = {"memory_fill_ratio": len(self) / self.frames.capacity}
        keyed = self.bounds.isfinite().nonzero()[:, 0]
        if len(keyed) > 1:
            nearest = self._similarities(keyed[:: -(-len(keyed) // _SAMPLE)]).amax(1)
            readings["memory_redundancy_ratio"] = (nearest > ALIKE).float().mean().item()
        return readings

    def state_dict(self) -> dict[str, Any]:
        columns = {name: getattr(self, name)[: len(self)] for name in ("born", "labels", "keys")}
        bounds = self.bounds[: len(self)].clamp_min(-_UNKNOWN)  # a stored state holds no infinity
        return self.frames.state_dict() | columns | {"bounds": bounds, "offered": self.offered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._clear()
        if state["images"] is not None:
            self._allocate(state["images"][0].numel())
            if len(state["images"]) > self.frames.capacity:
                raise AdapterError(f"its memory holds {len(state['images']):,} frames, which is too many.")
            self.frames.load_state_dict(state)
            for name in ("born", "labels", "keys", "bounds"):
                getattr(self, name)[: len(self)] = state[name]
            self.bounds.masked_fill_(self.bounds == -_UNKNOWN, -torch.inf)
        self.offered = state["offered"]

    def _replace(self, count: int, rng: random.Random) -> list[int | None]:
        """The slots of a full memory that the next frames take, or None for a frame that is not kept."""
        return list(self.born.topk(count, largest=False).indices.tolist())

    def _similarities(self, slots: Tensor) -> Tensor:
        """The cosines of these keys with all others; minus infinity with itself and where there is no key."""
        absent = self.bounds.where(self.bounds.isinf(), 0)
        return torch.addmm(absent, self.keys[slots], self.keys.T).scatter_(1, slots[:, None], -torch.inf)

    def _store(self, slots: list[Any], images: Tensor, labels: Tensor | None, rows: range) -> None:
        kept = {slot: row for slot, row in zip(slots, rows, strict=True) if slot is not None}
        if kept:
            where, taken = list(kept), list(kept.values())
            self.frames.put_chosen(slots, images[rows.start : rows.stop])
            self.born[where] = torch.tensor(taken) + (self.offered - rows.start)
            index = sent(where, self._device)
            self.keys.index_fill_(0, index, 0)
            self.bounds.index_fill_(0, index, -torch.inf)
            if labels is not None:
                self.labels[index] = labels[sent(taken, self._device)]
        self.offered += len(rows)

    def _clear(self) -> None:
        self.offered = 0
        self._make_room(1)

    def _allocate(self, frame_bytes: int) -> None:
        self._make_room(max(1, min(self._items, int(self._megabytes * 2**20) // frame_bytes)))

    def _make_room(self, capacity: int) -> None:
        self.frames = FrameStore(capacity, self._device)
        self.born = torch.zeros(capacity, dtype=torch.int64)
        self.labels = torch.full((capacity,), -1, device=self._device)
        self.keys = torch.zeros(capacity, KEY_SIZE, device=self._device)
        # Minus infinity for a frame with no key. Of any two others, one's bound is at least their cosine.
        self.bounds = torch.full((capacity,), -torch.inf, device=self._device)


class Reservoir(Replay):
    """An even sample of all the frames that were offered."""

    def _replace(self, count: int, rng: random.Random) -> list[int | None]:
        draws = (rng.randrange(self.offered + index + 1) for index in range(count))
        return [slot if slot < len(self) else None for slot in draws]


class MinimumRedundancy(Replay):
    """Drops the older of the two most alike frames, one at a time. Frames past `max_age` go first.

    The closest pairs are found exactly without comparing all keys: only frames whose bound is among the
    highest are compared with the rest.
    """

    def __init__(self, items: int, megabytes: float, device: torch.device, max_age: int = 0) -> None:
        super().__init__(items, megabytes, device)
        self._max_age = max_age

    def _replace(self, count: int, rng: random.Random) -> list[int | None]:
        oldest = super()._replace(count, rng)
        expired = int((self.born < self.offered - self._max_age).sum()) if self._max_age else 0
        if expired >= count or self.bounds.isfinite().sum() < 2 * count:
            return oldest
        dropped = oldest[:expired]
        self.bounds[dropped] = -torch.inf
        changed = (self.bounds == _UNKNOWN).nonzero()[:, 0]
        for slots in changed.split(4 * _SAMPLE):
            self.bounds[slots] = self._similarities(slots).amax(1)
        while len(dropped) < count:
            dropped += self._drop_closest(count - len(dropped))
        return dropped

    def _drop_closest(self, most: int) -> list[int]:
        """Up to so many frames. There may be none, if the highest bounds were out of date."""
        top = self.bounds.topk(min(3 * most + 8, int(self.bounds.isfinite().sum())))
        similarities = self._similarities(top.indices)
        # No pair that is left out can be closer than the lowest of these bounds.
        rows, columns = (similarities >= top.values[-1] - 1e-6).nonzero().T
        order = similarities[rows, columns].argsort(descending=True, stable=True)[: 64 * most]
        pairs = torch.stack([top.indices[rows[order]], columns[order]], 1).cpu()
        dropped: dict[int, None] = {}
        for older, newer in pairs.gather(1, self.born[pairs].argsort(1)).tolist():
            if older not in dropped and newer not in dropped:
                dropped[older] = None
                if len(dropped) == most:
                    break
        gone = torch.tensor(list(dropped), dtype=torch.int64, device=self._device)
        self.bounds[top.indices] = similarities.index_fill_(1, gone, -1).amax(1)
        self.bounds.index_fill_(0, gone, -torch.inf)
        return list(dropped)


MEMORIES: dict[Policy, type[Replay]] = {"fifo": Replay, "reservoir": Reservoir, "minred": MinimumRedundancy}
