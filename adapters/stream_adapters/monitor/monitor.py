"""Watches a learner's answers. It changes no learner and takes no labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stream_adapters.errors import AdapterError
from stream_adapters.learner import Output
from stream_adapters.methods.frozen import Frozen
from stream_adapters.models.classifier import Classifier
from stream_adapters.monitor.sample import Sample
from stream_adapters.options import Options
from stream_adapters.parts.restoration import spectrum
from stream_adapters.parts.values import Values

DEFAULT_SHADOW = 1 / 16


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
        self._frozen, self._shadow = Frozen("frozen", source, Options()), Sample(shadow, "shadow")
        self._state = Values(source.device, frames=0, confidence=None, recent=None, baseline=None)

    def observe(self, images: Tensor, output: Output, frozen: Output | None = None) -> Signals:
        """Take in a batch and its answers. With the `frozen` model's answers at hand, no shadow pass is made."""
        state, classes = self._state, np.full(len(images), -1, np.int64)
        if frozen is not None:
            classes[:] = frozen.classes.tolist()
        elif rows := self._shadow.rows(state["frames"], len(images)):
            classes[rows] = self._frozen.glance(images[rows]).classes.tolist()
        state["frames"] += len(images)
        state.follow("confidence", float(output.probs.amax(1).mean()), min(1, len(images) / 500))
        levels = spectrum(images).mean(0)
        state.follow("recent", levels, min(1, len(images) / 64))
        state.follow("baseline", levels, len(images) / state["frames"])
        if state["frames"] < 256:
            return Signals(classes, None, False, None)
        score = float(torch.dist(state["recent"], state["baseline"])) / 3
        if score >= 1:
            state["baseline"] = state["recent"] = levels
        return Signals(classes, score, score >= 1, state["confidence"])

    def gap(self) -> None:
        """The next frame does not follow the last."""
        self._state["recent"] = self._state["baseline"]

    def state_dict(self) -> dict[str, Any]:
        return self._state.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state.load_state_dict(dict(state))
