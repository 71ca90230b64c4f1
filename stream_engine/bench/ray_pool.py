"""Benchmark workers on Ray's CPUs and GPUs. One actor on this machine reads the data for them all."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import ray
import torch

from stream_adapters.models.classifier import Classifier
from stream_engine.bench.plan import Plan, Run
from stream_engine.bench.pool import Pool
from stream_engine.bench.settings import Clock
from stream_engine.bench.trial import Outcome, Trials
from stream_engine.runtime.actors import node_resources, on_this_node, threads_for, wait_until_ready
from stream_engine.runtime.placement import place
from stream_engine.runtime.ray_session import ray_session
from stream_engine.runtime.shipping import Parcel
from stream_sources.shifts.library import Library

_BYTES_PER_WORKER = 4 << 30
_DEATHS = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError)


class TrialActor(Trials):
    def __init__(
        self,
        model: Parcel[Classifier],
        device: str,
        threads: int,
        batch_size: int,
        clock: Clock | None,
        library: Any,
    ) -> None:
        def fetch(run: Run, start: int, stop: int) -> Any:
            return ray.get(library.fetch.remote(run.key, run.stream, start, stop))

        torch.set_num_threads(threads)
        super().__init__(model.open(), device, batch_size, clock, fetch)


class _Worker:
    """An actor that is replaced when it has died, for lack of memory say."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self._start, self.actor = start, start()
        self._last: Future[Outcome] | None = None

    def __call__(self, run: Run, resets: list[int], length: int) -> Future[Outcome]:
        if self._last is not None and isinstance(self._last.exception(), _DEATHS):
            self.actor = self._start()
        started: Future[Outcome] = self.actor.run.remote(run, resets, length).future()
        self._last = started
        return started


@contextmanager
def ray_pool(plan: Plan, runs: int) -> Iterator[Pool]:
    settings = plan.settings
    with ray_session(settings.ray):
        nodes = node_resources()
        placement = place(nodes, runs, settings.device, settings.workers)
        if placement.device == "cpu" and not settings.workers:
            room = sum(int(min(node.get("CPU", 0), node["memory"] // _BYTES_PER_WORKER)) for node in nodes)
            placement = place(nodes, runs, "cpu", max(1, room))
        # A worker waits while its frames are decoded. On a CPU, more threads would skew others' timing.
        decoders = 1 if placement.device == "cpu" else os.cpu_count() or 1
        library = (
            on_this_node(Library).options(max_concurrency=placement.count + 1).remote(plan.streams, decoders)
        )
        kind: Any = ray.remote(num_cpus=placement.cpus, num_gpus=placement.gpus)(TrialActor)
        arguments = (
            Parcel(plan.model),
            placement.device,
            threads_for(placement, settings),
            plan.batch_size,
            settings.clock,
            library,
        )
        workers = [_Worker(partial(kind.remote, *arguments)) for _ in range(placement.count)]
        try:
            devices = wait_until_ready([worker.actor.describe.remote() for worker in workers], placement)
            description = f"Ray: {len(workers)} x {devices[0]}"
            yield Pool(workers, lambda: ray.get(library.progress.remote()), description, _DEATHS)
        finally:
            for actor in (*(worker.actor for worker in workers), library):
                ray.kill(actor)
