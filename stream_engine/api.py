"""`run` for Python programs."""

from collections.abc import Generator, Mapping
from dataclasses import fields
from os import PathLike
from typing import Any

import pyarrow as pa

from stream_engine.runtime.engine import Engine
from stream_engine.runtime.job import Job, plain_job
from stream_engine.settings import RunSettings


def run(*sources: Any, **keywords: Any) -> Generator[pa.RecordBatch]:
    """Adapt a model on each source, and yield record batches with one row per frame.

    A source is a path, pattern, URL or camera index, Arrow data, or an iterable of images. A mapping names
    its streams, and a list of paths stands for them all. Keywords are the command line's options (`model`
    is required) and the method's. `ray=False` stays in this process. Mistakes are raised at once; the
    engine starts with the first batch, and stops when the generator ends or is closed.
    """
    known = {item.name for item in fields(RunSettings)}
    settings = RunSettings(**{key: value for key, value in keywords.items() if key in known})
    given: list[tuple[str | None, object]] = []
    for source in sources:
        if isinstance(source, Mapping):
            given += source.items()
        elif (
            isinstance(source, list | tuple) and source and all(isinstance(s, str | PathLike) for s in source)
        ):
            given += [(None, item) for item in source]
        else:
            given.append((None, source))
    return _batches(plain_job(given, settings, {k: v for k, v in keywords.items() if k not in known}))


def _batches(job: Job) -> Generator[pa.RecordBatch]:
    with Engine(job) as engine:
        yield from engine.batches()
