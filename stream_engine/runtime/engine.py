"""The supervisor: starts the workers, drives every stream, and turns answers into rows."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Self

import pyarrow as pa

from stream_engine.errors import RunError, UsageError
from stream_engine.monitoring.prometheus import serve_metrics
from stream_engine.monitoring.stats import StreamStats
from stream_engine.output.rows import RowFormat
from stream_engine.runtime.job import Job
from stream_engine.runtime.lane import Lane, Workers, log
from stream_engine.runtime.workers import LocalWorkers

_IDLE_SECONDS = 0.2


class Engine:
    """Enter it to start the metrics server and the workers; leaving it ends all that it started."""

    workers: Workers

    def __init__(self, job: Job) -> None:
        self.job = job
        self.format = RowFormat(job.model.class_names, job.settings)
        self.stats = {
            name: StreamStats(stream.method.name, _least(stream.source.total, stream.feed.max_frames))
            for name, stream in job.streams.items()
        }
        self.metrics_url: str | None = None
        self.stopping = False
        """Set this, from a signal handler if need be, to finish the batches in flight and end."""

    def __enter__(self) -> Self:
        settings = self.job.settings
        with ExitStack() as stack:
            if settings.metrics_port is not None:
                server = serve_metrics(self.stats, settings.metrics_host, settings.metrics_port)
                self.metrics_url = stack.enter_context(server)
            if settings.ray:
                from stream_engine.runtime.ray_session import ray_session
                from stream_engine.runtime.ray_workers import RayWorkers

                stack.enter_context(ray_session(settings.ray))
                self.workers = stack.enter_context(closing(RayWorkers(self.job)))
            else:
                self.workers = stack.enter_context(closing(LocalWorkers(self.job)))
            self._started = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._started.close()

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Rows as they are answered. A stream's failure is raised once the others have ended."""
        wake, errors = threading.Event(), list[Exception]()
        lanes = [
            Lane(name, stream.source.live, self.workers, self.stats[name], wake)
            for name, stream in self.job.streams.items()
        ]
        while lanes:
            wake.clear()
            answered = [(lane.name, *result) for lane in lanes for result in lane.advance(self.stopping)]
            for result in answered:
                yield self.format.rows(*result)
            failed = [lane.error for lane in lanes if lane.finished and lane.error]
            errors += failed
            if lanes := [lane for lane in lanes if not lane.finished]:
                for error in failed:
                    log.error("%s", error)
                wake.wait(_IDLE_SECONDS)
        if errors:
            kind = UsageError if all(isinstance(error, UsageError) for error in errors) else RunError
            raise kind("\n".join(map(str, errors)))


def _least(*counts: int | None) -> int | None:
    return min((count for count in counts if count is not None), default=None)
