"""Where sources are read and learners run. These workers are threads; `ray_workers` has the actors."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from stream_engine.runtime.adapter import AdapterHost, AdapterPlan, Answers, Learned
from stream_engine.runtime.job import Job
from stream_sources.feed import Batch
from stream_sources.host import SourceHost

Pixels = Any
"""A handle to a batch's pixels. The supervisor passes it from `take` to `adapt` without looking inside."""


def source_host_plan(job: Job, streams: Iterable[str]) -> dict[str, Any]:
    return {name: (job.streams[name].source, job.streams[name].feed) for name in streams}


def adapter_plan(job: Job, streams: Iterable[str]) -> AdapterPlan:
    methods = {name: job.streams[name].method for name in streams}
    return AdapterPlan(job.model, methods, job.settings.seed, job.settings.top_k, job.settings.probs)


class LocalSources:
    def __init__(self, job: Job, streams: list[str]) -> None:
        self._host = SourceHost(source_host_plan(job, streams))
        self._threads = ThreadPoolExecutor(max(1, len(streams)), "take")

    def take(self, stream: str, stop: bool) -> tuple[Future[Batch], Pixels]:
        """The pixels come as a list that holds the array once the batch is done."""
        pixels = []

        def take() -> Batch:
            batch, array = self._host.take(stream, stop)
            pixels.append(array)
            return batch

        return self._threads.submit(take), pixels

    def close(self) -> None:
        self._host.close()
        self._threads.shutdown(cancel_futures=True)


class LocalWorkers:
    def __init__(self, job: Job) -> None:
        self.adapter = AdapterHost(adapter_plan(job, job.streams), job.settings.device)
        self.description = f"one process on {self.adapter.device}"
        self._sources = LocalSources(job, list(job.streams))
        self._thread = ThreadPoolExecutor(1, "adapt")

    def take(self, stream: str, stop: bool) -> tuple[Future[Batch], Pixels]:
        return self._sources.take(stream, stop)

    def adapt(self, stream: str, pixels: Pixels) -> tuple[Future[Answers], Future[Learned]]:
        answers = self._thread.submit(self.adapter.infer, stream, *pixels)
        return answers, self._thread.submit(self.adapter.learn, stream)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._sources.close()
