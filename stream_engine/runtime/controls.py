"""What an operator can do to a running engine. Any thread may call these; each waits until it is done."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, Literal

import numpy as np

from stream_adapters.errors import nearest
from stream_adapters.user_code import names_a_file
from stream_engine.errors import RunError, UsageError
from stream_engine.examples import read_examples
from stream_engine.runtime.engine import Engine
from stream_engine.runtime.job import class_name
from stream_engine.runtime.lane import Lane
from stream_engine.runtime.request import Request

Switch = Literal["freeze", "resume", "shadow", "promote"]

WAIT_SECONDS = 120
_SWITCHES: dict[Switch, tuple[bool | None, bool | None, str]] = {
    "freeze": (False, None, "An operator froze the learner: it answers as it is, and learns nothing."),
    "resume": (True, None, "An operator let the learner go on learning."),
    "shadow": (None, True, "An operator put the learner in the shadow: the frozen model answers."),
    "promote": (None, False, "An operator promoted the learner: it gives the answers."),
}


class Controls:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def lane(self, name: str | None) -> Lane:
        """The stream of that name, which may be left out if there is only one."""
        lanes = self._engine.lanes
        if name is None and len(lanes) == 1:
            return next(iter(lanes.values()))
        if name is None or name not in lanes:
            problem = (
                "Name a stream." if name is None else f"There is no stream {name!r}.{nearest(name, lanes)}"
            )
            raise UsageError(f"{problem} The streams: {', '.join(list(lanes)[:20]) or 'none yet'}.")
        return lanes[name]

    def switch(self, action: Switch, stream: str | None) -> str:
        """With no stream, all that are running."""
        learning, in_shadow, message = _SWITCHES[action]
        lanes = [self.lane(stream)] if stream else [e for e in self._engine.lanes.values() if not e.finished]
        return self._intervene(lanes, action, message, "switch", learning, in_shadow)

    def reset(self, stream: str | None) -> str:
        return self._intervene([self.lane(stream)], "reset", "An operator reset the learner.", "revert", None)

    def boundary(self, stream: str | None) -> str:
        return self._intervene(
            [self.lane(stream)], "boundary", "An operator marked a task's end.", "boundary"
        )

    def restore_points(self, lane: Lane) -> list[dict[str, float]]:
        """Newest first: the snapshot in memory, and those in checkpoints."""
        times = {
            point.version: point.time
            for point in self._engine.keeper.restore_points(lane.name, lane.stream.recipe)
        }
        if snapshot := lane.snapshot:
            times[snapshot.version] = snapshot.time
        return [{"version": version, "time": times[version]} for version in sorted(times, reverse=True)]

    def roll_back(self, stream: str | None, to: int | None) -> str:
        """To the newest restore point not after version `to`; by default, before the present one."""
        lane, keeper = self.lane(stream), self._engine.keeper
        limit, snapshot = lane.account.condition.version - 1 if to is None else to, lane.snapshot
        if snapshot is None or snapshot.version > limit:
            point = next(
                (
                    point
                    for point in keeper.restore_points(lane.name, lane.stream.recipe)
                    if point.version <= limit
                ),
                None,
            )
            if point is None:
                versions = (
                    ", ".join(str(point["version"]) for point in self.restore_points(lane)) or "none yet"
                )
                raise UsageError(
                    f"{lane.name} has no restore point that early. Those kept are of versions: {versions}. "
                    "A reset goes back to the start."
                )
            snapshot = keeper.fetch(lane.name, point)
        message = f"An operator rolled the learner back to that of version {snapshot.version}."
        return self._intervene([lane], "operator_rollback", message, "revert", snapshot.data)

    def checkpoint(self) -> int:
        return self._wait(self._run(lambda: self._engine.keeper.request()))

    def add(
        self, name: str, source: str, overrides: Mapping[str, Any], options: Mapping[str, object]
    ) -> list[str]:
        """The stream takes the engine's default model. Whoever calls never gets to name code to run."""
        job = self._engine.job
        if source == "-" or names_a_file(overrides.get("method", "")):
            raise UsageError(
                "A stream added while running cannot read standard input or use a method's file."
            )
        settings = replace(job.settings, labels=None, **overrides)
        inherited = job.options if settings.method == job.settings.method else {}
        streams = job.prepare([Request(name, source, settings, {**inherited, **options})])
        self._run(lambda: self._engine.add(streams))
        return list(streams)

    def remove(self, stream: str, forget: bool) -> None:
        """What it has learned is kept for its return, unless it is to be forgotten."""
        if not (forget and stream in self._engine.dormant):
            self._wait(self._run(lambda: self._engine.remove(self.lane(stream))))
        if forget:
            self._run(lambda: self._engine.dormant.pop(stream, None))
        self._persist()

    def label(self, labels: Iterable[tuple[str | None, int, int | str]]) -> dict[str, Any]:
        """Score (stream, frame, label), and pass them to learners that use them. A mistake refuses all."""
        by_lane: dict[Lane, dict[int, str]] = defaultdict(dict)
        for stream, frame, label in labels:
            account = (lane := self.lane(stream)).account
            name = class_name(label, account.class_names, account.classes, lane.stream.plan.takes_labels)
            if by_lane[lane].setdefault(frame, name) != name:
                raise UsageError(f"Frame {frame} of {lane.name} has two different labels. Keep one.")
        totals, added = Counter(dict.fromkeys(("scored", "repeated", "unknown", "learned"), 0)), []
        for lane, given in by_lane.items():
            known = len(lane.account.class_names)
            totals.update(self._label(lane, given))
            added += lane.account.class_names[known:]
        if added:
            self._persist()
        return dict(totals) | {"added": added}

    def teach(self, stream: str | None, name: str, images: list[bytes]) -> str:
        """Show encoded images of a class, new or not."""
        lane = self.lane(stream)
        examples = read_examples([(image, name) for image in images], lane.stream.feed.fit)
        message = f"An operator taught {name!r} with {len(examples.names)} images."
        return self._intervene([lane], "teach", message, "teach", examples)

    def forget(self, stream: str | None, name: str) -> str:
        return self._intervene(
            [self.lane(stream)], "forget", f"An operator had {name!r} forgotten.", "forget", name
        )

    def suggestions(self, stream: str | None) -> list[dict[str, Any]]:
        """Recent frames that are worth naming."""
        found: list[dict[str, Any]] = self._wait(self._run(lambda: self.lane(stream).ask("suggestions")))
        return found

    def enrol(self, stream: str | None, name: str, images: list[bytes]) -> int:
        """Add encoded images of one object to a stream's gallery. Return the number that were new."""
        lane = self.lane(stream)
        examples = read_examples([(image, name) for image in images], lane.stream.feed.fit)

        def done(count: int) -> int:
            lane.account.note("enrol", f"An operator enrolled {count} images of {name!r}.", logging.INFO)
            return count

        count: int = self._wait(self._run(lambda: lane.act("enrol", examples, then=done)))
        self._persist()
        return count

    def prediction(self, stream: str | None, frame: int) -> dict[str, Any]:
        """What was said of a recent frame, by which version, and the events that had led to that version."""
        account = self.lane(stream).account
        known, entries = account.ledger.read(np.array([frame]))
        found: dict[str, Any] = {"stream": account.name, "frame": frame}
        if known[0]:
            names = {key: int(entries[key][0]) for key in ("class_id", "adapted", "frozen", "label")}
            found |= {
                key.replace("class_id", "class_name"): account.class_names[value]
                if 0 <= value < len(account.class_names)
                else None
                for key, value in names.items()
            }
        found["model_version"] = int(entries["version"][0]) if known[0] else None
        return found | {"events": [asdict(event) for event in list(account.events) if event.frame <= frame]}

    def _label(self, lane: Lane, given: dict[int, str]) -> dict[str, int]:
        """The answers are scored as they were before any class was added, so such a frame counts as wrong."""
        account, known, learned = lane.account, len(lane.account.class_names), 0

        def taught(count: int) -> int:
            account.note_classes(known)
            return count

        if lane.stream.plan.takes_labels and not lane.finished:
            learned = self._wait(self._run(lambda: lane.act("label", given, then=taught)))
        ids = {
            frame: found for frame, name in given.items() if (found := account.classes.find(name)) is not None
        }
        return self._run(lambda: account.label(ids)) | {"learned": learned}

    def _intervene(self, lanes: list[Lane], kind: str, message: str, method: str, *arguments: Any) -> str:
        def act(lane: Lane) -> Future[None]:
            return lane.act(method, *arguments, then=lambda _: lane.account.note(kind, message))

        for reply in self._run(lambda: list(map(act, lanes))):
            self._wait(reply)
        self._persist()
        return message

    def _persist(self) -> None:
        """So that what has been confirmed outlasts a crash. A store that fails has its own alarm."""
        if self._engine.keeper.store:
            with suppress(RunError):
                self.checkpoint()

    def _run[T](self, work: Callable[[], T]) -> T:
        submitted = self._engine.submit(work)
        try:
            return self._wait(submitted)
        finally:
            submitted.cancel()  # it must not take effect long after the caller has given up

    def _wait[T](self, future: Future[T]) -> T:
        try:
            return future.result(WAIT_SECONDS)
        except TimeoutError:
            raise RunError(f"The engine has not answered in {WAIT_SECONDS} s.") from None
