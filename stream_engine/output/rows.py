"""The output's columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stream_engine.runtime.adapter import Answers
from stream_engine.settings import RunSettings
from stream_sources.feed import Batch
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
_TOP_K = {"top_class_ids": pa.list_(pa.int32()), "top_probs": pa.list_(pa.float32())}
_PROBS = {"probs": pa.list_(pa.float32())}


class RowFormat:
    def __init__(self, class_names: Sequence[str], settings: RunSettings) -> None:
        self._names = pa.array(class_names, pa.string())
        self.schema = pa.schema(
            _ALWAYS | (_TOP_K if settings.top_k else {}) | (_PROBS if settings.probs else {})
        )

    def rows(self, stream: str, batch: Batch, answers: Answers) -> pa.RecordBatch:
        frames, times, labels, paths = zip(*batch.rows, strict=True)
        columns = {
            name: _lists(array) if array.ndim == 2 else array for name, array in answers.columns.items()
        }
        columns |= {
            "stream": [stream] * len(frames),
            "frame": frames,
            "time": times,
            "class_name": self._names.take(answers.columns["class_id"]),
            "label": [None if label == UNLABELLED else label for label in labels],
            "model_version": [answers.version] * len(frames),
            "path": paths,
        }
        columns.setdefault("smoothed_class_id", pa.nulls(len(frames), pa.int32()))
        return pa.record_batch(columns, schema=self.schema)


def _lists(array: NDArray[Any]) -> pa.Array:
    return pa.ListArray.from_arrays(
        np.arange(0, array.size + 1, array.shape[1], dtype=np.int32), array.ravel()
    )
