"""One stream's way from its source through its learner, as the supervisor follows it."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stream_engine.errors import RunError, UsageError, one_line
from stream_engine.monitoring.account import Account
from stream_engine.output.sinks import Sinks
from stream_engine.runtime.intake import Intake
from stream_engine.runtime.job import Stream
from stream_engine.runtime.messages import Answers, Cue, Learned
from stream_engine.runtime.workers import Loss, Pixels, Workers
from stream_engine.state.checkpoint import Record, Snapshot
from stream_sources.feed import Batch
from stream_sources.labels import UNLABELLED

log = logging.getLogger("stream_engine")

MOST_STRIKES = 4  # Actors that may die at the same place of one stream before it is given up.
_CATCH_UP_SECONDS = 30


@dataclass
class _Flight:
    batch: Batch
    pixels: Pixels
    since: float
    answers: Future[Answers] | None
    call: Future[Learned]


@dataclass
class _Errand:
    """Any other call to the adapter. A failure goes to whoever waits for `reply`, or else ends the stream."""

    call: Future[Any]
    then: Callable[[Any], Any]
    reply: Future[Any] | None


class Lane:
    """A replayable stream keeps a second batch queued, so its learner never idles. A live one asks for frames
    only when its learner is free, so that they are the newest.

    When the adapter is lost, the learner returns to its last snapshot. A stream that `rewinds` is read again
    from there, and the rows that were delivered before are left out. Any other goes on from where it is.
    """

    def __init__(
        self, name: str, stream: Stream, record: Record, workers: Workers, sinks: Sinks, wake: threading.Event
    ) -> None:
        self.name, self.stream, self._workers, self._sinks, self._wake = name, stream, workers, sinks, wake
        self.rewinds = stream.kind == "replayable"
        self.account = Account(name, stream, record)
        self.snapshot, self._first_record = record.snapshot, record
        self.delivered, self._answered_paths = record.delivered, set(record.answered_paths)
        self._counted = self._reported = record.delivered.frame
        self._intake = Intake(name, stream, workers, wake)
        self._intake.seek(record.delivered)
        self._queue: deque[_Flight | _Errand] = deque()
        self._strikes: Counter[tuple[str, int]] = Counter()
        self._changed = self._moving = self._after_gap = self._flowing = self.finished = False
        self.error: Exception | None = None
        self._began_at = self.heard_at = time.monotonic()
        """When the adapter last answered, or had nothing to do."""
        self._restore(record.version)

    @property
    def snapshot_pending(self) -> bool:
        return self._snapshots > 0 and not self.finished

    @property
    def awaits_turn(self) -> bool:
        """Whether it is a live stream with frames coming, and nothing under way. See `turns`."""
        return self._flowing and not (self._queue or self._intake.busy or self._intake.ended or self.finished)

    @property
    def asked_at(self) -> float:
        return self._intake.asked_at

    def holds_turn(self, asked_after: float) -> bool:
        return self._flowing and (bool(self._queue) or (self._intake.busy and self.asked_at > asked_after))

    def take_turn(self) -> None:
        self._intake.ask(stop=False)

    def record(self) -> Record:
        """What a checkpoint keeps. Numbers of frames that cannot be read again are never used again."""
        return replace(
            self._first_record,
            snapshot=self.snapshot,
            delivered=self.delivered if self.stream.source.seekable else self._intake.position,
            version=self.account.condition.version,
            events=list(self.account.events),
            answered_paths=sorted(self._answered_paths),
            ledger=self.account.ledger.to_bytes(),
        )

    def advance(self, stop: bool, paused: bool) -> Iterator[pa.RecordBatch]:
        """Do whatever can be done without waiting, and give the rows answered meanwhile, in order."""
        while not self.finished:
            try:
                answered = self._collect()
                if answered is None:
                    self._dispatch(stop, paused and not stop)
            except Exception as error:  # whatever a learner or a source raised
                log.debug("The stream %s failed", self.name, exc_info=True)
                self._fail(RunError, one_line(error))
                self.abandon()
                return
            if answered is None:
                return
            if (rows := self._deliver(*answered)) is not None:
                yield rows

    def take_snapshot(self) -> None:
        if self._changed and not self.finished:
            position, self._changed = self._intake.position, False
            self._snapshots += 1

            def keep(result: tuple[int, bytes]) -> None:
                self.snapshot = Snapshot(position, result[0], time.time(), result[1])
                self._snapshots -= 1

            self._send_errand(self._workers.call(self.name, "snapshot"), keep)

    def act(self, method: str, *arguments: Any, then: Callable[[Any], Any]) -> Future[Any]:
        """Call the stream's `Adaptation` between two batches. The reply is `then` of the result."""
        if self.finished or self._moving:
            raise UsageError(
                f"The stream {self.name} " + ("has ended." if self.finished else "is moving. Try again.")
            )
        results: list[Any] = []
        reply: Future[Any] = Future()

        def conclude(condition: Any) -> None:
            self.account.condition = condition
            if not reply.done():
                reply.set_result(then(results[0]))

        self._send_errand(self._workers.call(self.name, method, *arguments), results.append, reply)
        self._changed = True
        if self.rewinds or method != "teach":  # a replay must never cross an intervention
            self.take_snapshot()
        self._send_errand(self._workers.call(self.name, "condition"), conclude, reply)
        return reply

    def recover(self, loss: Loss) -> None:
        source = self.stream.source
        if loss.role == "adapter":
            flights = [item for item in self._queue if isinstance(item, _Flight)]
            place = flights[0].batch.rows[0].frame if flights and not source.live else self.account.frames
            suspect = loss.culprit == self.name
        else:
            place, suspect = self._intake.position.frame, not source.live and self._intake.busy
        strikes = self._strikes[key := (loss.role, place)] + (suspect and loss.had_started)
        self._strikes = Counter(
            {k: n for k, n in self._strikes.items() if k[0] != loss.role} | {key: strikes}
        )
        if strikes >= MOST_STRIKES and (loss.role == "adapter" or not source.endless):
            self._fail(RunError, f"Its {loss.role} actor {loss.reason} {strikes} times at frame {place}.")
            self.abandon()
            return
        if loss.had_started:
            self.account.interrupted(loss.role, loss.reason)
        if loss.role == "source":
            if (
                strikes == MOST_STRIKES // 2
            ):  # one file may be at fault, and must not take other streams along
                self._workers.isolate(self.name)
            if not self._intake.ended:
                self._intake.seek(self._intake.position, lost=True)
                self._after_gap = source.live
            return
        self._after_gap = source.live
        unanswered = self._clear("The actor was lost. Try again.")
        self._restore(self.account.condition.version)
        if source.live:
            self.account.dropped["failed"] += sum(len(flight.batch.rows) for flight in unanswered)
        elif not self.rewinds:
            for flight in unanswered:
                self._send(flight.batch, flight.pixels)

    def leave(self, seconds: float) -> None:
        """Take a last snapshot of a stream that is still under way, unless a replay can do without."""
        if not (self.finished or self.rewinds):
            with suppress(Exception):  # the one before will do
                version, data = self._workers.call(self.name, "snapshot").result(seconds)
                self.snapshot = Snapshot(self._intake.position, version, time.time(), data)

    def abandon(self) -> None:
        """End now. The stream keeps its last snapshot."""
        unanswered = self._clear("The stream has ended.")
        if self.error or not self.stream.source.seekable:
            self.account.dropped["failed"] += sum(len(flight.batch.rows) for flight in unanswered)
        self.finished = True
        self.account.end(self.error)
        self._workers.release(self.name)

    def _restore(self, latest_version: int) -> None:
        snapshot, version = self.snapshot, None
        if self.rewinds:
            self._intake.seek(snapshot.position if snapshot else self.stream.feed.start)
        elif latest_version > (snapshot.version if snapshot else 0):
            version = latest_version + 1  # the versions since the snapshot were other models
        self._changed, self._moving, self._snapshots = snapshot is None or version is not None, False, 0
        self._open(version)

    def _open(self, version: int | None) -> None:
        data = self.snapshot.data if self.snapshot else None
        self._send_errand(
            self._workers.open_adapter(self.name, self.stream, data, version), self.account.opened
        )

    def _clear(self, reason: str) -> list[_Flight]:
        """Forget the calls under way, and return the batches among them that have no answer."""
        for item in self._queue:
            if isinstance(item, _Errand) and item.reply and not item.reply.done():
                item.reply.set_exception(RunError(reason))
        unanswered = [item for item in self._queue if isinstance(item, _Flight) and item.answers]
        self._queue.clear()
        return unanswered

    def _has_result(self, call: Future[Any]) -> bool:
        if call.done() and not self._workers.is_lost(call):
            self.heard_at = time.monotonic()
            return True
        return False

    def _collect(self) -> tuple[_Flight, Answers] | None:
        """Take results in the order of their calls, as far as the next answers."""
        while self._queue:
            item = self._queue[0]
            if isinstance(item, _Flight) and item.answers:
                return (item, item.answers.result()) if self._has_result(item.answers) else None
            if not self._has_result(item.call):
                return None
            self._queue.popleft()
            if isinstance(item, _Flight):
                self._learned(item.batch, item.call.result())
            elif item.reply and not item.reply.done() and (error := item.call.exception()):
                item.reply.set_exception(UsageError(one_line(error, typed=False)))
            else:
                item.then(item.call.result())
        self.heard_at = time.monotonic()
        return None

    def _deliver(self, flight: _Flight, answers: Answers) -> pa.RecordBatch | None:
        batch, flight.answers, flight.pixels = flight.batch, None, None
        new: NDArray[np.bool_] = np.array(
            [row.frame >= self.delivered.frame and row.path not in self._answered_paths for row in batch.rows]
        )
        self._answered_paths.difference_update(row.path for row in batch.rows if self._answered_paths)
        rows = None
        if new.any():
            kept, answers = (
                [row for row, fresh in zip(batch.rows, new, strict=True) if fresh],
                answers.of(new),
            )
            rows = self._sinks.add(self.name, self.stream, kept, answers)
            self.account.answered(kept, answers, time.time() - flight.since)
        if batch.position.frame >= self.delivered.frame:
            self.delivered = batch.position
        return rows

    def _learned(self, batch: Batch, learned: Learned) -> None:
        if batch.position.frame > self._reported:
            self._reported = batch.position.frame
            self.account.learned(batch.rows, learned)
        if learned.shrunk_to:  # a replay might have the memory, and so give other rows
            self.take_snapshot()

    def _dispatch(self, stop: bool, paused: bool) -> None:
        if not self._moving and (arrived := self._intake.arrived()):
            self._receive(*arrived, stop)
        if self._moving or (self._workers.is_away(self.name) and not self._intake.ended):
            self._move()
        elif not paused and len(self._queue) < (1 if self.stream.source.live else 2):
            if stop or not self._flowing:
                self._intake.ask(stop)
        if self._intake.ended:
            self.take_snapshot()
            if not self._queue:
                self.abandon()

    def _move(self) -> None:
        """Let the calls under way end with a snapshot, and then start from that on the other adapter."""
        self._moving = True
        self.take_snapshot()
        if not self._queue:
            self._moving = False
            self._open(None)

    def _receive(self, batch: Batch, pixels: Pixels, stop: bool) -> None:
        if batch.position.frame > self._counted or not self.rewinds:
            self._counted = batch.position.frame
            self.account.taken(batch)
        self._flowing = self.stream.source.live and bool(batch.rows)
        if batch.rows:
            self._send(batch, pixels)
        elif not self._queue and time.monotonic() - self._began_at > _CATCH_UP_SECONDS:
            self._answered_paths.clear()  # they have vanished, and new files may take their names
        started = self.delivered.frame > 0 or any(isinstance(item, _Flight) for item in self._queue)
        if batch.last and (batch.error or not (started or stop)):
            self._fail(RunError if started else UsageError, batch.error or "It has no readable frames.")

    def _send(self, batch: Batch, pixels: Pixels) -> None:
        labels: list[int | str | None] | None = None
        if self.stream.plan.method.kind.uses_labels:
            labels = [row.label_name if row.label == UNLABELLED else row.label for row in batch.rows]
        frames, after_gap = [row.frame for row in batch.rows], self._after_gap or batch.gap is not None
        learns = not self.stream.source.live or self.account.effort.allows(batch, self.stream.feed.batch_size)
        cue = Cue(frames, labels, after_gap, self.account.wants_preview(), learns)
        answers = self._workers.call(self.name, "infer", *pixels, cue)
        learned = self._workers.call(self.name, "learn")
        captured = batch.rows[0].time if self.stream.source.live else None
        self._queue.append(_Flight(batch, pixels, captured or time.time(), answers, learned))
        self._changed, self._after_gap = True, False
        for future in (answers, learned):
            future.add_done_callback(lambda _: self._wake.set())

    def _send_errand(
        self, call: Future[Any], then: Callable[[Any], Any], reply: Future[Any] | None = None
    ) -> None:
        self._queue.append(_Errand(call, then, reply))
        call.add_done_callback(lambda _: self._wake.set())

    def _fail(self, kind: type[Exception], reason: str) -> None:
        self.error = kind(f"The stream {self.name} failed. {reason}")
