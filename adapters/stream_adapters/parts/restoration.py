"""Undoes changes of contrast, sharpness and noise by returning frames to the spectrum of photographs.

Photographs of any size and subject have nearly the same power at each spatial frequency, in cycles per pixel.
A stream that departs from it has been through a filter, which a Wiener filter inverts.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.graphs.recording import keep_alive
from stream_adapters.models.kernels import linear
from stream_adapters.parts.contest import Recent

# Typical `spectrum` of clean photographs, lowest band first; compare `benchmarks/auto.py spectrum`.
NATURAL = (-1.8, -1.25, -1.0, -0.8, -0.7, -0.65, -0.75, -1.1)
CONTENT = 1.0  # A frame's log power differs this much from its stream's through its subject alone.
TOLERANCE = 0.3  # A stream this close to NATURAL is left alone.
MAX_LOG_GAIN = 3.0
MIN_SIGNAL_SHARE = 0.1
SPECK = 0.15  # How far a value must stand out from all four neighbours to be a speck.
MID_GREY = 0.45
MEMORY = 24  # Frames over which the stream's spectrum is averaged.


class _Basis(NamedTuple):
    rows: Tensor  # [H, H] and [W, W]: orthonormal cosine transforms
    columns: Tensor
    bands: Tensor  # [bands, W * H]: overlapping rings of frequencies that sum to one
    weights: Tensor  # [W * H, bands]: averages a ring's power, relative to a power law
    white: Tensor  # [bands]: the level of white noise of variance one


class Restorer(nn.Module):
    """Keeps the stream's recent spectrum. `forward` changes nothing; pass its second result to `update`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.levels = Recent(len(NATURAL), MEMORY, device)
        self._natural = torch.tensor(NATURAL, device=device)

    def forward(self, images: Tensor, pace: Tensor | float = 1) -> tuple[Tensor, Tensor]:
        """Restored images in [0, 1], for uint8 ones, and the spectrum of each before filtering."""
        basis = _basis(images.shape[2], images.shape[3], images.device)
        keep_alive(basis)
        waves = _waves(despeckled(images.contiguous()), basis)
        own = _levels(waves, basis)
        stream = self.levels.including(own, pace * len(own))
        log_gain = _log_gain(stream + F.softshrink(own - stream, CONTENT), self._natural, basis)
        waves *= (log_gain @ basis.bands).exp_().view(-1, 1, *waves.shape[2:])
        # A frame whose contrast is stretched is also centred, or a dark one would be clipped.
        root_area = math.sqrt(waves.shape[2] * waves.shape[3])
        off_centre = MID_GREY * root_area - waves[:, :, 0, 0].mean(1, keepdim=True)
        waves[:, :, 0, 0] += off_centre * (1 - (-log_gain[:, :1].clamp_min(0)).exp())
        return _transformed(waves, basis.rows.T, basis.columns.T).clamp_(0, 1), own

    def strangeness(self, levels: Tensor, pace: Tensor | float) -> Tensor:
        """How far the stream, with these frames, is from NATURAL: the root mean square over the bands."""
        stream = self.levels.including(levels, pace * len(levels))
        return (stream - self._natural).square().mean().sqrt()

    def update(self, levels: Tensor, pace: Tensor | float) -> None:
        self.levels.add(levels, pace * len(levels))


def despeckled(images: Tensor) -> Tensor:
    """uint8 images with each value that stands far out from its four neighbours replaced by their median."""
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    left, right = padded[..., 1:-1, :-2], padded[..., 1:-1, 2:]
    up, down = padded[..., :-2, 1:-1], padded[..., 2:, 1:-1]
    highs = torch.maximum(left, right), torch.maximum(up, down)
    lows = torch.minimum(left, right), torch.minimum(up, down)
    centre = padded[..., 1:-1, 1:-1]
    # All of it stays in uint8, which wraps around. Comparisons and torch.where would be several times slower.
    nearest = centre.maximum(torch.minimum(*lows)).minimum(torch.maximum(*highs))
    excess, limit = centre.maximum(nearest).sub_(centre.minimum(nearest)), round(255 * SPECK)
    is_speck = excess.clamp_(limit, limit + 1).sub_(limit)
    middle = torch.minimum(*highs), torch.maximum(*lows)
    median = (middle[0] ^ middle[1]).bitwise_right_shift_(1).add_(middle[0] & middle[1])
    return median.sub_(centre).mul_(is_speck).add_(centre)


def spectrum(images: Tensor) -> Tensor:
    """The log power [N, bands] of uint8 images, on the scale of NATURAL."""
    basis = _basis(images.shape[2], images.shape[3], images.device)
    return _levels(_waves(images, basis), basis)


def _waves(images: Tensor, basis: _Basis) -> Tensor:
    """The cosine transform [N, 3, W, H] of uint8 images."""
    return _transformed(images.float(), basis.columns / 255, basis.rows)


def _transformed(planes: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Transform each plane's rows, transpose it, and transform its rows again."""
    return linear(linear(planes, first).mT.contiguous(), second)


def _levels(waves: Tensor, basis: _Basis) -> Tensor:
    power = waves.sum(1).square_().flatten(1) / 3
    return (power @ basis.weights + 1e-7 * basis.white).log()


def _log_gain(levels: Tensor, natural: Tensor, basis: _Basis) -> Tensor:
    """Per band: what brings the power back to NATURAL, less what would only bring up noise."""
    excess = levels - natural
    # Strong contrast is no fault: a band is only turned down if it stands above the middle ones.
    ceiling = excess[:, 2:4].mean(1, keepdim=True).clamp_min(0) + TOLERANCE
    lacking = (excess.clamp_min(-TOLERANCE).minimum(ceiling) - excess) / 2
    # Nothing takes away the lowest band alone, but a small centred subject lacks it.
    lacking[:, 0] = lacking[:, 0].minimum(lacking[:, 1].clamp_min(0))
    # Between the top two bands a picture's power falls at a known rate, and white noise's does not.
    power = levels.exp() / basis.white
    fall = basis.white[-2] / basis.white[-1]
    noise = ((power[:, -1:] - fall * power[:, -2:-1]) / (1 - fall).clamp_min(0.1)).clamp_min(0)
    return lacking.clamp_max(MAX_LOG_GAIN) + (1 - noise / power).clamp_min(MIN_SIGNAL_SHARE).log() / 2


@lru_cache(maxsize=8)
def _basis(height: int, width: int, device: torch.device) -> _Basis:
    vertical, horizontal = torch.arange(height) / height, torch.arange(width) / width
    frequency = torch.hypot(horizontal[:, None], vertical).flatten()  # 1 is the Nyquist frequency
    position = (7.73 * frequency.sqrt() - 1).clamp(0, len(NATURAL) - 1)
    bands = (1 - (position - torch.arange(len(NATURAL))[:, None]).abs()).clamp_min(0)
    bands[:, 0] = 0  # The mean colour belongs to no band.
    inverse_law = frequency**2.4 * (1.6 * frequency).exp() / 0.0185
    weights = (bands * inverse_law / bands.sum(1, keepdim=True).clamp_min(1e-6)).T
    parts = _cosines(height), _cosines(width), bands, weights, weights.sum(0).clamp_min(1e-6)
    return _Basis(*(part.contiguous().to(device) for part in parts))


def _cosines(size: int) -> Tensor:
    steps = torch.arange(size, dtype=torch.float64)
    matrix = torch.cos(torch.pi * steps[:, None] * (steps + 0.5) / size) * math.sqrt(2 / size)
    matrix[0] /= math.sqrt(2)
    return matrix.float()
