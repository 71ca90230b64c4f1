"""The results folder. A finished run is one file, so an interrupted benchmark resumes by looking."""

import json
import re
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from stream_engine.bench.plan import Plan, Run
from stream_engine.bench.trial import Measures, Outcome
from stream_engine.errors import UsageError
from stream_engine.output.disk import replacing
from stream_sources.shifts import write_order

_COLUMNS = ("class_id", "confidence", "adapted", "smoothed_class_id")


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if folder.exists() and not (folder / "runs").is_dir() and (folder.is_file() or any(folder.iterdir())):
            raise UsageError(
                f"{folder} holds something other than a benchmark. Choose a new or empty folder."
            )

    def make(self, *folders: str) -> None:
        for name in folders:
            (self.folder / name).mkdir(parents=True, exist_ok=True)

    def begin(self, plan: Plan) -> None:
        """Make the folder, and save each stream as an order file."""
        self.make("runs", "orders")
        for stream in plan.streams:
            # The digest keeps another stream of the same name from being replaced.
            name = re.sub(r"[^\w.-]", "_", stream.name)
            with self.writing(f"orders/{name}.seed{stream.seed}.{stream.fingerprint[:6]}.parquet") as path:
                write_order(stream.order, path)

    def writing(self, name: str) -> AbstractContextManager[Path]:
        return replacing(self.folder / name)

    def save(self, run: Run, outcome: Outcome) -> None:
        arrays = (outcome.classes, outcome.confidence, outcome.adapted, outcome.smoothed)
        table = pa.table(arrays, _COLUMNS).replace_schema_metadata(
            {"measures": json.dumps(asdict(outcome.measures))}
        )
        with self.writing(f"runs/{run.key}.parquet") as path:
            pq.write_table(table, path, compression="zstd", write_page_checksum=True)

    def load(self, run: Run) -> Outcome | None:
        """The run's outcome, or None if it is absent or damaged and so must be run."""
        try:
            with (self.folder / "runs" / f"{run.key}.parquet").open("rb") as file:
                table = pq.ParquetFile(file, page_checksum_verification=True).read(use_threads=False)
            classes, confidence, adapted, smoothed = (table[name].to_numpy() for name in _COLUMNS)
            return Outcome(
                classes,
                confidence,
                adapted,
                smoothed,
                Measures(**json.loads(table.schema.metadata[b"measures"])),
            )
        except OSError, pa.ArrowException, KeyError, TypeError, ValueError:
            return None
