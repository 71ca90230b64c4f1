"""Picks a share of a stream's frames by their numbers alone."""

import math
from dataclasses import dataclass
from hashlib import blake2b


@dataclass(frozen=True)
class Sample:
    """One frame of each 1 / `share`, at a place that a hash chooses, so that no period can fall in step."""

    share: float
    purpose: str

    def rows(self, first: int, count: int) -> list[int]:
        """Which of `count` frames are picked, counting from the one whose number is `first`."""
        if not self.share:
            return []
        # One stretch more at the start, in case the product has rounded up.
        stretches = range(math.floor(first * self.share) - 1, math.ceil((first + count) * self.share))
        return [row for stretch in stretches if 0 <= (row := self._pick(stretch) - first) < count]

    def _pick(self, stretch: int) -> int:
        start, end = math.ceil(stretch / self.share), math.ceil((stretch + 1) / self.share)
        digest = blake2b(f"{self.purpose}/{stretch}".encode(), digest_size=8).digest()
        return start + int.from_bytes(digest, "big") % max(1, end - start)
