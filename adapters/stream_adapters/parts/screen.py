"""Finds frames that show nothing new: blank ones, and those of a picture that has frozen."""

import torch
from torch import Tensor

BLANK_RANGE = 6  # Grey levels between the darkest and the brightest value of any channel.
FROZEN_CHANGE = 1  # Grey levels by which any value differs from the frame before.


def blank(images: Tensor) -> Tensor:
    """Which uint8 frames are of one colour."""
    values = images.contiguous().flatten(2)
    return (values.amax(2) - values.amin(2)).amax(1) <= BLANK_RANGE


def frozen(images: Tensor, previous: Tensor | None) -> Tensor:
    """Which uint8 frames repeat the one before. `previous` came before the first."""
    known = previous is not None and previous.shape == images.shape[1:]
    first = previous if previous is not None and known else images[0]
    values = torch.cat([first[None], images]).contiguous().flatten(1)
    before, after = values[:-1], values[1:]
    repeats = (torch.maximum(before, after) - torch.minimum(before, after)).amax(1) <= FROZEN_CHANGE
    repeats[0] &= known
    return repeats
