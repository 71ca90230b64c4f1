"""One learner per stream on one shared model, which is what an adapter actor is."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_adapters.device import pick_device, wait_for
from stream_adapters.guard import Flaw, Guard, GuardEvent, Kind
from stream_adapters.learner import Pending
from stream_adapters.models.classifier import Classifier
from stream_adapters.registry import Method


@dataclass(frozen=True)
class Answers:
    """A batch's results as arrays, keyed by output column."""

    columns: dict[str, NDArray[Any]]
    version: int
    seconds: float


@dataclass(frozen=True)
class GuardReport:
    """Totals so far, and the events of the latest batch."""

    counts: Mapping[Kind, int]
    skipped: Mapping[Flaw, int]
    fallen_back: bool
    events: list[GuardEvent]


@dataclass(frozen=True)
class Learned:
    version: int
    seconds: float
    guard: GuardReport | None


@dataclass(frozen=True)
class AdapterPlan:
    model: Classifier
    methods: Mapping[str, Method]
    seed: int
    top_k: int | None
    probs: bool


class AdapterHost:
    """Calls come one at a time: for each stream `infer`, then `learn`, so the answer need not wait."""

    def __init__(self, plan: AdapterPlan, device: str) -> None:
        self._plan, self.device = plan, pick_device(device)
        model = plan.model.on(self.device)
        self.learners = {stream: method.learner(model, plan.seed) for stream, method in plan.methods.items()}
        self._pending: dict[str, Pending] = {}

    def infer(self, stream: str, pixels: NDArray[np.uint8]) -> Answers:
        started, learner = time.perf_counter(), self.learners[stream]
        output, self._pending[stream] = learner.infer(pixels.transpose(0, 3, 1, 2))
        columns = {
            "class_id": output.classes,
            "confidence": output.probs.gather(1, output.classes[:, None])[:, 0],
        }
        if output.smoothed is not None:
            columns["smoothed_class_id"] = output.smoothed
        if self._plan.top_k:
            top = output.probs.topk(min(self._plan.top_k, output.probs.shape[1]))
            columns |= {"top_class_ids": top.indices, "top_probs": top.values}
        if self._plan.probs:
            columns["probs"] = output.probs
        arrays = {name: tensor.cpu().numpy() for name, tensor in columns.items()}
        if not np.isfinite(arrays["confidence"]).all():
            raise FloatingPointError("the model's output is no longer finite; try a lower learning rate")
        return Answers(arrays, learner.version, time.perf_counter() - started)

    def learn(self, stream: str) -> Learned:
        started, learner = time.perf_counter(), self.learners[stream]
        before = learner.frames
        learner.learn(self._pending.pop(stream))
        wait_for(self.device)  # or the update's time would be charged to the next answer
        report = None
        if isinstance(learner, Guard):
            events = [event for event in learner.events if event.frame >= before]
            report = GuardReport(learner.counts, learner.skipped, learner.fallen_back, events)
        return Learned(learner.version, time.perf_counter() - started, report)
