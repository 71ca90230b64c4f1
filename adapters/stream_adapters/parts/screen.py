"""Finds frames that show nothing new: blank ones, and those of a picture that has frozen.

A few rows clear most frames. Only where they do not is every value compared. The work is NumPy's, whose
small operations take a fraction of the time of torch's, and the answers are wanted on the host.
"""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stream_adapters.device import sent

BLANK_RANGE = 6  # Grey levels between the darkest and the brightest value of any channel.
FROZEN_CHANGE = 1  # Grey levels by which any value differs from the frame before.
_SOME_ROWS, _ALL_ROWS = slice(None, None, 16), slice(None)

Marks = NDArray[np.bool_]


def blank(images: Tensor) -> Marks:
    """Which uint8 frames are of one colour."""
    marks = _blank(_fetched(images, _SOME_ROWS))
    if marks.any():
        marks[marks] = _blank(_fetched(chosen(images, marks), _ALL_ROWS))
    return marks


def frozen(images: Tensor, previous: Tensor | None) -> Marks:
    """Which uint8 frames repeat the one before. `previous` came before the first."""
    previous = previous if previous is not None and previous.shape == images.shape[1:] else None
    suspects = _frozen(images, previous, _SOME_ROWS)
    return _frozen(images, previous, _ALL_ROWS) if suspects.any() else suspects


def chosen(rows: Tensor, marks: Marks) -> Tensor:
    """The marked rows. Unlike indexing with a mask, this does not wait for a GPU."""
    return rows[sent(marks.nonzero()[0], rows.device)]


def _fetched(images: Tensor, rows: slice) -> NDArray[np.uint8]:
    return images.numpy()[..., rows, :] if images.is_cpu else images[..., rows, :].cpu().numpy()


def _blank(pixels: NDArray[np.uint8]) -> Marks:
    values = np.ascontiguousarray(pixels).reshape(*pixels.shape[:2], -1)
    marks: Marks = (values.max(2) - values.min(2)).max(1) <= BLANK_RANGE
    return marks


def _frozen(images: Tensor, previous: Tensor | None, rows: slice) -> Marks:
    pixels = _fetched(images, rows)
    first = pixels[:1] if previous is None else _fetched(previous, rows)[None]
    values = np.concatenate([part.transpose(0, 2, 3, 1) for part in (first, pixels)])
    before, after = values[:-1], values[1:]
    repeats: Marks = (np.maximum(before, after) - np.minimum(before, after)).max((1, 2, 3)) <= FROZEN_CHANGE
    repeats[0] &= previous is not None
    return repeats
