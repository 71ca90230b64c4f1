"""Takes snapshots by the clock, and writes them as checkpoints while the streams go on."""

import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stream_engine.errors import RunError, UsageError, one_line
from stream_engine.monitoring.events import Alarms
from stream_engine.output.disk import sync
from stream_engine.runtime.lane import Lane
from stream_engine.state.checkpoint import Checkpoint, Recipe, Snapshot, misfit
from stream_engine.state.store import Damaged, Store, history

_PATIENCE_SECONDS = 10  # after which a stream whose actor is away goes in with its older snapshot


class RestorePoint(NamedTuple):
    version: int
    time: float
    checkpoint: int
    recipe: Recipe


class Keeper:
    """Without a store, snapshots stay in memory, where they serve to replace an actor."""

    def __init__(self, store: Store | None, every: float, alarms: Alarms, growing: Path | None) -> None:
        self.store, self._every, self._alarms, self._growing = store, every, alarms, growing
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._due_at = time.monotonic() + every
        self._asked_at: float | None = None
        self._writing: Future[None] | None = None
        self._wishes: list[Future[int]] = []
        self._served: list[Future[int]] = []
        self._points: dict[int, dict[str, RestorePoint]] = {}
        self.written_at: float | None = None
        if store:
            alarms["state"] = None
            for number in store.numbers():
                with suppress(Damaged):
                    self._index(number, store.read(number, whole=()))

    def request(self) -> Future[int]:
        """The number of a checkpoint that begins after this call."""
        if self.store is None:
            raise UsageError("The engine keeps no state. Start it with --state DIR.")
        self._wishes.append(Future())
        return self._wishes[-1]

    def tick(self, lanes: Collection[Lane], capture: Callable[[], Checkpoint | None]) -> None:
        """Do the next thing that is due, without waiting. `capture` gives None if the output is blocked."""
        now = time.monotonic()
        if self._writing:
            if not self._writing.done():
                return
            self._writing.result()  # a fault other than the store's must not pass unseen
        if self._asked_at is None and (self._wishes or now >= self._due_at):
            self._asked_at, self._due_at, self._served, self._wishes = (
                now,
                now + self._every,
                self._wishes,
                [],
            )
            for lane in lanes:
                lane.take_snapshot()
        if self._asked_at is None or (
            any(lane.snapshot_pending for lane in lanes) and now - self._asked_at < _PATIENCE_SECONDS
        ):
            return
        self._asked_at = None
        if self.store:
            self._writing = self._thread.submit(self._serve, capture(), self._served)

    def write_now(self, checkpoint: Checkpoint) -> None:
        number = self._thread.submit(self._write, checkpoint).result()
        for wish in (*self._wishes, *self._served):
            if not wish.done():
                wish.set_result(number)

    def restore_points(self, stream: str, recipe: Recipe) -> list[RestorePoint]:
        """Those that this recipe can use: newest first, one for each version."""
        points = (streams[stream] for streams in list(self._points.values()) if stream in streams)
        by_version = {point.version: point for point in points if not misfit(point.recipe, recipe)}
        return [by_version[version] for version in sorted(by_version, reverse=True)]

    def fetch(self, stream: str, point: RestorePoint) -> Snapshot:
        assert self.store is not None
        try:
            snapshot = self.store.read(point.checkpoint, [stream]).streams[stream].snapshot
        except (Damaged, OSError) as error:
            raise RunError(f"Checkpoint {point.checkpoint} cannot be read: {error}") from error
        assert snapshot is not None
        return snapshot

    def close(self) -> None:
        self._thread.shutdown()
        for wish in (*self._wishes, *self._served):
            if not wish.done():
                wish.set_exception(RunError("The engine is stopping."))

    def _serve(self, checkpoint: Checkpoint | None, wishes: list[Future[int]]) -> None:
        try:
            if checkpoint is None:
                raise RunError("No checkpoint is written while the output cannot be.")
            number = self._write(checkpoint)
        except RunError as error:
            self._alarms.report("state", f"{error} The earlier ones are intact.")
            for wish in wishes:
                wish.set_exception(error)
            return
        self._alarms.report("state", None)
        for wish in wishes:
            wish.set_result(number)

    def _write(self, checkpoint: Checkpoint) -> int:
        assert self.store is not None
        try:
            if self._growing:  # a checkpoint must never count rows that a power cut could take back
                with suppress(FileNotFoundError):
                    sync(self._growing)
            number = self.store.write(checkpoint)
        except OSError as error:
            raise RunError(
                f"Cannot write a checkpoint to {self.store.shown}: {one_line(error, typed=False)}."
            ) from error
        self._index(number, checkpoint)
        self._points = {kept: points for kept, points in self._points.items() if kept in history(number)}
        self.written_at = time.time()
        return number

    def _index(self, number: int, checkpoint: Checkpoint) -> None:
        points = {
            name: RestorePoint(record.snapshot.version, record.snapshot.time, number, record.recipe)
            for name, record in checkpoint.streams.items()
            if record.snapshot
        }
        self._points = self._points | {number: points}
