"""The supervisor: starts the workers, drives every stream, and keeps the state."""

import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from typing import Any, Self, TextIO

import pyarrow as pa

from stream_engine.errors import RunError, UsageError
from stream_engine.monitoring.account import Account
from stream_engine.monitoring.events import Alarms
from stream_engine.monitoring.status import HISTORY_SECONDS, extend_history
from stream_engine.output.sinks import Sinks
from stream_engine.runtime.job import Job, Stream
from stream_engine.runtime.lane import Lane, log
from stream_engine.runtime.orders import BUNDLE_SECONDS, ROUND_SECONDS
from stream_engine.runtime.turns import HOLD_SECONDS, give_turns, pool
from stream_engine.runtime.workers import LocalWorkers, Workers
from stream_engine.state.checkpoint import Checkpoint, Record
from stream_engine.state.keeper import Keeper
from stream_engine.state.lock import exclusive
from stream_engine.state.resume import record_for, with_leap, with_rows
from stream_engine.state.store import Store

_IDLE_SECONDS = 0.2


class Engine:
    """Entering it opens the state and the output, and starts the workers; leaving it ends them all.

    One thread runs `batches` and makes every change. Others read `lanes`, and `submit` what they want done.
    """

    workers: Workers
    sinks: Sinks
    keeper: Keeper

    def __init__(self, job: Job, screen: Callable[[], TextIO] = lambda: sys.stdout) -> None:
        """Rows for `--output -` go to what `screen` gives at the time."""
        self.job, self._screen, self.alarms = job, screen, Alarms()
        self.lanes: dict[str, Lane] = {}
        """Replaced rather than changed, for the sake of readers."""
        self.dormant: dict[str, Record] = {}
        """The state of streams that are not running now."""
        self.address: str | None = None
        self.stopping = False
        """Set this, from a signal handler if need be, to finish the batches in flight and end."""
        self.beat = time.monotonic()
        self._wake, self._requests = (
            threading.Event(),
            queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]](),
        )
        self._leaving: dict[str, Future[None]] = {}
        self._charted_at, self._ousted, self._concluded = 0.0, False, False

    @property
    def accounts(self) -> list[Account]:
        return [lane.account for lane in self.lanes.values()]

    def __enter__(self) -> Self:
        settings = self.job.settings
        with ExitStack() as stack:
            records = self._open_state(stack)
            if settings.metrics_port is not None:
                from stream_engine.web.server import serving

                self.address = stack.enter_context(
                    serving(self, settings.metrics_host, settings.metrics_port)
                )
            if settings.ray:
                from stream_engine.runtime.ray_session import ray_session
                from stream_engine.runtime.ray_workers import RayWorkers

                folder = stack.enter_context(ray_session(settings.ray))
                self.workers = stack.enter_context(closing(RayWorkers(self.job, folder)))
            else:
                self.workers = stack.enter_context(closing(LocalWorkers(settings.device)))
            for name, stream in self.job.streams.items():
                self._start(name, stream, records[name])
            if self.keeper.store:  # so that the same command finds the output to be its own
                if self.sinks.file:
                    self.sinks.file.take_over()
                self.keeper.write_now(self._checkpoint())
            self._started = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._started:
            if kind in (None, GeneratorExit):
                self._conclude()
            elif not self._concluded and not self._ousted:
                with suppress(RunError):  # no checkpoint: the interruption may have come in mid-change
                    self.sinks.close()

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Rows as they are answered. A stream's failure is raised once the others have ended."""
        while active := [lane for lane in self.lanes.values() if not lane.finished]:
            self._wake.clear()
            self._recover()
            # A stream that cannot be read again must not wait behind another's bundle.
            patience = min(BUNDLE_SECONDS, ROUND_SECONDS / len(active)) * all(lane.rewinds for lane in active)
            for lane in active:
                stop = self.stopping or lane.name in self._leaving
                yield from lane.advance(stop, self.sinks.blocked, patience)
                if lane.finished and lane.error and not all(each.finished for each in active):
                    log.error("%s", lane.error)
            pool(active, self.workers)
            self._upkeep()
            denied = not self.sinks.blocked and give_turns(active, self.workers)
            if not all(lane.finished for lane in active):
                self._wake.wait(HOLD_SECONDS if denied else _IDLE_SECONDS)
        self._conclude()
        if errors := [lane.error for lane in self.lanes.values() if lane.error]:
            kind = UsageError if all(isinstance(error, UsageError) for error in errors) else RunError
            raise kind("\n".join(map(str, errors)))

    def submit[T](self, work: Callable[[], T]) -> Future[T]:
        """Have the supervisor's thread do something between two rounds."""
        done: Future[T] = Future()
        self._requests.put((work, done))
        self._wake.set()
        if self._concluded:
            self._refuse_requests()
        return done

    def add(self, streams: dict[str, Stream]) -> None:
        if self.stopping:
            raise UsageError("The engine is stopping.")
        for name in streams.keys() & self.lanes.keys():
            raise UsageError(f"There is a stream named {name!r}. Remove it first, or choose another name.")
        appending = self.sinks.file is not None
        records = {
            name: record_for(name, each, self.dormant.get(name), appending) for name, each in streams.items()
        }
        for name, stream in streams.items():
            self._start(name, stream, records[name])

    def remove(self, lane: Lane) -> Future[None]:
        """The stream ends as if the engine were stopping, and then its metrics go."""
        return self._leaving.setdefault(lane.name, Future())

    def _open_state(self, stack: ExitStack) -> dict[str, Record]:
        settings = self.job.settings
        store = None if settings.state is None else Store(settings.state)
        if store:
            stack.enter_context(exclusive(store, lambda: setattr(self, "_ousted", True)))
        checkpoint = (store and store.latest(log.warning)) or Checkpoint(closed=True)
        self.sinks = Sinks(self.job, self.alarms, self._screen)
        if self.sinks.webhook:
            stack.callback(self.sinks.webhook.close)
        self.dormant = with_rows(checkpoint.streams, self.sinks.resume(checkpoint))
        appending = self.sinks.continues(checkpoint)
        if not checkpoint.closed and (self.sinks.webhook or not appending):
            self.dormant = {name: with_leap(record) for name, record in self.dormant.items()}
        growing = self.sinks.file.growing if self.sinks.file else None
        self.keeper = stack.enter_context(
            closing(Keeper(store, settings.checkpoint_every, self.alarms, growing))
        )
        return {
            name: record_for(name, stream, self.dormant.get(name), appending)
            for name, stream in self.job.streams.items()
        }

    def _start(self, name: str, stream: Stream, record: Record) -> None:
        self.dormant.pop(name, None)
        self.lanes = self.lanes | {name: Lane(name, stream, record, self.workers, self.sinks, self._wake)}

    def _recover(self) -> None:
        stopping = self.stopping
        for loss in self.workers.losses(replace=not stopping):
            for lane in (self.lanes[name] for name in loss.streams if not self.lanes[name].finished):
                if stopping:  # a service manager's SIGTERM may have reached the actors too
                    lane.abandon()
                else:
                    lane.recover(loss)

    def _upkeep(self) -> None:
        if self._ousted:
            raise RunError("Another engine has taken the state over, after this one was silent for too long.")
        self.sinks.flush()
        for name in [name for name in self._leaving if self.lanes[name].finished]:
            self.dormant[name] = self.lanes[name].record()
            self.lanes = {other: lane for other, lane in self.lanes.items() if other != name}
            self._leaving.pop(name).set_result(None)
        while not self._requests.empty():
            work, done = self._requests.get()
            if done.set_running_or_notify_cancel():
                try:
                    done.set_result(work())
                except (UsageError, RunError) as error:
                    done.set_exception(error)
        self.keeper.tick(self.lanes.values(), self._capture)
        self.beat = time.monotonic()
        if self.address and self.beat - self._charted_at >= HISTORY_SECONDS:
            self._charted_at = self.beat
            for account in self.accounts:
                extend_history(account)

    def _refuse_requests(self) -> None:
        with suppress(queue.Empty):
            while True:
                if (done := self._requests.get_nowait()[1]).set_running_or_notify_cancel():
                    done.set_exception(RunError("The engine is stopping."))

    def _capture(self) -> Checkpoint | None:
        self.sinks.flush(force=True)
        return None if self.sinks.blocked else self._checkpoint()

    def _checkpoint(self, closed: bool = False) -> Checkpoint:
        records = self.dormant | {name: lane.record() for name, lane in self.lanes.items()}
        file, webhook = self.sinks.file, self.sinks.webhook
        return Checkpoint(
            records, file.position if file else None, webhook.unsent() if webhook else [], closed
        )

    def _conclude(self) -> None:
        """Close the output, and only if that works write the last checkpoint."""
        if not self._concluded:
            self._concluded = True
            self._refuse_requests()
            self.sinks.close()
            if self.keeper.store:
                for lane in self.lanes.values():
                    lane.leave(self.job.settings.deadline)
                self.keeper.write_now(self._checkpoint(closed=True))
