"""VINIL (Kilickaya and Vanschoren, "Are Labels Needed for Incremental Instance Learning?", 2023).

Rule: lower w * L + (1 - w) * K, where L is Barlow Twins on two views of the arriving frames. K keeps what was
learned: nothing (plain), the same loss on a separate batch from a memory (replay), or a penalty on moving the
weights that earlier tasks used (ewc).

Departures: it starts from trained weights and sees each batch once, so it uses Adam at a constant rate and
stored BatchNorm statistics. Arriving frames enter the memory before the step, and with replay w is 0 by
default: a batch of a stream shows one or two objects, and decorrelating it pulls their own views apart.
"""

import random
from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from stream_adapters.feature_learner import (
    FeatureLearner,
    FeatureOptions,
    SelfSupervisedLearner,
    SelfSupervisedOptions,
    boundary_option,
    relative_lr_option,
)
from stream_adapters.options import option
from stream_adapters.parts.anchors import ElasticAnchor
from stream_adapters.parts.replay import MEMORIES, Policy, megabytes_option, memory_option, policy_option


@dataclass(frozen=True, kw_only=True)
class StrategyOptions(FeatureOptions):
    lr: float = relative_lr_option(0.001)
    strategy: Literal["plain", "replay", "ewc"] = option("replay", "How earlier objects are kept.")
    weight: float = option(0.0, "With replay, the share of the loss that the arriving frames have.", high=1)
    policy: Policy = policy_option("reservoir")
    memory: int = memory_option(2048)
    megabytes: float = megabytes_option()
    penalty: float = option(1.0, "With ewc, the weight of the penalty.")
    boundary_every: int = boundary_option()


class StrategyLearner[StrategyOptionsT: StrategyOptions](FeatureLearner[StrategyOptionsT]):
    """The three strategies, for any loss on the arriving frames and on remembered ones."""

    def build(self) -> None:
        super().build()
        options = self.options
        if options.strategy == "replay":
            memory = MEMORIES[options.policy](options.memory, options.megabytes, self.source.device)
            self.memory = self.keep("memory", memory, bulky=True)
        elif options.strategy == "ewc":
            self.anchor = self.keep("anchor", ElasticAnchor(self.weights, options.penalty))
            self.boundary_every = options.boundary_every

    @abstractmethod
    def arriving(self, images: Tensor, rng: random.Random) -> Tensor: ...

    @abstractmethod
    def remembered(self, rng: random.Random) -> Tensor: ...

    def loss(self, images: Tensor, rng: random.Random) -> Tensor:
        if self.memory is None:
            return self.arriving(images, rng)
        weight = self.options.weight
        loss = (1 - weight) * self.remembered(rng)
        return loss + weight * self.arriving(images, rng) if weight else loss


@dataclass(frozen=True, kw_only=True)
class VinilOptions(StrategyOptions, SelfSupervisedOptions):
    pass


class Vinil(StrategyLearner[VinilOptions], SelfSupervisedLearner[VinilOptions]):
    """Learns an embedding that tells objects apart, without labels. The classes stay the frozen model's."""

    options_type = VinilOptions
    replays = True

    def before_steps(self, images: Tensor, rng: random.Random) -> None:
        if self.memory is not None:
            self.memory.offer(images, rng)

    def arriving(self, images: Tensor, rng: random.Random) -> Tensor:
        return self.compared(self.model.embed(self.views(images, rng)))[0]

    def remembered(self, rng: random.Random) -> Tensor:
        return self.rehearse(rng)
