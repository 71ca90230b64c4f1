"""Source actors and adapter actors. Pixels go from one to the other through Ray's object store."""

from concurrent.futures import Future
from typing import Any

import ray
import torch

from stream_engine.runtime.actors import node_resources, on_this_node, threads_for, wait_until_ready
from stream_engine.runtime.adapter import AdapterHost, AdapterPlan, Answers, Learned
from stream_engine.runtime.job import Job
from stream_engine.runtime.placement import place
from stream_engine.runtime.shipping import Parcel
from stream_engine.runtime.workers import LocalSources, Pixels, adapter_plan, source_host_plan
from stream_sources.feed import Batch
from stream_sources.host import SourceHost

STREAMS_PER_SOURCE_ACTOR = 32


class AdapterActor(AdapterHost):
    def __init__(self, plan: Parcel[AdapterPlan], device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        super().__init__(plan.open(), device)

    def device_type(self) -> str:
        return self.device.type


class RayWorkers:
    """Ray's retries stay off, since they would reorder a stream's batches."""

    def __init__(self, job: Job) -> None:
        self._job, self._actors = job, list[Any]()
        self._source_of: dict[str, Any] = {}
        self._adapter_of: dict[str, Any] = {}
        # Standard input and Python iterables exist in this process only.
        self._local = LocalSources(job, [name for name, s in job.streams.items() if not s.source.portable])
        try:
            self.description = self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> str:
        job, settings, names = self._job, self._job.settings, list(self._job.streams)
        placement = place(
            node_resources(), len(names), settings.device, settings.adapters, settings.gpu_share
        )
        adapter_class: Any = ray.remote(num_cpus=placement.cpus, num_gpus=placement.gpus)(AdapterActor)
        for group in (names[index :: placement.count] for index in range(placement.count)):
            actor = adapter_class.remote(
                Parcel(adapter_plan(job, group)), placement.device, threads_for(placement, settings)
            )
            self._actors.append(actor)
            self._adapter_of |= dict.fromkeys(group, actor)
        devices = [actor.device_type.remote() for actor in self._actors]

        source_class = on_this_node(SourceHost)
        portable = [name for name in names if job.streams[name].source.portable]
        for start in range(0, len(portable), STREAMS_PER_SOURCE_ACTOR):
            group = portable[start : start + STREAMS_PER_SOURCE_ACTOR]
            actor = source_class.options(max_concurrency=len(group)).remote(source_host_plan(job, group))
            self._actors.append(actor)
            self._source_of |= dict.fromkeys(group, actor)

        kinds = sorted(set(wait_until_ready(devices, placement)))
        sources = len(self._actors) - placement.count
        return f"Ray: {sources} source and {placement.count} adapter actors on {', '.join(kinds)}"

    def take(self, stream: str, stop: bool) -> tuple[Future[Batch], Pixels]:
        if stream not in self._source_of:
            return self._local.take(stream, stop)
        batch, pixels = self._source_of[stream].take.options(num_returns=2).remote(stream, stop)
        return batch.future(), [pixels]

    def adapt(self, stream: str, pixels: Pixels) -> tuple[Future[Answers], Future[Learned]]:
        actor = self._adapter_of[stream]
        return actor.infer.remote(stream, *pixels).future(), actor.learn.remote(stream).future()

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        self._local.close()
