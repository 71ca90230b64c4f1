"""Everywhere that rows go: standard output or a file, the webhook, and the folder of flagged frames."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa

from stream_engine.errors import RunError, UsageError
from stream_engine.monitoring.account import Account
from stream_engine.monitoring.events import Alarms
from stream_engine.output import formats
from stream_engine.output.files import OutputFile
from stream_engine.output.frames import FlaggedFrames
from stream_engine.output.rows import record_batch, schema_of
from stream_engine.output.webhook import Webhook
from stream_engine.runtime.job import Job
from stream_engine.runtime.messages import Answers
from stream_engine.settings import Period
from stream_engine.state.checkpoint import Checkpoint
from stream_sources.feed import Row

_ENDLESS_ROTATION = "1h"


class Sinks:
    def __init__(self, job: Job, alarms: Alarms, screen: Callable[[], TextIO]) -> None:
        settings, self._job, self._alarms, self.schema = job.settings, job, alarms, schema_of(job)
        self._endless = any(stream.source.endless for stream in job.streams.values())
        self._screen = screen if settings.output == "-" else None
        self.rows = 0
        self.file: OutputFile | None = None
        if settings.output not in (None, "-"):
            path = Path(str(settings.output)).expanduser()
            if any(
                os.path.realpath(path) == os.path.realpath(s.source.identity) for s in job.streams.values()
            ):
                raise UsageError(f"The output {path} is also a source. Choose another name.")
            rotate = Period.parse(settings.rotate or (_ENDLESS_ROTATION if self._endless else "never"))
            self.file = OutputFile(path, self.schema, rotate, settings.keep_parts)
        self._frames = settings.save_flagged and FlaggedFrames(
            Path(settings.save_flagged), settings.keep_frames
        )
        self.webhook = Webhook(settings.webhook) if settings.webhook else None
        targets = {"output": self.file, "webhook": self.webhook, "frames": self._frames}
        alarms.update(dict.fromkeys(name for name, target in targets.items() if target))

    @property
    def blocked(self) -> bool:
        """Whether rows are waiting for room on the disk. No more should be made meanwhile."""
        return bool(self._alarms.get("output"))

    def continues(self, checkpoint: Checkpoint) -> bool:
        """Whether the file is the one that the checkpoint's run wrote."""
        return bool(self.file and checkpoint.output and checkpoint.output.path == str(self.file.path))

    def resume(self, checkpoint: Checkpoint) -> Iterator[formats.Row]:
        """Go on from a checkpoint, giving the rows that reached the file after it."""
        if self.webhook:
            self.webhook.add(checkpoint.unsent)
        if self.file and checkpoint.output and self.continues(checkpoint):
            for row in self.file.resume(checkpoint.output):
                stream = self._job.streams.get(row["stream"])
                if self.webhook and stream and row["class_name"] in stream.flagged:
                    self.webhook.add([row])
                yield row
        elif self.file:
            self.file.check(self._job.settings.overwrite)

    def add(self, account: Account, rows: Sequence[Row], answers: Answers) -> pa.RecordBatch:
        batch = record_batch(self.schema, account.name, account.class_names, rows, answers)
        chosen = [each.class_id for each in account.scores.classes.values() if each.class_id is not None]
        if chosen and (flagged := np.isin(answers.columns["class_id"], chosen)).any():
            self._flag(account.name, formats.records(batch.filter(flagged)), answers)
        if self._screen:
            print(formats.json_lines(batch), end="", file=self._screen(), flush=True)
        if self.file:
            self.file.add(batch)
        self.rows += len(batch)
        return batch

    def flush(self, force: bool = False) -> None:
        """Endless streams wait for a full disk to be cleared. A job with an end fails, and can be resumed."""
        if self.webhook:
            failure = self.webhook.failure
            self._alarms.report("webhook", failure and f"The webhook at {failure}. Its rows are waiting.")
        if self.file:
            try:
                self.file.flush(force)
                self._alarms.report("output", None)
            except OSError as error:
                if not self._endless:
                    self._alarms["output"] = str(error)
                    raise self._failure(error) from error
                self._alarms.report(
                    "output", f"{self._failure(error)} The streams wait until that is mended."
                )

    def close(self) -> None:
        if self.webhook:
            self.webhook.drain()
            if (left := len(self.webhook.unsent())) and self._job.settings.state is None:
                logging.getLogger("stream_engine").warning("%d rows never reached the webhook.", left)
        try:
            if self.file:
                self.file.close()
        except OSError as error:
            raise self._failure(error) from error

    def _flag(self, name: str, rows: list[formats.Row], answers: Answers) -> None:
        if self.webhook:
            self.webhook.add(rows)
        if self._frames:
            try:
                for row in rows:
                    self._frames.save(name, row["frame"], row["class_name"], answers.pictures[row["frame"]])
                self._alarms.report("frames", None)
            except OSError as error:
                self._alarms.report("frames", f"Flagged frames cannot be saved: {error.strerror}.")

    def _failure(self, error: OSError) -> RunError:
        return RunError(f"Cannot write {self._job.settings.output}: {error.strerror or error}.")
