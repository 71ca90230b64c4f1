"""How many frames the device has the memory for in one pass."""

from dataclasses import dataclass

REGROW_AFTER = 1000  # batches without running out of memory, after which twice the size is tried


@dataclass
class BatchLimit:
    frames: int | None = None
    calm: int = 0

    def shrink(self, failed: int) -> int | None:
        """The new limit once so many frames did not fit. None if that was a single frame."""
        if failed == 1:
            return None
        self.frames, self.calm = (failed + 1) // 2, 0
        return self.frames

    def count_batch(self) -> None:
        self.calm += 1
        if self.frames and self.calm >= REGROW_AFTER:
            self.frames, self.calm = 2 * self.frames, 0
