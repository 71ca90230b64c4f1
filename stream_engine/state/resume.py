"""Where each stream goes on from, given the last checkpoint and the rows written after it."""

import time
from collections.abc import Iterable
from dataclasses import replace

from stream_engine.errors import UsageError
from stream_engine.monitoring.events import Event
from stream_engine.output.formats import Row
from stream_engine.runtime.job import Stream
from stream_engine.state.checkpoint import Record, check_fit
from stream_sources.feed import Position

LEAP = 100_000  # frames


def with_rows(records: dict[str, Record], rows: Iterable[Row]) -> dict[str, Record]:
    """The records, once they know of the rows that reached the output after they were made."""
    frames = {name: record.delivered.frame for name, record in records.items()}
    versions = {name: record.version for name, record in records.items()}
    paths = {name: set(record.answered_paths) for name, record in records.items() if record.kind == "watched"}
    for row in rows:
        if (name := row["stream"]) in records:
            frames[name] = max(frames[name], row["frame"] + 1)
            versions[name] = max(versions[name], row["model_version"])
            if name in paths:
                paths[name].add(row["path"])
    return {
        name: replace(
            record,
            delivered=record.delivered._replace(frame=frames[name]),
            version=versions[name],
            answered_paths=sorted(paths.get(name, ())),
        )
        for name, record in records.items()
    }


def with_leap(record: Record) -> Record:
    """After a crash, skip the numbers that frames which cannot be read again may have gone out under."""
    if record.kind == "replayable":
        return record
    return replace(
        record, delivered=record.delivered._replace(frame=(record.delivered.frame // LEAP + 2) * LEAP)
    )


def record_for(name: str, stream: Stream, saved: Record | None, appending: bool) -> Record:
    """A stream's learner goes with its name. A new source under that name is read from its start."""
    fresh = Record(stream.recipe, stream.source.identity, stream.kind)
    if saved is None:
        return fresh
    check_fit(name, saved.recipe, fresh.recipe)
    record = replace(saved, recipe=fresh.recipe, source=fresh.source, kind=fresh.kind)
    if (saved.source, saved.kind) != (fresh.source, fresh.kind) and stream.source.seekable:
        if appending and saved.delivered.frame:
            raise UsageError(
                f"The stream {name} was {saved.source}, and is now {fresh.source}. Its frames would be "
                "numbered from 0 again, so choose another output, or another name for the stream."
            )
        snapshot = saved.snapshot and replace(saved.snapshot, position=Position())
        record = replace(record, snapshot=snapshot, delivered=Position(), answered_paths=[], ledger=b"")
    if record.snapshot is None:
        return record
    message = f"Resumed with the learner of version {record.snapshot.version}"
    if changed := [
        key for key, value in fresh.recipe.options.items() if saved.recipe.options.get(key) != value
    ]:
        message += f", and other values of {', '.join(changed)}"
    event = Event(time.time(), record.delivered.frame, record.snapshot.version, "resumed", f"{message}.")
    return replace(record, events=[*record.events, event])
