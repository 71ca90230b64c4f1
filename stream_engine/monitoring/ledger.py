"""A stream's recent predictions by frame, against which late labels are scored."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

FRAMES = 1 << 16
_ENTRY = np.dtype(
    [
        ("count", "<i8"),
        ("version", "<i8"),
        ("class_id", "<i4"),
        ("adapted", "<i4"),
        ("frozen", "<i4"),
        ("label", "<i4"),
    ]
)


class Ledger:
    """A ring of entries. `count` is the frame's number plus one, so that zeroed memory is empty."""

    def __init__(self, data: bytes = b"") -> None:
        self._entries = np.zeros(FRAMES, _ENTRY)
        if data:
            saved = np.load(io.BytesIO(data), allow_pickle=False)
            self._entries[(saved["count"] - 1) % FRAMES] = saved

    def to_bytes(self) -> bytes:
        np.save(file := io.BytesIO(), self._entries[self._entries["count"] > 0])
        return file.getvalue()

    def write(self, frames: NDArray[np.int64], **values: Any) -> None:
        slots = frames % FRAMES
        for name, value in (values | {"count": frames + 1}).items():
            self._entries[name][slots] = value

    def read(self, frames: NDArray[np.int64]) -> tuple[NDArray[np.bool_], NDArray[np.void]]:
        """Which of the frames are known, and the entries of those."""
        entries = self._entries[frames % FRAMES]
        known = (entries["count"] == frames + 1) & (frames >= 0)
        return known, entries[known]
