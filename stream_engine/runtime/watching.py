"""A stream's monitor, where there is one."""

from typing import Any

from torch import Tensor

from stream_adapters import Output
from stream_adapters.models.classifier import Classifier
from stream_adapters.monitor import Monitor


class Watching:
    def __init__(self, model: Classifier, shadow: float | None) -> None:
        self._classes, self._monitor = model.num_classes, None if shadow is None else Monitor(model, shadow)
        self.gauges: dict[str, float] = {}

    def observe(self, images: Tensor, adapted: Output, frozen: Output | None) -> tuple[list[int], bool]:
        """The frozen model's class for each frame, or -1, and whether a shift was found."""
        if self._monitor is None:
            return [-1] * len(images), False
        signals = self._monitor.observe(images, self._among_own(adapted), frozen)
        readings = {"shift_score": signals.shift_score, "estimated_accuracy_ratio": signals.accuracy_estimate}
        self.gauges = {name: value for name, value in readings.items() if value is not None}
        return signals.frozen_classes.tolist(), signals.shifted

    def gap(self) -> None:
        if self._monitor:
            self._monitor.gap()

    def state_dict(self) -> dict[str, Any] | None:
        return self._monitor.state_dict() if self._monitor else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if self._monitor and state:
            self._monitor.load_state_dict(state)

    def _among_own(self, output: Output) -> Output:
        """The frozen model knows nothing of classes that were added."""
        if output.logits.shape[1] == self._classes:
            return output
        logits = output.logits[:, : self._classes]
        classes = output.classes.where(output.classes < self._classes, logits.argmax(1))
        return Output(logits, logits.softmax(1), classes, output.features)
