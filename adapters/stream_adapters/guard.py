"""A wrapper for any learner that keeps bad frames out of it, and steps in when it fails. See docs/auto.md."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from stream_adapters.batch_learner import BatchLearner
from stream_adapters.class_list import spread_out
from stream_adapters.labels import Label, Labels
from stream_adapters.learner import Answer, Images, Learner, Output, Pending, autograd, plain_answer
from stream_adapters.methods.frozen import Frozen
from stream_adapters.parts import screen
from stream_adapters.parts.screen import Marks, chosen
from stream_adapters.parts.values import Values
from stream_adapters.parts.watch import NOTABLE_PREFERENCE, Watch

Kind = Literal["blank", "frozen_picture", "non_finite", "collapse", "worse_than_frozen", "recovered"]
Action = Literal["skipped", "rolled_back", "reset", "resumed"]
Flaw = Literal["blank", "frozen_picture", "non_finite"]

PROBE_EVERY = 4  # The frozen model answers one frame in this many.
SNAPSHOT_EVERY = 1024  # Frames without trouble after which the state counts as good.
RETRY_EVERY = 512  # Frames after which a learner that is still losing starts again.
PAUSE = 2048  # Frames for which a second collapse in a row suspends the learner. Each further one: 4 times.
STREAK = 8  # Blank or repeated frames in a row that make an event.
KEPT_EVENTS = 256
FLAGS = ("uses_labels", "adds_classes", "learns_features")


class GuardEvent(NamedTuple):
    """`frame` counts the frames that the guard had been given to learn from."""

    frame: int
    kind: Kind
    action: Action


@dataclass(frozen=True)
class _Work:
    flaws: list[Flaw | None]
    pending: Pending | None = None
    diverged: bool = False
    probes: tuple[Tensor, Tensor, Tensor] | None = None  # images, frozen logits, the learner's logits
    losing: bool = False
    output: Output | None = None  # the learner's, if that is the one to give


class Guard(Learner[Any]):
    """Answers as `learner` does until that fails, then with the frozen model until it has recovered."""

    def __init__(self, learner: Learner[Any]) -> None:
        self.learner, self._wrapped = learner, False
        vars(self).update({flag: getattr(learner, flag) for flag in FLAGS})
        super().__init__(learner.name, learner.source, learner.options, learner.seed)
        self.frames, self.version = learner.frames, learner.version

    @property
    def events(self) -> list[GuardEvent]:
        """The latest events, oldest first."""
        return [GuardEvent(*event) for event in self._log["events"]]

    @property
    def counts(self) -> dict[Kind, int]:
        """How many events of each kind there have been."""
        return dict(self._log["counts"])

    @property
    def skipped(self) -> dict[Flaw, int]:
        """How many frames were answered but kept from the learner, by reason."""
        return dict(self._log["skipped"])

    @property
    def fallen_back(self) -> bool:
        """Whether the frozen model is giving the answers."""
        return bool(self._state["losing"] or self._state["paused"])

    @property
    def class_names(self) -> list[str]:
        return self.learner.class_names

    @property
    def feature_size(self) -> int:
        return self.learner.feature_size

    @property
    def embedding_version(self) -> tuple[int, int]:
        jumps = sum(count for kind, count in self.counts.items() if kind not in ("blank", "frozen_picture"))
        era, version = self.learner.embedding_version
        return jumps + era, 0 if self.fallen_back else version

    def build(self) -> None:
        if self._wrapped:
            self.learner.reset()
        self._wrapped = True
        self.model = self.keep("learner", self.learner).model
        values = partial(Values, self.source.device)
        self._watch = self.keep("watch", Watch(self.source.num_classes, self.source.device))
        start = values(previous=None, streak=0, losing=False, calm=0, good=None, strikes=0, paused=0)
        self._state = self.keep("guard", start)
        counts, skipped = dict.fromkeys(get_args(Kind), 0), dict.fromkeys(get_args(Flaw), 0)
        self._log = self.keep("log", values(events=[], counts=counts, skipped=skipped))

    def boundary(self) -> None:
        self.learner.boundary()

    def gap(self) -> None:
        self._state.update(previous=None, streak=0)
        self.learner.gap()

    def gauges(self) -> dict[str, float]:
        return self.learner.gauges()

    def embed(self, images: Images) -> Tensor:
        if not self.fallen_back:
            return self.learner.embed(images)
        with autograd(False):
            return self.source.quick.embed(self.accept(images))

    def glance(self, images: Images) -> Output:
        if not self.fallen_back:
            return self.learner.glance(images)
        with autograd(False):
            return self._output(plain_answer(self.source, self.accept(images)))

    def answer(self, images: Tensor) -> Answer:
        blanks, repeats = screen.blank(images), screen.frozen(images, self._state["previous"])
        flaws: list[Flaw | None] = [
            "blank" if blank else "frozen_picture" if repeat else None
            for blank, repeat in zip(blanks, repeats, strict=True)
        ]
        if self._state["paused"]:
            return replace(plain_answer(self.source, images), work=_Work(flaws))
        flawed = blanks | repeats
        output, pending = self._ask(images, flawed)
        logits, losing, probes, diverged = output.logits, self.fallen_back, None, False
        stand_in: Answer | None = None  # the frozen model's answer, if that is the one to give
        if not (finite := _finite_rows(output)).all():
            stand_in = plain_answer(self.source, images)
            # Where the frozen model fails too, the frame is at fault and not the learner.
            diverged = bool((_finite_rows(self._output(stand_in)) & ~finite).any())
            flaws, pending = [flaw or "non_finite" for flaw in flaws], None
        elif not (isinstance(self.learner, Frozen) or getattr(self.learner, "checks_itself", False)):
            due = (np.arange(len(images)) + self.frames) % PROBE_EVERY == 0
            rows = ~flawed if losing else due & ~flawed
            everything = plain_answer(self.source, images) if losing else None
            if rows.any():
                shown, adapted = chosen(images, rows), chosen(logits, rows)
                frozen = self.source.quick(shown) if everything is None else chosen(everything.logits, rows)
                probes = shown, frozen, adapted
                losing = self._watch.losing(frozen, adapted, self._stands_for(len(frozen)), losing)
            if losing:
                stand_in = everything or plain_answer(self.source, images)
        work = _Work(flaws, pending, diverged, probes, losing, output if stand_in is None else None)
        if stand_in is None:
            return Answer(logits, work=work)
        smoothed = None if output.smoothed is None else self._output(stand_in).classes
        if (classes := len(self.class_names)) > self.source.num_classes:
            own = range(self.source.num_classes)
            stand_in = replace(stand_in, logits=spread_out(stand_in.logits, own, classes))
        return replace(stand_in, smoothed=smoothed, work=work)

    def learn(self, pending: Pending, labels: Labels | None = None) -> None:
        flaws = pending.answer.work.flaws
        known = zip(self._read(labels, len(flaws)), flaws, strict=False)
        super().learn(pending, [None if flaw else label for label, flaw in known] or None)

    def study(self, images: Tensor, labels: list[Label]) -> int:
        if self._state["paused"]:
            return 0
        blanks = screen.blank(images).tolist()
        sound = [None if blank else label for label, blank in zip(labels, blanks, strict=True)]
        updates = self.learner.teach(images, sound)
        return updates + (0 if self.learner.is_finite() else self._roll_back("non_finite"))

    def update(self, images: Tensor, answer: Answer) -> int:
        work: _Work = answer.work
        self._state["previous"] = images[-1].clone()
        self._count(work.flaws)
        if self._state["paused"]:
            self._state["paused"] = max(0, self._state["paused"] - len(images))
            if not self.fallen_back:
                self._record("recovered", "resumed")
        if work.diverged:
            return self._roll_back("non_finite")
        if work.pending is None:
            return 0
        before = self.learner.version
        self.learner.learn(work.pending)
        updates = self.learner.version - before
        if type(self.learner) is Frozen:  # it has no state to go wrong
            return updates
        with autograd(False):
            return updates + self._review(work, len(work.pending.images))

    def _with_features(self, images: Tensor) -> Answer:
        """Whoever answers has given them."""
        return self.answer(images)

    def _output(self, answer: Answer) -> Output:
        return (isinstance(answer.work, _Work) and answer.work.output) or super()._output(answer)

    def _ask(self, images: Tensor, flawed: Marks) -> tuple[Output, Pending | None]:
        """The learner's answers, with flawed frames set apart so that they sway no others."""
        if not flawed.any():
            return self.learner.infer(images)
        # A batch of equal frames has no statistics to normalise with.
        look = self.learner.glance if isinstance(self.learner, BatchLearner) else self.learner.predict
        rest = look(chosen(images, flawed))
        if flawed.all():
            return rest, None
        sound, pending = self.learner.infer(chosen(images, ~flawed))
        order = flawed.argsort(stable=True).argsort()

        def merged(first: Tensor | None, second: Tensor | None) -> Any:
            return None if first is None or second is None else torch.cat([first, second])[order]

        return Output(*map(merged, vars(sound).values(), vars(rest).values())), pending

    def _review(self, work: _Work, frames: int) -> int:
        """Act on what the batch showed. Return the number of times that the learner's state was replaced."""
        if not self.learner.is_finite():
            return self._roll_back("non_finite")
        was_losing, collapsed = self.fallen_back, self.learner.collapsed()
        if work.probes is not None:
            images, frozen, adapted = work.probes
            stands_for = self._stands_for(len(images))
            self._watch.add(frozen, adapted, stands_for)
            collapsed |= self._watch.collapsed(images, stands_for, self._both)
        self._state["losing"] = work.losing
        self._state["calm"] += frames
        if collapsed:
            strikes = self._state["strikes"]
            pause = PAUSE * 4 ** min(strikes - 1, 3) if strikes else 0
            self._state.update(strikes=strikes + 1, paused=pause)
            return self._roll_back("collapse")
        if work.losing and not was_losing:
            return self._roll_back("worse_than_frozen")
        if was_losing and not work.losing:
            self._record("recovered", "resumed")
            self._state["calm"] = 0
        elif work.losing and self._state["calm"] >= RETRY_EVERY:
            return self._roll_back(None)
        elif self._state["calm"] >= SNAPSHOT_EVERY and self._watch.preference() < NOTABLE_PREFERENCE:
            self._state.update(good=self.learner.snapshot(), calm=0, strikes=0)
        return 0

    def _roll_back(self, kind: Kind | None) -> int:
        """A good state is used once: trouble before the next one is taken starts the learner afresh."""
        good = self._state["good"]
        if good is None:
            self.learner.reset()
        else:
            self.learner.revert(good)
        self.model = self.learner.model
        self._state.update(good=None, calm=0)
        self._watch.forget_shares()
        if kind is not None:
            self._record(kind, "reset" if good is None else "rolled_back")
        return 1

    def _count(self, flaws: list[Flaw | None]) -> None:
        streak, skipped = self._state["streak"], self.skipped
        for offset, flaw in enumerate(flaws):
            streak = streak + 1 if flaw else 0
            if flaw:
                skipped[flaw] += 1
                if streak == STREAK:
                    self._record(flaw, "skipped", offset)
        self._state["streak"], self._log["skipped"] = streak, skipped

    def _record(self, kind: Kind, action: Action, offset: int = 0) -> None:
        self._log["events"] = [*self._log["events"], (self.frames + offset, kind, action)][-KEPT_EVENTS:]
        self._log["counts"] = self.counts | {kind: self.counts[kind] + 1}

    def _stands_for(self, probes: int) -> int:
        return probes if self.fallen_back else probes * PROBE_EVERY

    def _both(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self._fresh.glance(images).logits, self.learner.glance(images).logits

    @cached_property
    def _fresh(self) -> Learner[Any]:
        return type(self.learner)(self.name, self.source, self.options)


def _finite_rows(result: Output) -> Marks:
    values = result.logits if result.features is None else torch.cat([result.logits, result.features], 1)
    return np.asarray(np.isfinite(values.numpy(force=True)).all(1))
