"""One stream's way from its source through its learner, as the supervisor follows it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from stream_engine.errors import RunError, UsageError, one_line
from stream_engine.monitoring.account import Account
from stream_engine.output.sinks import Sinks
from stream_engine.runtime.calls import Call, Calls, Flight
from stream_engine.runtime.delivery import Delivery
from stream_engine.runtime.intake import Intake
from stream_engine.runtime.job import Stream
from stream_engine.runtime.messages import Answers, Condition, Cue, Learned
from stream_engine.runtime.orders import Bundling, Order, Placed, place
from stream_engine.runtime.workers import Loss, Pixels, Workers
from stream_engine.state.checkpoint import Record, Snapshot
from stream_sources.feed import Batch
from stream_sources.labels import UNLABELLED

log = logging.getLogger("stream_engine")

MOST_STRIKES = 4  # Actors that may die at the same place of one stream before it is given up.


class Lane:
    """A replayable stream keeps a second bundle of batches queued, so its learner never idles. A live one
    asks for frames only when its learner is free, so that they are the newest.

    When the adapter is lost, the learner returns to its last snapshot. A stream that `rewinds` is read again
    from there. Any other goes on from where it is.
    """

    def __init__(
        self, name: str, stream: Stream, record: Record, workers: Workers, sinks: Sinks, wake: threading.Event
    ) -> None:
        self.name, self.stream, self._workers, self._first_record = name, stream, workers, record
        self.rewinds, self.snapshot = stream.kind == "replayable", record.snapshot
        self.account = Account(name, stream, record)
        self.intake = Intake(name, stream, workers, wake, record.delivered)
        self.calls, self._delivery = Calls(workers, wake), Delivery(self.account, sinks, record)
        self._strikes = {"source": (-1, 0), "adapter": (-1, 0)}
        self._after_gap = self._changed = self._moving = self.finished = False
        self._snapshots, self._bundling, self._singly_until = 0, Bundling(), 0
        self.pools = stream.source.live and stream.plan.method.kind.shares_passes
        self._held: Order | None = None
        self.error: Exception | None = None
        self._restore()

    @property
    def snapshot_pending(self) -> bool:
        return self._snapshots > 0 and not self.finished

    @property
    def occupied(self) -> bool:
        """Whether it has frames that are not yet followed up, or any other call under way."""
        return bool(self.calls or self._held)

    @property
    def order(self) -> Order | None:
        """A lane that `pools` waits for this to be placed along with others."""
        return None if self._moving or self.calls else self._held

    def follow(self, order: Order, placed: Placed) -> None:
        for index, flight in enumerate(order.flights):
            answered, learned = partial(self._answered, flight), partial(self._learned, flight.batch)
            self.calls.add(Call(placed.answered, answered, flight, item=(self.name, 2 * index)))
            if flight is order.flights[-1]:
                self.calls.add(Call(placed.learned, learned, item=(self.name, 0)))
            else:
                self.calls.add(Call(placed.answered, learned, item=(self.name, 2 * index + 1)))
        self._changed, self._held = True, None

    def record(self) -> Record:
        """What a checkpoint keeps. Numbers of frames that cannot be read again are never used again."""
        return replace(
            self._first_record,
            snapshot=self.snapshot,
            delivered=self._delivery.position if self.stream.source.seekable else self.intake.position,
            version=self.account.condition.version,
            events=list(self.account.events),
            answered_paths=sorted(self._delivery.answered_paths),
            ledger=self.account.ledger.to_bytes(),
        )

    def advance(self, stop: bool, paused: bool, patience: float) -> Iterator[pa.RecordBatch]:
        """Do whatever can be done without waiting, and give the rows answered meanwhile, in order.

        A bundle of batches may take the adapter `patience` seconds.
        """
        while not self.finished:
            try:
                if (done := self.calls.next_result()) is None:
                    self._dispatch(stop, paused and not stop, patience)
                    return
            except Exception as error:  # whatever a learner or a source raised
                log.debug("The stream %s failed", self.name, exc_info=True)
                self._fail(RunError, one_line(error))
                self.abandon()
                return
            call, result = done
            if (rows := call.then(result)) is not None:
                yield rows

    def take_snapshot(self) -> None:
        if self._changed and not self.finished:
            position, self._changed = self.intake.position, False
            self._snapshots += 1

            def keep(result: tuple[int, bytes]) -> None:
                self.snapshot = Snapshot(position, result[0], time.time(), result[1])
                self._snapshots -= 1

            self.calls.add(Call(self._workers.call(self.name, "snapshot"), keep))

    def ask(self, method: str, *arguments: Any) -> Future[Any]:
        """Call a method of the stream's `Adaptation` that changes nothing."""
        reply = self._reply()
        self.calls.add(Call(self._workers.call(self.name, method, *arguments), reply.set_result, reply=reply))
        return reply

    def act(self, method: str, *arguments: Any, then: Callable[[Any], Any]) -> Future[Any]:
        """Call one that does, between two batches. The reply is `then` of its result."""
        reply, results = self._reply(), list[Any]()

        def conclude(condition: Condition) -> None:
            self.account.stands(condition)
            if not reply.done():
                reply.set_result(then(results[0]))

        self.calls.add(Call(self._workers.call(self.name, method, *arguments), results.append, reply=reply))
        self._changed = True
        self.take_snapshot()  # a replay must never cross an intervention
        self.calls.add(Call(self._workers.call(self.name, "condition"), conclude, reply=reply))
        return reply

    def recover(self, loss: Loss) -> None:
        source, strikes = self.stream.source, self._count_strike(loss)
        if strikes >= MOST_STRIKES and (loss.role == "adapter" or not source.endless):
            place = self._strikes[loss.role][0]
            self._fail(RunError, f"Its {loss.role} actor {loss.reason} {strikes} times at frame {place}.")
            self.abandon()
            return
        # Going singly past all that was under way shows which batch is at fault, if one is.
        reach = self.intake.position.frame + self._bundling.size * self.stream.feed.batch_size
        self._singly_until = max(self._singly_until, reach)
        if loss.had_started:
            self.account.interrupted(loss.role, loss.reason)
        self._after_gap = source.live
        if loss.role == "source":
            if strikes == MOST_STRIKES // 2:  # one file may be at fault, and must not take others along
                self._workers.isolate(self.name)
            if not self.intake.ended:
                self.intake.seek(self.intake.position, lost=True)
            return
        unanswered = self.calls.clear("The actor was lost. Try again.")
        self._restore()
        if source.live:
            self._drop(unanswered)
        elif not self.rewinds:
            for flight in unanswered:
                self._send([flight.batch], flight.pixels)

    def leave(self, seconds: float) -> None:
        """Take a last snapshot of a stream that is still under way, unless a replay can do without."""
        if not (self.finished or self.rewinds):
            with suppress(Exception):  # the one before will do
                version, data = self._workers.call(self.name, "snapshot").result(seconds)
                self.snapshot = Snapshot(self.intake.position, version, time.time(), data)

    def abandon(self) -> None:
        """End now. The stream keeps its last snapshot."""
        unanswered = [*self.calls.clear("The stream has ended."), *(self._held.flights if self._held else ())]
        self._held = None
        if self.error or not self.stream.source.seekable:
            self._drop(unanswered)
        self.finished = True
        self.account.end(self.error)
        self._workers.release(self.name)

    def _count_strike(self, loss: Loss) -> int:
        """How many actors in a row have been lost over this stream at one place."""
        live, flights = self.stream.source.live, self.calls.unanswered
        if loss.role == "source":
            place, suspect = self.intake.position.frame, not live and self.intake.busy
        else:
            place = flights[0].batch.rows[0].frame if flights and not live else self.account.frames
            suspect = loss.culprit == self.name
        before, strikes = self._strikes[loss.role]
        self._strikes[loss.role] = place, strikes * (place == before) + (suspect and loss.had_started)
        return self._strikes[loss.role][1]

    def _restore(self) -> None:
        snapshot, latest, version = self.snapshot, self.account.condition.version, None
        if self.rewinds:
            self.intake.seek(snapshot.position if snapshot else self.stream.feed.start)
        elif latest > (snapshot.version if snapshot else 0):
            version = latest + 1  # the versions since the snapshot were other models
        self._changed, self._moving, self._snapshots = True, False, 0
        self._open(version)

    def _open(self, version: int | None) -> None:
        data = self.snapshot.data if self.snapshot else None
        self.calls.add(
            Call(self._workers.open_adapter(self.name, self.stream, data, version), self.account.stands)
        )

    def _dispatch(self, stop: bool, paused: bool, patience: float) -> None:
        if not self._moving and (arrived := self.intake.arrived()):
            self._receive(*arrived, stop)
        live = self.stream.source.live
        has_room = not self.occupied if live else len(self.calls) <= 2 * self._bundling.size  # 2 for a batch
        if self._moving or (self._workers.is_away(self.name) and not self.intake.ended):
            self._move()
        elif has_room and not (paused or self.intake.busy) and (stop or not self.intake.flowing):
            bundles = self.intake.position.frame >= self._singly_until
            self.intake.ask(stop, self._bundling.next_size(patience if bundles else 0))
        if self.intake.ended and not self._held:
            self.take_snapshot()
            if not self.calls:
                self.abandon()

    def _move(self) -> None:
        """Let the calls under way end with a snapshot, and then start from that on the other adapter."""
        self._moving = True
        self.take_snapshot()
        if not self.calls:
            self._moving = False
            self._open(None)

    def _receive(self, batches: list[Batch], pixels: Pixels, stop: bool) -> None:
        for batch in batches:
            self._delivery.taken(batch, idle=not (batch.rows or self.calls))
        if full := [batch for batch in batches if batch.rows]:
            self._send(full, pixels)
        last, started = batches[-1], self._delivery.position.frame > 0 or self.calls.unanswered or self._held
        if last.last and (last.error or not (started or stop)):
            self._fail(RunError if started else UsageError, last.error or "It has no readable frames.")

    def _send(self, batches: list[Batch], pixels: Pixels) -> None:
        live, now = self.stream.source.live, time.time()
        flights = [Flight(batch, pixels, (live and batch.rows[0].time) or now) for batch in batches]
        self._held = order = Order(self.name, flights, list(map(self._cue, batches)), pixels)
        if not self.pools:
            self.follow(order, place([order], self._workers))

    def _cue(self, batch: Batch) -> Cue:
        labels, after_gap, self._after_gap = None, self._after_gap or batch.gap is not None, False
        if self.stream.plan.takes_labels:
            labels = [row.label_name if row.label == UNLABELLED else row.label for row in batch.rows]
        return Cue(
            [row.frame for row in batch.rows],
            labels,
            after_gap=after_gap,
            wants_preview=self.account.wants_preview(),
            learns=not self.stream.source.live
            or self.account.effort.allows(batch, self.stream.feed.batch_size),
        )

    def _answered(self, flight: Flight, answers: Answers) -> pa.RecordBatch | None:
        self._bundling.count(answers.seconds)
        return self._delivery.answered(flight, answers)

    def _learned(self, batch: Batch, learned: Learned) -> None:
        self._bundling.count(learned.seconds)
        self._delivery.learned(batch, learned)
        if learned.shrunk_to:  # a replay might have the memory, and so give other rows
            self.take_snapshot()

    def _reply(self) -> Future[Any]:
        if self.finished or self._moving:
            raise UsageError(
                f"The stream {self.name} " + ("has ended." if self.finished else "is moving. Try again.")
            )
        return Future()

    def _drop(self, flights: list[Flight]) -> None:
        self.account.dropped["failed"] += sum(len(flight.batch.rows) for flight in flights)

    def _fail(self, kind: type[Exception], reason: str) -> None:
        self.error = kind(f"The stream {self.name} failed. {reason}")
