"""Watches a learner's answers. It changes no learner and takes no labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stream_adapters.errors import AdapterError
from stream_adapters.learner import Images, Output, autograd
from stream_adapters.methods.frozen import Frozen
from stream_adapters.models.classifier import Classifier
from stream_adapters.monitor.estimate import AccuracyEstimator
from stream_adapters.monitor.sample import Sample
from stream_adapters.monitor.shift import ShiftDetector, traits
from stream_adapters.options import Options
from stream_adapters.parts.schedule import spans
from stream_adapters.parts.values import copy_state

DEFAULT_SHADOW = 1 / 16
ROUND = 112  # Frames after which both scores are renewed, wherever batches happen to end.
EXAMINED = Sample(1 / 14, "examined")


@dataclass(frozen=True)
class Signals:
    frozen_classes: NDArray[np.int64]
    """The frozen model's class for each frame that it answered, and -1 for the others."""
    shift_score: float | None
    """How far recent frames are from those since the last change. A change is declared at 1."""
    shifted: bool
    """Whether a change was declared in this batch."""
    accuracy_estimate: float | None
    """An estimate, from 0 to 1, of the share of the last 1,000 answers or so that were right."""


class Monitor:
    """`shadow` is the share of frames that the frozen model `source` answers too."""

    def __init__(self, source: Classifier, shadow: float = DEFAULT_SHADOW) -> None:
        if not 0 <= shadow <= 1:
            raise AdapterError(f"The shadow is {shadow}. Give a share of the frames, from 0 to 1.")
        self._source, self._frozen = source, Frozen("frozen", source, Options())
        self._shadow, self._frames = Sample(shadow, "shadow"), 0
        with autograd(False):
            self._detector, self._estimator = ShiftDetector(), AccuracyEstimator(source)
        # The round so far: the margins of all answers, and the examined frames with their classes.
        self._margins: list[Tensor] = []
        self._examined: list[tuple[Tensor, Tensor]] = []

    def observe(self, images: Images, output: Output, frozen: Output | None = None) -> Signals:
        """Take in a batch and its answers. With the `frozen` model's answers, no shadow pass is made."""
        batch = self._frozen.accept(images)
        for answers in (output, frozen):
            if answers is not None and answers.logits.shape != (len(batch), self._source.num_classes):
                raise AdapterError(
                    f"There are logits of shape {list(answers.logits.shape)} for {len(batch)} images and "
                    f"{self._source.num_classes} classes. Give this model's output for these images."
                )
        frozen_classes, shifted = np.full(len(batch), -1, np.int64), False
        if frozen is not None:
            frozen_classes[:] = frozen.classes.tolist()
        elif rows := self._shadow.rows(self._frames, len(batch)):
            frozen_classes[rows] = self._frozen.glance(batch[rows]).classes.tolist()
        margins = self._estimator.margins(output.logits)
        for span, ends_round in spans(self._frames, len(batch), ROUND):
            self._margins.append(margins[span])
            for row in EXAMINED.rows(self._frames, span.stop - span.start):
                self._examined.append((batch[span][row].clone(), output.classes[span][row].clone()))
            self._frames += span.stop - span.start
            if ends_round:
                shifted |= self._end_round()
        return Signals(frozen_classes, self._detector.score, shifted, self._estimator.estimate)

    def gap(self) -> None:
        """The next frame does not follow the last. A change that happened in between is still reported."""
        with autograd(False):
            self._estimator.gap()

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything that can change, as tensors and plain values."""
        state = {
            "classes": self._source.num_classes,
            "frames": self._frames,
            "margins": [torch.cat(self._margins)] if self._margins else [],
            "examined": self._examined,
            "detector": self._detector.state_dict(),
            "estimator": self._estimator.state_dict(),
        }
        with autograd(False):
            return dict(copy_state(state))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. A state that does not fit leaves the monitor as it was."""
        if (classes := state.get("classes")) != self._source.num_classes:
            raise AdapterError(
                f"The state is of a monitor of {classes} classes, not {self._source.num_classes}. "
                "Use the model that made it."
            )
        fresh, device = Monitor(self._source, self._shadow.share), self._source.device
        try:
            with autograd(False):
                state = copy_state(dict(state))
                fresh._frames = int(state["frames"])
                fresh._margins = [margins.to(device) for margins in state["margins"]]
                fresh._examined = [(image.to(device), c.to(device)) for image, c in state["examined"]]
                fresh._detector.load_state_dict(state["detector"])
                fresh._estimator.load_state_dict(state["estimator"])
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise AdapterError(f"The monitor's state is damaged ({error!r}). Start a new one.") from error
        vars(self).update(vars(fresh))

    def _end_round(self) -> bool:
        examined, margins = self._examined, torch.cat(self._margins)
        self._examined, self._margins = [], []
        looks, opinions = [], []
        with autograd(False):
            # A model that takes any size may have been given several.
            for _, alike in groupby(examined, lambda pair: pair[0].shape):
                images, classes = map(torch.stack, zip(*alike, strict=True))
                looks.append(traits(images))
                opinions.append(self._estimator.opinions(images, classes))
            self._estimator.add(margins, torch.cat(opinions))
            return self._detector.add(torch.cat(looks))
