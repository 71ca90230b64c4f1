"""One stream inside an adapter: its learner, and all that goes with it."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stream_adapters import Guard, Output, Teachable
from stream_adapters.device import wait_for
from stream_adapters.graphs.cache import forget
from stream_adapters.learner import Pending
from stream_adapters.methods.frozen import Frozen
from stream_adapters.models.classifier import Classifier
from stream_adapters.options import Options
from stream_engine.examples import Examples
from stream_engine.runtime.limit import BatchLimit
from stream_engine.runtime.messages import Answers, Condition, Cue, Learned, Plan
from stream_engine.runtime.pictures import encoded
from stream_engine.runtime.recognition import Recognition
from stream_engine.runtime.teaching import Teaching
from stream_engine.runtime.watching import Watching
from stream_engine.state.encoding import decode, encode

_GAUGE_SECONDS = 1.0

Labels = list[int | str | None]


class _Answered(NamedTuple):
    images: Tensor
    adapted: Output
    frozen: Output | None
    pending: Pending | None
    labels: Labels | None


class Adaptation:
    """Calls come one at a time. For each batch `infer`, then `learn`, so that the answer need not wait."""

    def __init__(self, model: Classifier, plan: Plan) -> None:
        self._plan, self.learner = plan, plan.method.learner(model, plan.seed)
        self._frozen = Frozen("frozen", model, Options())
        self._watching, self._limit = Watching(model, plan.shadow), BatchLimit()
        self._recognition, self._teaching = (
            Recognition(self.learner, plan),
            Teaching(self.learner, plan.examples),
        )
        self._inner = self.learner.learner if isinstance(self.learner, Teachable) else self.learner
        self._guard = self._inner if isinstance(self._inner, Guard) else None
        self.version, self.learning, self.in_shadow = 0, True, plan.in_shadow
        self._answered: _Answered | None = None
        self._news, self._gauges, self._gauged_at = Learned(), dict[str, float](), 0.0

    def begin(self, data: bytes | None, version: int | None) -> Condition:
        """Continue from a snapshot, if there is one, and under a new `version` if that is given."""
        state = decode(data) if data else {}
        self.version = state.get("version", 0) if version is None else version
        if "learner" in state:  # a change of model leaves only what is carried over
            self.learner.load_state_dict(state["learner"])
            self._watching.load_state_dict(state["monitor"])
            self.learning, self._limit = state["learning"], BatchLimit(**state["limit"])
            if state["planned_in_shadow"] == self._plan.in_shadow:  # or the user has since chosen otherwise
                self.in_shadow = state["in_shadow"]
        self._recognition.begin(state)
        with self._counting_updates():
            self._teaching.begin(state)
        return self.condition()

    def snapshot(self) -> tuple[int, bytes]:
        state = {
            "learner": self.learner.state_dict(),
            "monitor": self._watching.state_dict(),
            "version": self.version,
            "learning": self.learning,
            "in_shadow": self.in_shadow,
            "planned_in_shadow": self._plan.in_shadow,
            "limit": asdict(self._limit),
        }
        return self.version, encode(state | self._recognition.state_dict() | self._teaching.state_dict())

    def condition(self, staleness: float = 0) -> Condition:
        """The learner's gauges take time, and may be so many seconds old."""
        if time.monotonic() - self._gauged_at >= staleness:
            self._gauges, self._gauged_at = (
                self.learner.gauges() | self._recognition.gauges(),
                time.monotonic(),
            )
        fallen_back, gauges = (
            self._guard.fallen_back if self._guard else None,
            self._gauges | self._watching.gauges,
        )
        return Condition(self.version, self.learning, self.in_shadow, fallen_back, gauges, self._added)

    def accept(self, pixels: NDArray[np.uint8]) -> Tensor:
        return self.learner.accept(pixels.transpose(0, 3, 1, 2))

    def infer(self, pixels: NDArray[np.uint8], cue: Cue, accepted: Tensor | None = None) -> Answers:
        """A batch that does not fit the device's memory is answered, and learned from, in parts."""
        started, parts, start = time.perf_counter(), [], 0
        if cue.after_gap:
            self.learner.gap()
            self._watching.gap()
        while start < len(pixels):
            self._follow_up()
            span = slice(start, start + (self._limit.frames or len(pixels)))
            try:
                images = self.accept(pixels[span]) if accepted is None else accepted[span]
                parts.append(self._answer(pixels[span], images, cue, span))
                start = span.stop
            except torch.OutOfMemoryError:
                forget()
                self._news.shrunk_to = self._limit.shrink(len(pixels[span]))
                if not self._news.shrunk_to:
                    raise
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if not np.isfinite(columns["confidence"]).all():
            raise FloatingPointError("the model's output is no longer finite; try a lower learning rate")
        chosen = [self._teaching.class_id(name) for name in self._plan.saved_classes]
        saved = [row for row, index in enumerate(columns["class_id"] if chosen else ()) if index in chosen]
        pictures = {cue.frames[row]: encoded(pixels[row], ".png") for row in saved}
        preview = encoded(pixels[-1], ".jpg") if cue.wants_preview else None
        adapted = columns.pop("adapted")
        return Answers(columns, adapted, self._added, time.perf_counter() - started, pictures, preview)

    def learn(self) -> Learned:
        started = time.perf_counter()
        self._follow_up()
        self._limit.count_batch()
        wait_for(self.learner.source.device)  # or the update's time would be charged to the next answer
        news, self._news = self._news, Learned()
        return replace(news, condition=self.condition(_GAUGE_SECONDS), seconds=time.perf_counter() - started)

    def switch(self, learning: bool | None, in_shadow: bool | None) -> None:
        if learning and not self.learning:
            self.learner.gap()
        self.learning = self.learning if learning is None else learning
        self.in_shadow = self.in_shadow if in_shadow is None else in_shadow

    def revert(self, data: bytes | None) -> None:
        """Go back to a snapshot's learner, or to a new one. The gallery and the taught classes stay."""
        saved = decode(data) if data else {}
        if (state := saved.get("learner")) is None:
            self._inner.reset()
        else:
            self._inner.load_state_dict(
                state["learner"] if self._plan.method.teach and "taught" in state else state
            )
        if not self._plan.method.teach:  # a method that adds classes itself has gone back on them too
            self._teaching.begin(saved)
        self.learner.gap()
        self.version += 1

    def boundary(self) -> None:
        self.learner.boundary()

    def label(self, labels: dict[int, int | str]) -> int:
        """Return the number of frames that were learned from."""
        with self._counting_updates():
            return self._teaching.label(labels) if self.learning else 0

    def teach(self, examples: Examples) -> None:
        with self._counting_updates():
            self._teaching.show(examples)

    def forget(self, name: str) -> None:
        self._teaching.forget(name)
        self.version += 1

    def suggestions(self) -> list[dict[str, Any]]:
        return self._teaching.suggestions()

    def enrol(self, examples: Examples) -> int:
        return self._recognition.enrol(examples)

    @property
    def _added(self) -> list[str]:
        return self.learner.class_names[self.learner.source.num_classes :]

    @contextmanager
    def _counting_updates(self) -> Iterator[None]:
        before = self.learner.version
        yield
        self.version += self.learner.version - before

    def _answer(
        self, pixels: NDArray[np.uint8], images: Tensor, cue: Cue, span: slice
    ) -> dict[str, NDArray[Any]]:
        plan, pending = self._plan, None
        if self.learning and cue.learns:
            adapted, pending = self.learner.infer(images)
        else:
            hurried = not cue.learns and plan.method.kind.answers_slowly
            adapted = self.learner.glance(images) if hurried else self.learner.predict(images)
        frozen = self._frozen.predict(images) if self.in_shadow else None
        if plan.method.kind is Frozen and not plan.method.teach:
            frozen = adapted
        output = frozen if frozen and self.in_shadow else adapted
        tensors = {
            "adapted": adapted.classes,
            "class_id": output.classes,
            "confidence": output.probs.gather(1, output.classes[:, None])[:, 0],
            "smoothed_class_id": output.smoothed,
            "probs": output.probs if plan.probs else None,
            "embedding": output.features if plan.embedding else None,
        }
        if plan.top_k:
            top = output.probs.topk(min(plan.top_k, output.probs.shape[1]))
            tensors |= {"top_class_ids": top.indices, "top_probs": top.values}
        columns = {name: tensor.cpu().numpy() for name, tensor in tensors.items() if tensor is not None}
        columns["model_version"] = np.full(len(pixels), 0 if self.in_shadow else self.version)
        columns |= self._recognition.columns(adapted.features)
        if plan.takes_labels:
            self._teaching.saw(cue.frames[span], pixels, adapted)
        labels = cue.labels[span] if cue.labels and self.learning else None
        self._answered = _Answered(
            images, adapted, frozen, pending, labels and self._teaching.spelled(labels)
        )
        return columns

    def _follow_up(self) -> None:
        """Watch, and learn from, the frames answered last. If memory runs out, they are passed over."""
        if (answered := self._answered) is None:
            return
        self._answered, frozen = None, [-1] * len(answered.images)
        try:
            frozen, shifted = self._watching.observe(answered.images, answered.adapted, answered.frozen)
            self._news.shifted |= shifted
            with self._counting_updates():
                if answered.pending:
                    self._update(answered.pending, answered.labels)
                elif answered.labels:  # labels are too rare to pass over for lack of time
                    self.learner.teach(answered.images, answered.labels)
        except torch.OutOfMemoryError:
            forget()
            self._news.shrunk_to = self._limit.shrink(len(frozen))
        self._news.frozen += frozen

    def _update(self, pending: Pending, labels: Labels | None) -> None:
        guard = self._guard
        frames, skipped = (guard.frames, Counter[Any](guard.skipped)) if guard else (0, Counter[Any]())
        self.learner.learn(pending, labels)
        if guard:
            self._news.guard_events += [event for event in guard.events if event.frame >= frames]
            self._news.skipped += Counter[Any](guard.skipped) - skipped
