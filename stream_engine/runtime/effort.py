"""How often a live stream's learner can afford to learn."""

from stream_sources.feed import Batch

LEAST_SHARE, _GROWTH = 1 / 32, 1.1


class Effort:
    """Answers come first. The share of batches learned from halves when frames pile up, and creeps back."""

    def __init__(self) -> None:
        self.share, self._credit = 1.0, 0.0

    def allows(self, batch: Batch, capacity: int) -> bool:
        behind = batch.dropped["behind"] > 0 or len(batch.rows) > max(1, capacity // 2)
        self.share = max(LEAST_SHARE, self.share / 2) if behind else min(1.0, self.share * _GROWTH)
        self._credit += self.share
        if allowed := self._credit >= 1:
            self._credit -= 1
        return allowed
