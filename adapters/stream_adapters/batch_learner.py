"""Lets a method that needs whole batches take frames in any number."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stream_adapters.learner import Answer, Learner, autograd
from stream_adapters.options import Options, option
from stream_adapters.parts.memory import FrameStore


@dataclass(frozen=True, kw_only=True)
class BatchOptions(Options):
    min_batch: int = option(
        16, "Smaller batches are answered with the last batch's statistics.", low=1, high=4096
    )
    gather: int = option(64, "Frames of such small batches to gather for one update.", low=1, high=4096)


class BatchLearner[BatchOptionsT: BatchOptions](Learner[BatchOptionsT]):
    """`answer` and `update` only ever see a full batch; small ones are answered by `model` as it stands."""

    options_type = BatchOptions

    def _build(self) -> None:
        self.build()
        capacity = self.options.gather + self.options.min_batch
        self._gathered = self.keep("gathered", FrameStore(capacity, self.source.device))

    def _answer(self, images: Tensor) -> Answer:
        if len(images) >= self.options.min_batch:
            return self.answer(images)
        with torch.no_grad():
            return Answer(self.model(images))

    def _update(self, images: Tensor, answer: Answer) -> int:
        if len(images) < self.options.min_batch:
            self._gathered.append(images)
            if self._gathered.count < self.options.gather:
                return 0
            images, self._gathered.count = self._gathered.images, 0
            with autograd(self.keeps_graph):
                answer = self.answer(images)
        return self.update(images, answer)
