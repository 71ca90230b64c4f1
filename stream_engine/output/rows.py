"""The output's columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stream_engine.runtime.job import Job
from stream_engine.runtime.messages import Answers
from stream_sources.feed import Row
from stream_sources.labels import UNLABELLED

_ALWAYS = {
    "stream": pa.string(),
    "frame": pa.int64(),
    "time": pa.float64(),
    "class_id": pa.int32(),
    "class_name": pa.string(),
    "confidence": pa.float32(),
    "smoothed_class_id": pa.int32(),
    "label": pa.int32(),
    "model_version": pa.int64(),
    "path": pa.string(),
}
_ROW, _FLOATS = pa.struct(_ALWAYS), pa.list_(pa.float32())


def schema_of(job: Job) -> pa.Schema:
    settings, columns = job.settings, dict(_ALWAYS)
    if settings.gallery is not None or any(stream.plan.gallery for stream in job.streams.values()):
        columns |= {"instance": pa.string(), "similarity": pa.float32()}
    if settings.top_k:
        columns |= {"top_class_ids": pa.list_(pa.int32()), "top_probs": _FLOATS}
    return pa.schema(columns | {name: _FLOATS for name in ("probs", "embedding") if getattr(settings, name)})


def record_batch(
    schema: pa.Schema, stream: str, class_names: Sequence[str], rows: Sequence[Row], answers: Answers
) -> pa.RecordBatch:
    columns, nulls = answers.columns, [None] * len(rows)
    cells = {name: array.tolist() for name, array in columns.items() if name in _ALWAYS}
    cells |= {
        "stream": [stream] * len(rows),
        "frame": [row.frame for row in rows],
        "time": [row.time for row in rows],
        "class_name": [class_names[index] for index in cells["class_id"]],
        "label": [None if row.label == UNLABELLED else row.label for row in rows],
        "path": [row.path for row in rows],
    }
    # Each conversion has a fixed cost, so these columns share one.
    always = pa.array(list(zip(*(cells.get(name, nulls) for name in _ALWAYS), strict=True)), _ROW)
    if not (more := schema.names[len(_ALWAYS) :]):
        return pa.RecordBatch.from_struct_array(always)
    others = (_column(columns[name]) if name in columns else nulls for name in more)
    return pa.record_batch([*always.flatten(), *others], schema=schema)


def _column(array: NDArray[Any]) -> Any:
    if array.ndim == 1:
        return array
    return pa.ListArray.from_arrays(
        np.arange(0, array.size + 1, array.shape[1], dtype=np.int32), array.ravel()
    )
