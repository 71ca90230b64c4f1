"""Notices that the pictures have changed, from their pixels alone: a t-test on twelve traits of a frame."""

from typing import Any

import torch
from torch import Tensor

from stream_adapters.parts.restoration import spectrum

# How much each trait differs from one photograph to another, in the order of `traits`.
SPREAD = (0.7, 0.6, 0.4, 0.3, 0.3, 0.3, 0.3, 0.3, 0.13, 0.13, 0.06, 0.1)
THRESHOLD = 6.5  # Standard errors. A run of one class can come close.
RECENT, BASELINE = 16, 128  # sampled frames
STILL = 12  # A scene in which nothing moves is taken to be worth this many independent frames.


def traits(images: Tensor) -> Tensor:
    """Per uint8 frame, in units of SPREAD: contrast, seven slopes of the spectrum, brightness and colour."""
    red, green, blue = images.contiguous().unbind(1)
    levels = spectrum(((red.float() + green + blue) / 3)[:, None])
    colourfulness = red.maximum(green).maximum(blue) - red.minimum(green).minimum(blue)
    r, g, b, c = (plane.float().mean((1, 2)) / 255 for plane in (red, green, blue, colourfulness))
    colour = torch.stack([(r + g + b) / 3, r - b, g - (r + b) / 2, c], 1)
    return torch.cat([levels[:, :4].mean(1, keepdim=True), levels.diff(), colour], 1).cpu() / torch.tensor(
        SPREAD
    )


class ShiftDetector:
    """Compares the latest frames with the first ones after the last change, so that a slow drift adds up."""

    def __init__(self) -> None:
        self._baseline = self._recent = torch.empty(0, len(SPREAD))
        self.score: float | None = None

    def add(self, rows: Tensor) -> bool:
        """Take in the traits of some more frames. Return whether they complete a change."""
        if not len(self._baseline):
            self._baseline = rows
            return False
        recent = torch.cat([self._recent, rows])
        self._baseline, self._recent = (
            torch.cat([self._baseline, recent[:-RECENT]])[:BASELINE],
            recent[-RECENT:],
        )
        (before, before_variance), (now, now_variance) = _mean(self._baseline), _mean(self._recent)
        self.score = float(((now - before).abs() / (before_variance + now_variance).sqrt()).max()) / THRESHOLD
        if self.score >= 1:
            self._baseline, self._recent = rows, rows[:0]
        return self.score >= 1

    def state_dict(self) -> dict[str, Any]:
        return {"baseline": self._baseline, "recent": self._recent, "score": self.score}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._baseline, self._recent = (state[name].to("cpu", copy=True) for name in ("baseline", "recent"))
        self.score = state["score"]


def _mean(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and its variance. A frame adds to the evidence as far as it differs from the last."""
    count = STILL + rows.diff(dim=0).square().mean(1).clamp_max(1).sum()
    return rows.mean(0), rows.var(0, correction=0).clamp_min(1) / count
