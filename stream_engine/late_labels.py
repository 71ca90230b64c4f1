"""A file of late labels, by stream and frame."""

from pathlib import Path
from typing import Any

from stream_engine.errors import UsageError
from stream_sources import SourceError
from stream_sources.label_file import FRAME, LABEL, column_of, frame_number
from stream_sources.tables import read_table


def read_labels(path: Path, stream: str | None) -> list[dict[str, Any]]:
    """Rows without a label are left out, so the engine's own CSV output can be filled in and sent back."""
    if not (rows := read_table(path, ("stream", *FRAME, *LABEL))):
        raise UsageError(f"{path} has no rows below its headings.")
    frame = column_of(rows[0], FRAME, str(path))
    label = column_of(rows[0], LABEL[:1] if LABEL[0] in rows[0] else LABEL, str(path))
    labels = []
    for row in rows:
        name = row.get("stream") or stream
        if row[label] not in ("", "-1") and stream in (None, name):
            try:
                labels.append({"stream": name, "frame": frame_number(row[frame]), "label": row[label]})
            except SourceError as error:
                raise UsageError(f"{path}, line {row.line}: {error}") from error
    if not labels:
        raise UsageError(f"{path} has no labels" + (f" for the stream {stream}." if stream else "."))
    return labels
