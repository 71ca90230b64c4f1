"""How much each frame is worth as evidence: less in video, where neighbours show the same scene."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.parts.contest import Recent

SIDE = 8
ALIKE = 0.95  # The correlation between the thumbnails of two frames of one scene.
VIDEO = (0.5, 0.8)  # Between these shares of such frames, the pace falls from 1 to SLOWEST.
SLOWEST = 0.1
MEMORY = 64  # frames


class Pace(nn.Module):
    """`forward` changes nothing; pass its second result to `update`."""

    last: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.alike = Recent(1, MEMORY, device)
        self.register_buffer("last", torch.zeros(1, SIDE * SIDE, device=device))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The number of independent frames that one of these counts for, and their thumbnails."""
        small = F.adaptive_avg_pool2d(images[:, 1].float(), SIDE).flatten(1)
        thumbnails = F.normalize(small - small.mean(1, keepdim=True))
        share = self.alike.including(self._alike(thumbnails))[0]
        video = ((share - VIDEO[0]) / (VIDEO[1] - VIDEO[0])).clamp_(0, 1)
        return 1 - video * (1 - SLOWEST), thumbnails

    def update(self, thumbnails: Tensor) -> None:
        self.alike.add(self._alike(thumbnails))
        self.last.copy_(thumbnails[-1:])

    def forget(self) -> None:
        """The next frame is not a neighbour of the last."""
        self.last.zero_()

    def _alike(self, thumbnails: Tensor) -> Tensor:
        before = torch.cat([self.last, thumbnails[:-1]])
        return ((before * thumbnails).sum(1, keepdim=True) > ALIKE).float()
