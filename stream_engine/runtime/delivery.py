"""Hands each of a stream's rows on once, and counts each frame once, however often it is replayed."""

import time

import numpy as np
import pyarrow as pa

from stream_engine.monitoring.account import Account
from stream_engine.output.sinks import Sinks
from stream_engine.runtime.calls import Flight
from stream_engine.runtime.messages import Answers, Learned
from stream_engine.state.checkpoint import Record
from stream_sources.feed import Batch

_CATCH_UP_SECONDS = 30


class Delivery:
    def __init__(self, account: Account, sinks: Sinks, record: Record) -> None:
        self._account, self._sinks, self._began_at = account, sinks, time.monotonic()
        self.position, self.answered_paths = record.delivered, set(record.answered_paths)
        self._taken = self._learned = record.delivered.frame
        self._replays = account.stream.kind == "replayable"

    def taken(self, batch: Batch, idle: bool) -> None:
        if batch.position.frame > self._taken or not self._replays:
            self._taken = batch.position.frame
            self._account.taken(batch)
        if idle and time.monotonic() - self._began_at > _CATCH_UP_SECONDS:
            self.answered_paths.clear()  # those left have vanished, and new files may take their names

    def answered(self, flight: Flight, answers: Answers) -> pa.RecordBatch | None:
        batch, account, rows = flight.batch, self._account, None
        first = self.position.frame if self._replays else 0
        new = [row.frame >= first and row.path not in self.answered_paths for row in batch.rows]
        self.answered_paths.difference_update(row.path for row in batch.rows)
        if any(new):
            answers = answers.of(np.array(new))
            account.know(answers.added_classes)
            kept = [account.labelled(row) for row, fresh in zip(batch.rows, new, strict=True) if fresh]
            rows = self._sinks.add(account, kept, answers)
            account.answered(kept, answers, time.time() - flight.since)
        if batch.position.frame >= self.position.frame:
            self.position = batch.position
        return rows

    def learned(self, batch: Batch, learned: Learned) -> None:
        if batch.position.frame > self._learned or not self._replays:
            self._learned = batch.position.frame
            self._account.learned(batch.rows, learned)
