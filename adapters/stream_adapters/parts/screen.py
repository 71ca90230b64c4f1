"""Finds frames that show nothing new: blank ones, and those of a picture that has frozen.

A few rows clear most batches. Only where they do not is every value compared.
"""

import torch
from torch import Tensor

BLANK_RANGE = 6  # Grey levels between the darkest and the brightest value of any channel.
FROZEN_CHANGE = 1  # Grey levels by which any value differs from the frame before.
_SOME_ROWS = slice(None, None, 16)


def blank(images: Tensor) -> Tensor:
    """Which uint8 frames are of one colour."""
    suspects = _blank(images[:, :, _SOME_ROWS])
    return _blank(images) if suspects.any() else suspects


def frozen(images: Tensor, previous: Tensor | None) -> Tensor:
    """Which uint8 frames repeat the one before. `previous` came before the first."""
    previous = previous if previous is not None and previous.shape == images.shape[1:] else None
    suspects = _frozen(images, previous, _SOME_ROWS)
    return _frozen(images, previous, slice(None)) if suspects.any() else suspects


def _blank(images: Tensor) -> Tensor:
    values = images.contiguous().flatten(2)
    return (values.amax(2) - values.amin(2)).amax(1) <= BLANK_RANGE


def _frozen(images: Tensor, previous: Tensor | None, rows: slice) -> Tensor:
    parts = images[:1] if previous is None else previous[None], images
    values = torch.cat([part.permute(0, 2, 3, 1)[:, rows] for part in parts]).flatten(1)
    before, after = values[:-1], values[1:]
    repeats = (torch.maximum(before, after) - torch.minimum(before, after)).amax(1) <= FROZEN_CHANGE
    repeats[0] &= previous is not None
    return repeats
