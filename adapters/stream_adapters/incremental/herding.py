"""The methods that rehearse herded exemplars, some with copies of the network under the same budget."""

import random
from dataclasses import dataclass

from torch import Tensor

from stream_adapters.errors import AdapterError
from stream_adapters.incremental.herd import Herd
from stream_adapters.incremental.trained import RehearsalOptions, TrainedLearner
from stream_adapters.options import option


@dataclass(frozen=True, kw_only=True)
class BudgetOptions(RehearsalOptions):
    megabytes: float = option(
        512.0, "MiB for exemplars and further copies of the network, together.", low=0.001, high=2**20
    )


class HerdingLearner[RehearsalOptionsT: RehearsalOptions](TrainedLearner[RehearsalOptionsT]):
    options_type = RehearsalOptions
    memory: Herd

    def add_memory(self, *copies: Tensor) -> None:
        """The exemplars get what these weights leave of the budget."""
        taken, options = sum(weight.nbytes for weight in copies) / 2**20, self.options
        if taken >= options.megabytes:
            raise AdapterError(
                f"Its copies of the network take {taken:.4g} MiB of the {options.megabytes:g} allowed, which "
                "leaves none for exemplars. Raise the option megabytes, or lower depth."
            )
        herd = Herd(options.memory, options.megabytes - taken, self.source.device)
        self.memory = self.keep("memory", herd, bulky=True)

    def remember(self, images: Tensor, features: Tensor, rows: Tensor, rng: random.Random) -> None:
        self.memory.gather(images, features, rows)
