"""The baseline that every other method is measured against."""

from torch import Tensor

from stream_adapters.learner import Answer, Learner
from stream_adapters.options import Options


class Frozen(Learner[Options]):
    """The model as it was trained, with no adaptation."""

    shares_passes = True
    replays = True

    def build(self) -> None:
        self.model = self.source

    def answer(self, images: Tensor) -> Answer:
        return Answer(self.model.quick(images))

    def update(self, images: Tensor, answer: Answer) -> int:
        return 0
