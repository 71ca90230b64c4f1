"""Source actors and adapter actors. Pixels go from one to the other through shared memory."""

import os
from collections import Counter
from concurrent.futures import Future
from typing import Any

import ray
import torch

from stream_adapters.models.classifier import Classifier
from stream_engine.runtime.actors import node_resources, on_this_node, threads_for, wait_until_ready
from stream_engine.runtime.adapter import AdapterHost
from stream_engine.runtime.futures import derived
from stream_engine.runtime.garbage import collect_rarely
from stream_engine.runtime.job import Job, Stream
from stream_engine.runtime.line import Reachable
from stream_engine.runtime.messages import Condition, Plan
from stream_engine.runtime.placement import place
from stream_engine.runtime.ray_session import check_private_ray
from stream_engine.runtime.seat import Seat, is_death
from stream_engine.runtime.shipping import Parcel
from stream_engine.runtime.source_actor import SourceActor
from stream_engine.runtime.workers import Loss, Pixels, Workers
from stream_sources.feed import Batch, FeedOptions

STREAMS_PER_SOURCE_ACTOR = 32


class AdapterActor(Reachable):
    def __init__(self, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        collect_rarely()
        self._host = AdapterHost(device)

    def device_type(self) -> str:
        return self._host.device.type

    def open(
        self, stream: str, key: str, model: Parcel[Classifier] | None, plan: Parcel[Plan], *state: Any
    ) -> Condition:
        return self._host.open(stream, key, model.open() if model else None, plan.open(), *state)

    def do(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._host, method)(*arguments)
        except torch.AcceleratorError:
            os._exit(1)  # the process can never use its GPU again, so let it be replaced

    def close(self, stream: str) -> None:
        self._host.close(stream)


class RayWorkers(Workers):
    """Ray's restarts and retries stay off, since they would reorder a stream's batches.

    Standard input and Python iterables exist in this process only, so its threads read them.
    """

    def __init__(self, job: Job, folder: str | None) -> None:
        """`folder` is that of a private Ray."""
        super().__init__()
        self._folder = folder
        self._settings = settings = job.settings
        self._sources_of: dict[str, Seat] = {}
        self._homes: dict[str, Seat] = {}
        self._adapters_of: dict[str, Seat] = {}
        self._source_seats, self._adapter_seats, self._alone = list[Seat](), list[Seat](), set[str]()
        self._identities: dict[str, str] = {}
        try:
            self._placement = place(
                node_resources(), len(job.streams), settings.device, settings.adapters, settings.gpu_share
            )
            for _ in range(self._placement.count):
                self._adapter_seats.append(Seat(self._start_adapter, lambda: job.deadline, folder))
            for name, stream in job.streams.items():
                if stream.source.portable:
                    self._source_seat(name, stream)
            first = next(iter(job.streams.values()))
            self._packed = {first.model_key: Parcel(first.model)}  # while the actors are starting
            first_calls = [seat.actor.device_type.remote() for seat in self._adapter_seats]
            kinds = ", ".join(sorted(set(wait_until_ready(first_calls, self._placement))))
        except BaseException:
            self.close()
            raise
        self.description = (
            f"Ray: {len(self._source_seats)} source and {len(first_calls)} adapter actors on {kinds}"
        )

    def open_source(self, name: str, stream: Stream, feed: FeedOptions) -> Future[None]:
        if not stream.source.portable:
            return super().open_source(name, stream, feed)
        seat = self._source_seat(name, stream)
        return seat.watch(seat.actor.add.remote(name, stream.source, feed).future(), None)

    def take(self, name: str, stop: bool, most: int) -> Future[tuple[list[Batch], Pixels]]:
        if (seat := self._sources_of.get(name)) is None:
            return super().take(name, stop, most)
        if self._folder:
            return seat.call(name, "take_sealed", name, stop, most)
        batches, pixels = seat.actor.take_several.options(num_returns=2).remote(name, stop, most)
        return derived(seat.watch(batches.future(), name), lambda taken: (taken, pixels))

    def open_adapter(
        self, name: str, stream: Stream, data: bytes | None, version: int | None
    ) -> Future[Condition]:
        """While a stream's own adapter is starting, or has no node to start on, another takes it in."""
        if name not in self._homes:
            self._homes[name] = _emptiest(self._adapter_seats, self._homes)
        seat, running = self._homes[name], [seat for seat in self._adapter_seats if seat.started]
        if running and seat not in running:
            seat = _emptiest(running, self._adapters_of)
        if (before := self._adapters_of.get(name, seat)) is not seat:
            before.call(None, "close", name)
        self._adapters_of[name] = seat
        model: Any = None
        if stream.model_key not in seat.models:
            model = self._packed.pop(stream.model_key, None) or Parcel(stream.model)
        seat.models.add(stream.model_key)
        return seat.call(name, "open", name, stream.model_key, model, Parcel(stream.plan), data, version)

    def do(self, name: str, method: str, *arguments: Any) -> Future[Any]:
        return self._adapters_of[name].call(name, "do", method, *arguments)

    def release(self, name: str) -> None:
        self._homes.pop(name, None)
        self._identities.pop(name, None)
        if seat := self._adapters_of.pop(name, None):
            seat.call(None, "close", name)
        if seat := self._sources_of.pop(name, None):
            seat.actor.remove.remote(name)
        else:
            super().release(name)

    def losses(self, replace: bool) -> list[Loss]:
        if self._folder and replace:
            check_private_ray()
        found = []
        for seat in (*self._source_seats, *self._adapter_seats):
            if reason := seat.trouble():
                reads = seat in self._source_seats
                seat_of = self._sources_of if reads else self._adapters_of
                streams, started = [name for name in seat_of if seat_of[name] is seat], seat.started
                culprit = seat.replace() if replace else None
                found.append(Loss("source" if reads else "adapter", streams, reason, culprit, started))
        return found

    def is_lost(self, call: Future[Any]) -> bool:
        return is_death(call.exception())

    def isolate(self, name: str) -> None:
        if name not in self._alone:
            self._alone.add(name)
            self._sources_of[name] = self._new_source_seat()

    def adapter_of(self, name: str) -> object:
        return self._adapters_of[name]

    def is_away(self, name: str) -> bool:
        home = self._homes[name]
        return self._adapters_of[name] is not home and home.started

    def close(self) -> None:
        for seat in (*self._source_seats, *self._adapter_seats):
            seat.close()
        super().close()

    def _start_adapter(self) -> Any:
        placement = self._placement
        cpus = min(
            placement.cpus, max(int(node.get("CPU", 0)) for node in node_resources())
        )  # one may be gone
        kind: Any = ray.remote(num_cpus=cpus, num_gpus=placement.gpus)(AdapterActor)
        return kind.options(enable_task_events=False).remote(
            placement.device, threads_for(placement, self._settings)
        )

    def _source_seat(self, name: str, stream: Stream) -> Seat:
        """Streams of one camera go to one actor, where they share the connection."""
        if name not in self._sources_of:
            load, identity = Counter(self._sources_of.values()), stream.source.identity
            taken = {self._sources_of.get(other) for other in self._alone}
            kin = [self._sources_of[other] for other, known in self._identities.items() if known == identity]
            free = [s for s in self._source_seats if load[s] < STREAMS_PER_SOURCE_ACTOR and s not in taken]
            choices = (kin if stream.source.live else []) + free
            self._sources_of[name] = choices[0] if choices else self._new_source_seat()
            self._identities[name] = identity
        return self._sources_of[name]

    def _new_source_seat(self) -> Seat:
        threads = 2 * STREAMS_PER_SOURCE_ACTOR
        kind = on_this_node(SourceActor).options(max_concurrency=threads, enable_task_events=False)
        self._source_seats.append(
            Seat(lambda: kind.remote({}), lambda: self._settings.deadline, self._folder, threads)
        )
        return self._source_seats[-1]


def _emptiest(seats: list[Seat], seat_of: dict[str, Seat]) -> Seat:
    return min(seats, key=Counter(seat_of.values()).__getitem__)
