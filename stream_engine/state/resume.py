"""Where each stream goes on from, given the last checkpoint and the rows written after it."""

import time
from collections.abc import Iterable
from dataclasses import replace

from stream_adapters import taught_examples
from stream_engine.errors import UsageError
from stream_engine.monitoring.events import Event
from stream_engine.output.formats import Row
from stream_engine.runtime.job import Stream
from stream_engine.state.checkpoint import Record, Snapshot, misfit
from stream_engine.state.encoding import decode, encode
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
    if reason := misfit(saved.recipe, fresh.recipe):
        if not stream.settings.change_model:
            raise UsageError(
                f"The state of the stream {name} {reason}. Use another --state directory, or pass "
                "--change-model to keep its place, gallery and taught classes, and start its learner afresh."
            )
        saved = _carried_over(name, saved, stream)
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


def _carried_over(name: str, saved: Record, stream: Stream) -> Record:
    """Only named images mean anything to another model. It embeds them again."""
    old = decode(saved.snapshot.data) if saved.snapshot else {}
    carried, version = dict(old.get("carried", {})), saved.version + 1
    if "learner" in old and (taught := taught_examples(old["learner"])) and taught[1]:
        carried["taught"] = taught
    if "gallery" in old:
        carried["gallery"] = old["gallery"]["images"], old["gallery"]["names"]
    if "taught" in carried and not stream.plan.adds_classes:
        raise UsageError(f"The stream {name} has taught classes, which would be lost. Pass --teach too.")
    data = encode({"carried": carried, "enrolled": old.get("enrolled", []), "version": version})
    message = (
        f"The model is now {stream.recipe.model}, with {stream.recipe.method}; the learner starts afresh."
    )
    event = Event(time.time(), saved.delivered.frame, version, "new_model", message)
    snapshot = Snapshot(saved.delivered, version, event.time, data)
    events = [*saved.events, event]
    return replace(saved, recipe=stream.recipe, snapshot=snapshot, version=version, events=events, ledger=b"")
