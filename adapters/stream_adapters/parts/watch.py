"""Compares a learner with the frozen model on a sample of frames, without labels."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.parts.contest import Recent, compare, verdict

MEMORY = 192  # frames
# A learner is losing while it disputes this share of frames and the log ratio of margins is below this.
STARTS_LOSING = (0.15, -0.12)
STOPS_LOSING = (0.10, 0.05)
NOTABLE_PREFERENCE = 0.05
BIAS_SHARE = 0.8  # How much of its lean towards its favourites a collapsed learner shows on decoys.
SETTLED = 0.25  # The share of a memory to fill before any verdict.


class Watch(nn.Module):
    """Sees two failures: answers less sure than the frozen model's, and a bias towards a few classes."""

    def __init__(self, classes: int, device: torch.device) -> None:
        super().__init__()
        self.classes = classes
        self.contest = Recent(3, MEMORY, device)
        self.shares = Recent(2 * classes, MEMORY, device)
        self.decoy_shares = Recent(2 * classes, MEMORY, device)

    def losing(self, frozen: Tensor, adapted: Tensor, frames: int, was_losing: bool) -> bool:
        """The verdict once these logits, sampled from `frames` frames, are counted. Changes nothing."""
        rows = compare(frozen, adapted)
        if not len(rows) or self.contest.filled(frames) < SETTLED:
            return was_losing
        surer, disputed = verdict(self.contest.including(rows, frames))
        least_disputed, least_sure = STOPS_LOSING if was_losing else STARTS_LOSING
        return bool((disputed > least_disputed) & (surer < least_sure))

    def add(self, frozen: Tensor, adapted: Tensor, frames: int) -> None:
        self.contest.add(compare(frozen, adapted), frames)
        self.shares.add(self._votes(frozen, adapted), frames)

    def preference(self) -> float:
        """By how much the learner's favourite classes are more common in its answers than in the frozen's."""
        frozen, adapted = self.shares.mean.view(2, -1)
        return float(adapted @ (adapted - frozen))

    def collapsed(self, images: Tensor, frames: int, both: Callable[[Tensor], tuple[Tensor, Tensor]]) -> bool:
        """Whether a preference holds for upside-down negatives too: then it is a bias, and not the scene.

        `both` gives the logits of a learner that has learned nothing, and of this one.
        """
        if self.preference() < NOTABLE_PREFERENCE:
            self.decoy_shares.clear()
            return False
        self.decoy_shares.add(self._votes(*both(255 - images.flip(2))), frames)
        fresh, adapted = self.decoy_shares.mean.view(2, -1)
        favour = self.shares.mean[self.classes :] - 1 / self.classes
        return (
            self.decoy_shares.filled() > 2 * SETTLED
            and float(favour @ adapted) > max(BIAS_SHARE * float(favour @ favour), NOTABLE_PREFERENCE)
            and float(favour @ (adapted - fresh)) > NOTABLE_PREFERENCE
        )

    def forget_shares(self) -> None:
        self.shares.clear()
        self.decoy_shares.clear()

    def _votes(self, frozen: Tensor, adapted: Tensor) -> Tensor:
        classes = torch.stack([frozen.argmax(1), adapted.argmax(1)], 1)
        return F.one_hot(classes, self.classes).flatten(1).float()
