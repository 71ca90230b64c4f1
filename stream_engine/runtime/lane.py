"""One stream's way from its source through its learner, as the supervisor follows it."""

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from stream_engine.errors import RunError, UsageError, one_line
from stream_engine.monitoring.stats import StreamStats
from stream_engine.runtime.adapter import Answers, Learned
from stream_engine.runtime.workers import Pixels
from stream_sources.feed import Batch

log = logging.getLogger("stream_engine")

_GUARD_FINDINGS = {
    "blank": "The picture is blank",
    "frozen_picture": "The picture is not changing",
    "non_finite": "Values are not finite",
    "collapse": "The learner has collapsed",
    "worse_than_frozen": "The learner looks worse than the frozen model, which now answers",
    "recovered": "The learner answers again",
}
_GUARD_ACTIONS = {
    "skipped": "; such frames are answered but not learned from.",
    "rolled_back": "; the learner is back at its last good state.",
    "reset": "; the learner starts afresh.",
    "resumed": ".",
}


class Workers(Protocol):
    description: str

    def take(self, stream: str, stop: bool) -> tuple[Future[Batch], Pixels]: ...

    def adapt(self, stream: str, pixels: Pixels) -> tuple[Future[Answers], Future[Learned]]: ...

    def close(self) -> None: ...


@dataclass
class _Flight:
    batch: Batch
    since: float
    answers: Future[Answers] | None
    learned: Future[Learned]


class Lane:
    """A replayable stream keeps a second batch queued, so its learner never idles.

    A live one asks for frames only when its learner is free, so that they are the newest.
    """

    def __init__(
        self, name: str, live: bool, workers: Workers, stats: StreamStats, wake: threading.Event
    ) -> None:
        self.name, self._live, self._workers, self._stats, self._wake = name, live, workers, stats, wake
        self._taking: tuple[Future[Batch], Pixels] | None = None
        self._flights: deque[_Flight] = deque()
        self._ended = False
        self.error: Exception | None = None

    @property
    def finished(self) -> bool:
        return self._ended and not self._flights

    def advance(self, stop: bool) -> list[tuple[Batch, Answers]]:
        """Do whatever can be done without waiting, and return the batches answered meanwhile, in order."""
        answered: list[tuple[Batch, Answers]] = []
        try:
            self._collect(answered)
            self._dispatch(stop)
        except Exception as error:  # whatever a learner raised, or an actor's death
            self._stats.dropped["failed"] += sum(len(f.batch.rows) for f in self._flights if f.answers)
            self._flights.clear()
            self._ended = True
            if not stop:  # a service manager's SIGTERM reaches the actors too
                self._fail(RunError, one_line(error))
                log.debug("The stream %s failed", self.name, exc_info=True)
        self._stats.running = not self.finished
        return answered

    def _collect(self, answered: list[tuple[Batch, Answers]]) -> None:
        while self._flights:
            flight = self._flights[0]
            if flight.answers is not None:
                if not flight.answers.done():
                    return
                answers, flight.answers = flight.answers.result(), None
                self._stats.answered(flight.batch, answers, time.time() - flight.since)
                answered.append((flight.batch, answers))
            if not flight.learned.done():
                return
            self._stats.learned(learned := self._flights.popleft().learned.result())
            for event in learned.guard.events if learned.guard else ():
                where = f"{self.name}, near frame {flight.batch.rows[0].frame}"
                log.warning("%s: %s%s", where, _GUARD_FINDINGS[event.kind], _GUARD_ACTIONS[event.action])

    def _dispatch(self, stop: bool) -> None:
        if self._taking and self._taking[0].done():
            (taken, pixels), self._taking = self._taking, None
            self._send(taken.result(), pixels, stop)
        if self._taking or self._ended:
            return
        if stop and not self._live:
            self._ended = True
        elif len(self._flights) < (1 if self._live else 2):
            self._taking = self._workers.take(self.name, stop)
            self._taking[0].add_done_callback(lambda _: self._wake.set())

    def _send(self, batch: Batch, pixels: Pixels, stop: bool) -> None:
        self._stats.taken(batch)
        for warning in batch.warnings:
            log.warning("%s: %s", self.name, warning)
        if batch.rows:
            answers, learned = self._workers.adapt(self.name, pixels)
            captured = batch.rows[0].time if self._live else None
            self._flights.append(_Flight(batch, captured or time.time(), answers, learned))
            for future in (answers, learned):
                future.add_done_callback(lambda _: self._wake.set())
        self._ended = batch.last
        started = bool(self._flights or self._stats.frames)
        if batch.last and (batch.error or not (started or stop)):
            self._fail(RunError if started else UsageError, batch.error or "It has no readable frames.")

    def _fail(self, kind: type[Exception], reason: str) -> None:
        self.error = kind(f"The stream {self.name} failed. {reason}")
