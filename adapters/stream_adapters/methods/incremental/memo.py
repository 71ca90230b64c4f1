"""MEMO (Zhou et al., "A Model or 603 Exemplars: Towards Memory-Efficient Class-Incremental Learning", 2023).

Rule: as der, but the branches share the shallow layers, which go on learning. Only the last block is copied
for each task, and the bytes saved go to exemplars.

Departures: as der. The last block is the largest module around the backbone's last weights that has at most
80% of its parameters: a ResNet's last stage, or a transformer's last block.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stream_adapters.incremental.blocks import embed_stacked, last_block, names_in
from stream_adapters.methods.incremental.der import Der


class Memo(Der):
    """Adds only a last block for each task, on a shared trunk."""

    def build_method(self) -> Sequence[nn.Parameter]:
        self.block = last_block(self.source)
        return super().build_method()

    def branch_names(self) -> list[str]:
        return names_in(self.source, self.block)

    def branch_features(self, images: Tensor) -> Sequence[Tensor]:
        def stack(block: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return torch.cat([output, *(old.net.get_submodule(self.block)(*inputs) for old in self.frozen)])

        with self.model.net.get_submodule(self.block).register_forward_hook(stack):
            return embed_stacked(self.model, images)
