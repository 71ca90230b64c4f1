"""Which of two versions of a stream is nearer to a model's training data, by its first BatchNorm layer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from stream_adapters.models.classifier import Classifier
from stream_adapters.parts.contest import Recent
from stream_adapters.parts.norms import batch_norms

MEMORY = 32  # frames


class Familiarity(nn.Module):
    """Reads the layer during passes that are made anyway. A model without one finds both equally near."""

    def __init__(self, source: Classifier) -> None:
        super().__init__()
        self.name = ""
        self.mean, self.unit = torch.zeros(1, device=source.device), torch.ones(1, device=source.device)
        for name, layer in batch_norms(source.net)[:1]:
            assert layer.running_mean is not None and layer.running_var is not None
            self.name, self.mean, self.unit = name, layer.running_mean, layer.running_var + layer.eps
        self.moments = Recent(4 * len(self.mean), MEMORY, source.device)

    @contextmanager
    def reading(self, first: Classifier, second: Classifier) -> Iterator[Tensor]:
        """Gives a row of moments that one pass of each model inside the block fills."""
        row = self.mean.new_zeros(1, 4 * len(self.mean))
        with ExitStack() as hooks:
            for model, slot in zip((first, second), row.view(2, 2, -1), strict=True) if self.name else ():
                hooks.enter_context(model.listening(self.name, partial(self._fill, slot)))
            yield row

    def loss(self, row: Tensor, frames: int) -> Tensor:
        """How much further the second version is from the stored statistics, in standard deviations."""
        mean, square = self.moments.including(row, frames).view(2, 2, -1).unbind(1)
        log_scale = (square - mean.square()).clamp_min(1e-3).log() / 2
        distances = (mean.square() + log_scale.square()).mean(1).sqrt()
        return distances[1] - distances[0]

    def update(self, row: Tensor, frames: int) -> None:
        self.moments.add(row, frames)

    def _fill(self, slot: Tensor, x: Tensor) -> None:
        sample = x[:, :, ::3] - self.mean[:, None, None]
        slot[0] = sample.mean((2, 3)).mean(0) / self.unit.sqrt()
        slot[1] = sample.square_().mean((2, 3)).mean(0) / self.unit
        slot.nan_to_num_(0, 0, 0)
