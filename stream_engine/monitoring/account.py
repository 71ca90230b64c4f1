"""All that is known of one stream. The supervisor writes it; other threads only read."""

import logging
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from stream_adapters.guard import Flaw, Kind
from stream_engine.monitoring.events import COUNTED_KINDS, KEPT_EVENTS, Event, describe_guard
from stream_engine.monitoring.ledger import Ledger
from stream_engine.monitoring.scores import Scores
from stream_engine.monitoring.tallies import Histogram, Mean, Rate
from stream_engine.runtime.effort import Effort
from stream_engine.runtime.job import Stream
from stream_engine.runtime.messages import Answers, Condition, Learned
from stream_engine.state.checkpoint import Record
from stream_sources.feed import DROP_REASONS, Batch, Row
from stream_sources.labels import UNLABELLED, Classes

log = logging.getLogger("stream_engine")

_PREVIEW_SECONDS = 0.5


@dataclass(frozen=True)
class Latest:
    """A recent frame's answer. If the live page is served, it is a frame whose picture is kept."""

    frame: int
    class_name: str
    confidence: float
    instance: str | None


class Account:
    """Counts begin with the process, and no frame is counted twice when it is replayed."""

    def __init__(self, name: str, stream: Stream, record: Record) -> None:
        self.name, self.stream, guarded = name, stream, stream.plan.method.guard
        self.phase = "starting"
        """Then running, offline or recovering, and at last ended or failed."""
        self.condition, self.updates = Condition(record.version), 0
        self.frames, self.next_frame = 0, record.delivered.frame
        self.dropped = Counter(dict.fromkeys((*DROP_REASONS, "failed"), 0))
        self.skipped = Counter[str](dict.fromkeys(get_args(Flaw) if guarded else (), 0))
        self.guard_events = Counter[str](dict.fromkeys(get_args(Kind) if guarded else (), 0))
        self.event_counts, self.events = dict.fromkeys(COUNTED_KINDS, 0), deque(record.events, KEPT_EVENTS)
        self.stage_seconds, self.gap_seconds = dict.fromkeys(("decode", "infer", "learn"), 0.0), 0.0
        self.latency, self.rate, self.confidence = Histogram(), Rate(), Mean()
        self.ledger, self.scores = Ledger(record.ledger), Scores(stream.model.num_classes, stream.flagged)
        self._added: Sequence[str] | None = None
        self.know(())
        self.effort = Effort()
        self.latest: Latest | None = None
        self.pictures: deque[tuple[int, bytes]] = deque(maxlen=4)
        """The latest few by frame, so that a page gets the one that its prediction is about."""
        self.lag: float | None = None
        self.answered_at: float | None = None
        self.history: deque[dict[str, Any]] = deque()
        self._previewed_at = 0.0
        self._interrupted_at: float | None = None

    @property
    def running(self) -> bool:
        return self.phase not in ("ended", "failed")

    def note(self, kind: str, message: str, level: int = logging.WARNING) -> None:
        self.events.append(Event(time.time(), self.next_frame, self.condition.version, kind, message))
        if kind in self.event_counts:
            self.event_counts[kind] += 1
        log.log(level, "%s, near frame %d: %s", self.name, self.next_frame, message)

    def note_classes(self, known: int) -> None:
        if new := self.class_names[known:]:
            self.note("new_class", f"New from labels: {', '.join(new[:10])}.", logging.INFO)

    def wants_preview(self) -> bool:
        if wanted := self._previews and time.monotonic() - self._previewed_at >= _PREVIEW_SECONDS:
            self._previewed_at = time.monotonic()
        return wanted

    def know(self, added: Sequence[str]) -> None:
        """Follow the learner's list of the classes beyond the model's own."""
        if tuple(added) != self._added:
            model, self._added = self.stream.model, tuple(added)
            self.class_names = [*model.class_names, *added]
            self.classes = (
                Classes(self.class_names, model.card.aliases) if added else self.stream.feed.classes
            )
            for name, scores in self.scores.classes.items():
                scores.class_id = self.classes.find(name)

    def labelled(self, row: Row) -> Row:
        """The row with the id of its label, if that names an added class."""
        found = (
            self.classes.find(row.label_name)
            if self._added and row.label == UNLABELLED and row.label_name
            else None
        )
        return row if found is None else row._replace(label=found)

    def stands(self, condition: Condition) -> None:
        self.condition = condition
        self.know(condition.added_classes)

    def taken(self, batch: Batch) -> None:
        self.dropped.update(batch.dropped)
        self.stage_seconds["decode"] += batch.decode_seconds
        for warning in batch.warnings:
            if not batch.connected:
                self.note("camera", warning)
            else:
                log.warning("%s: %s", self.name, warning)
        if batch.rows:
            self.rate.start()
        elif self.stream.source.live and not batch.connected and (self.phase == "running" or batch.warnings):
            self.phase = "offline"
        elif self.stream.kind == "watched":  # it may be long before a file comes
            self.phase = "running"
        if batch.gap is not None and self._interrupted_at is None:
            self._gap(batch.gap, logging.INFO)  # the source has said so itself

    def answered(self, rows: Sequence[Row], answers: Answers, age: float) -> None:
        columns, frames = answers.columns, np.array([row.frame for row in rows])
        self.phase, self.lag, self.answered_at = "running", max(0.0, age), time.time()
        if self._interrupted_at is not None:
            self._gap(self.answered_at - self._interrupted_at, logging.WARNING)
        self.frames, self.next_frame = self.frames + len(rows), rows[-1].frame + 1
        self.rate.reach(self.frames)
        self.latency.observe(self.lag)
        self.stage_seconds["infer"] += answers.seconds
        self.confidence.add(columns["confidence"])
        self.ledger.write(
            frames,
            version=columns["model_version"],
            class_id=columns["class_id"],
            adapted=answers.adapted,
            frozen=-1,
            label=(labels := [row.label for row in rows]),
        )
        self.scores.count_answers(columns["class_id"])
        if max(labels) != UNLABELLED:
            self.scores.count_labels(self.ledger.read(frames)[1])
        if answers.preview:
            self.pictures.append((rows[-1].frame, answers.preview))
        if answers.preview or not self._previews:
            name = self.class_names[columns["class_id"][-1]]
            instance = columns["instance"][-1] if "instance" in columns else None
            self.latest = Latest(rows[-1].frame, name, float(columns["confidence"][-1]), instance)

    def learned(self, rows: Sequence[Row], learned: Learned) -> None:
        self.updates += max(0, learned.condition.version - self.condition.version)
        known = len(self.class_names)
        self.stands(learned.condition)
        self.note_classes(known)
        self.stage_seconds["learn"] += learned.seconds
        self.skipped.update(learned.skipped)
        if max(learned.frozen) >= 0:
            frames, frozen = np.array([row.frame for row in rows]), np.array(learned.frozen)
            sampled = (frozen >= 0) & self.ledger.read(frames)[0]
            self.ledger.write(frames[sampled], frozen=frozen[sampled])
            self.scores.count_shadow(self.ledger.read(frames[sampled])[1])
        for event in learned.guard_events:
            self.guard_events[event.kind] += 1
            self.note(*describe_guard(event))
        if learned.shifted:
            self.note("shift", "The frames have changed: a new condition, or a new scene.", logging.INFO)
        if learned.shrunk_to:
            self.note(
                "out_of_memory", f"Memory ran out. Batches now go {learned.shrunk_to} frames at a time."
            )

    def label(self, labels: dict[int, int]) -> dict[str, int]:
        """Score late labels, by frame. A frame counts once, so that sending them again does no harm."""
        frames, classes = np.array(list(labels), np.int64), np.array(list(labels.values()), np.int64)
        known, entries = self.ledger.read(frames)
        new = entries["label"] == UNLABELLED
        self.ledger.write(frames[known][new], label=classes[known][new])
        self.scores.count_labels(self.ledger.read(frames[known][new])[1])
        return {"scored": int(new.sum()), "repeated": int((~new).sum()), "unknown": int((~known).sum())}

    def interrupted(self, role: str, reason: str) -> None:
        self.phase = "recovering"
        if self.stream.source.live and self._interrupted_at is None:
            self._interrupted_at = self.answered_at
        self.note("restart", f"The {role} actor {reason}, and is being replaced.")

    def end(self, error: Exception | None) -> None:
        self.phase = "failed" if error else "ended"
        if error:
            self.note("failed", str(error), logging.DEBUG)

    @property
    def _previews(self) -> bool:
        return self.stream.settings.metrics_port is not None

    def _gap(self, seconds: float, level: int) -> None:
        self.gap_seconds, self._interrupted_at = self.gap_seconds + seconds, None
        self.note("gap", f"Frames are back after a gap of {seconds:.1f} s.", level)
