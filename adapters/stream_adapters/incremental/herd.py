"""iCaRL's memory, on a stream."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters.incremental.statistics import ClassMeans
from stream_adapters.parts.replay import KEY_SIZE, Replay


class Herd(Replay):
    """Even over the classes, each with the exemplars whose mean key is nearest that of all its arrivals.

    Herding adds the exemplar that helps most, from a whole task. A stream has no whole task, so this drops
    the one that is missed least, from the largest class. A class smaller than its share keeps what it has.
    """

    def __init__(self, items: int, megabytes: float, device: torch.device) -> None:
        super().__init__(items, megabytes, device)
        self.arrived = ClassMeans(KEY_SIZE, torch.device("cpu"))

    def gather(self, images: Tensor, features: Tensor, labels: Tensor) -> None:
        if not (held := len(self)):
            self._allocate(images[0].numel())
        start = features[:, :KEY_SIZE]
        keys = F.pad(F.normalize(start), (0, KEY_SIZE - start.shape[1]))
        self.arrived.add(keys.cpu(), labels.cpu())
        kept = self._survivors(
            torch.cat([self.keys[:held], keys]).cpu(), torch.cat([self.labels[:held], labels]).cpu()
        )
        free = iter([*(~kept[:held]).nonzero()[:, 0].tolist(), *range(held, self.frames.capacity)])
        slots = [next(free) if stays else None for stays in kept[held:].tolist()]
        self._store(slots, images, labels, range(len(images)))
        self.keys[[slot for slot in slots if slot is not None]] = keys[kept[held:].to(keys.device)]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"arrived": self.arrived.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.arrived.load_state_dict(state["arrived"])

    def _survivors(self, keys: Tensor, labels: Tensor) -> Tensor:
        kept, means = torch.ones(len(keys), dtype=torch.bool), self.arrived.means.float()
        for _ in range(len(keys) - self.frames.capacity):
            largest = labels[kept].bincount().argmax()
            members = (kept & (labels == largest)).nonzero()[:, 0]
            offsets = keys[members] - means[largest]
            kept[members[(offsets.sum(0) - offsets).norm(dim=1).argmin()]] = False
        return kept
