"""The images that classes were taught with."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from stream_adapters.errors import AdapterError
from stream_adapters.gallery import CHUNK, MEGABYTES, NamedImages
from stream_adapters.learner import Learner
from stream_adapters.teaching.templates import standardised

PER_CLASS = 32
FOLLOW_RATE = 0.25


def digests_of(images: Tensor) -> list[str]:
    return [hashlib.sha256(image.numpy().tobytes()).hexdigest()[:24] for image in images.cpu()]


class TaughtImages(NamedImages):
    """At most PER_CLASS of a class and MEGABYTES in all. The largest class gives up its most redundant.

    `keys` follow the learner. `seen` are the features that each image was answered with when it was taught,
    which stay right for an image from before a shift.
    """

    def __init__(self, learner: Learner[Any]) -> None:
        super().__init__(learner, megabytes=math.inf, rate=FOLLOW_RATE)
        self.seen, self.digests = self.keys, list[str]()

    def check_room(self, images: Tensor, names: Collection[str]) -> None:
        if (classes := len({*self.names, *names})) > (most := self._capacity(images)):
            raise AdapterError(
                f"The examples of {classes:,} classes do not fit {MEGABYTES} MiB, which holds {most:,} "
                "images of this size. Forget some classes, or use slda, which keeps no images."
            )

    def add(self, images: Tensor, names: list[str], digests: list[str], seen: Tensor | None) -> None:
        for start in range(0, len(images), CHUNK):
            part = slice(start, start + CHUNK)
            self.enrol(images[part], names[part])
            self.seen = torch.cat([self.seen, self.keys[len(self.seen) :] if seen is None else seen[part]])
            self.digests = self.digests + digests[part]
            self.drop(self._surplus())

    def drop(self, rows: Collection[int]) -> None:
        if rows:
            kept = [row for row in range(len(self)) if row not in rows]
            self.images, self.keys, self.seen = self.images[kept], self.keys[kept], self.seen[kept]
            self.names, self.digests = [self.names[r] for r in kept], [self.digests[r] for r in kept]
            self._versions = [self._versions[row] for row in kept]

    def follow(self) -> None:
        self._follow(least=1)

    def state_dict(self) -> dict[str, Any]:
        """Not a copy: the learner makes one."""
        state = {name: getattr(self, name) for name in ("images", "keys", "names", "seen", "digests")}
        return state | {"versions": self._versions, "frames": self._frames}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.seen, self.digests = state["seen"].to(self.keys, copy=True), list(state["digests"])

    def _capacity(self, images: Tensor) -> int:
        return int(MEGABYTES * 2**20) // (self.images if self.names else images)[0].numel()

    def _surplus(self) -> set[int]:
        counts, dropped, keys = Counter(self.names), set[int](), standardised(self.keys).cpu()
        most = self._capacity(self.images)
        while (largest := counts.most_common(1)[0])[1] > PER_CLASS or counts.total() > most:
            rows = [row for row, name in enumerate(self.names) if name == largest[0] and row not in dropped]
            closest = (keys[rows] @ keys[rows].T + 2).triu(1).amax(1)  # the older of each pair
            dropped.add(rows[int(closest.argmax())])
            counts[largest[0]] -= 1
        return dropped
