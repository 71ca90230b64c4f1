"""Experience replay.

Rule: as finetune, with each batch joined by one from a reservoir of earlier labelled frames.

Departures: as finetune.
"""

from collections.abc import Sequence

from torch import nn

from stream_adapters.incremental.trained import RehearsalOptions
from stream_adapters.methods.incremental.finetune import Finetune
from stream_adapters.parts.replay import Reservoir


class Replay(Finetune[RehearsalOptions]):
    """Trains on labelled frames together with an even sample of the earlier ones."""

    options_type = RehearsalOptions

    def build_method(self) -> Sequence[nn.Parameter]:
        reservoir = Reservoir(self.options.memory, self.options.megabytes, self.source.device)
        self.memory = self.keep("memory", reservoir, bulky=True)
        return super().build_method()
