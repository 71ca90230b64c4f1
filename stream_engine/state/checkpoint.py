"""A checkpoint, and its format: a ZIP file of one JSON manifest and each stream's arrays."""

import json
import zipfile
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import IO, Any, Literal

from stream_engine.errors import UsageError
from stream_engine.monitoring.events import Event
from stream_engine.output.files import OutputPosition
from stream_sources.feed import Position

FORMAT = 1
SourceKind = Literal["replayable", "watched", "fleeting"]
"""Read again from any position; read on from a position, as a watched folder is; or never read again."""
_MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Recipe:
    """What a stream's learner was made of. `weights` is a digest of the model and its preprocessing."""

    model: str
    weights: str
    method: str
    guard: bool
    teach: bool
    options: dict[str, Any]


@dataclass(frozen=True)
class Snapshot:
    """A stream's adapted state once it had seen every frame before `position`."""

    position: Position
    version: int
    time: float
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class Record:
    """All that is kept of one stream. Rows may have been `delivered` beyond its snapshot."""

    recipe: Recipe
    source: str
    kind: SourceKind
    snapshot: Snapshot | None = None
    delivered: Position = Position()
    version: int = 0
    events: list[Event] = field(default_factory=list)
    answered_paths: list[str] = field(default_factory=list)
    """Files of a watched folder that lie beyond `delivered`, and yet have their rows."""
    ledger: bytes = field(default=b"", repr=False)


@dataclass(frozen=True)
class Checkpoint:
    streams: dict[str, Record] = field(default_factory=dict)
    output: OutputPosition | None = None
    unsent: list[dict[str, Any]] = field(default_factory=list)
    """Rows that the webhook has not yet accepted."""
    closed: bool = False
    """Whether the engine ended with it, so that no row went out afterwards."""


def write_checkpoint(checkpoint: Checkpoint, file: IO[bytes]) -> None:
    manifest: dict[str, Any] = asdict(checkpoint) | {"format": FORMAT}
    with zipfile.ZipFile(file, "w") as archive:
        for index, stream in enumerate(manifest["streams"].values()):
            archive.writestr(
                f"{index}/ledger.npy", stream.pop("ledger"), zipfile.ZIP_DEFLATED, compresslevel=1
            )
            if stream["snapshot"]:
                archive.writestr(f"{index}/state.safetensors", stream["snapshot"].pop("data"))
        archive.writestr(_MANIFEST, json.dumps(manifest), zipfile.ZIP_DEFLATED)


def read_checkpoint(file: IO[bytes], whole: Collection[str] | None = None) -> Checkpoint:
    """Only the streams in `whole`, by default all, come with their arrays. All that is read is checked."""
    with zipfile.ZipFile(file) as archive:
        manifest = json.loads(archive.read(_MANIFEST))
        if manifest["format"] > FORMAT:
            raise UsageError(
                f"The state has format {manifest['format']}, and this release reads up to {FORMAT}. "
                "Upgrade, or use another --state directory."
            )
        streams = {name: _record(entry) for name, entry in manifest["streams"].items()}
        for index, (name, record) in enumerate(streams.items()):
            if whole is None or name in whole:
                snapshot = record.snapshot and replace(
                    record.snapshot, data=archive.read(f"{index}/state.safetensors")
                )
                streams[name] = replace(record, snapshot=snapshot, ledger=archive.read(f"{index}/ledger.npy"))
    output = manifest["output"] and OutputPosition(**manifest["output"])
    return Checkpoint(streams, output, manifest["unsent"], manifest["closed"])


def _record(entry: dict[str, Any]) -> Record:
    if snapshot := entry["snapshot"]:
        snapshot = Snapshot(**snapshot | {"position": Position(*snapshot["position"]), "data": b""})
    typed = {
        "recipe": Recipe(**entry["recipe"]),
        "snapshot": snapshot,
        "delivered": Position(*entry["delivered"]),
        "events": [Event(**event) for event in entry["events"]],
    }
    return Record(**entry | typed)


def misfit(saved: Recipe, wanted: Recipe) -> str | None:
    """Why a state cannot serve, as the end of a sentence, if it cannot."""
    if saved.weights != wanted.weights:
        return f"was made with another model: {saved.model}, with other weights, size, mean or std than now"
    if (saved.method, saved.guard) != (wanted.method, wanted.guard):
        was, now = (each.method + ("" if each.guard else " without the guard") for each in (saved, wanted))
        return f"belongs to the method {was}, not {now}"
    return "was made with --teach" if saved.teach and not wanted.teach else None
