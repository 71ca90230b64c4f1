"""Where sources are read and learners run. These workers are threads; `ray_workers` has the actors."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

from stream_adapters.device import dismiss_helpers
from stream_engine.runtime.adapter import AdapterHost
from stream_engine.runtime.job import Stream
from stream_engine.runtime.messages import Condition
from stream_sources.feed import Batch, FeedOptions
from stream_sources.host import SourceHost

Pixels = Any
"""The pixels of a `take`, or a reference to them. The supervisor passes it on without looking inside."""

_MOST_THREADS = 4096  # made as they are needed: one for each stream that is waiting for frames


@dataclass(frozen=True)
class Loss:
    """An actor has died or hung, and its `streams` have a new one. It was working for `culprit`."""

    role: Literal["source", "adapter"]
    streams: list[str]
    reason: str
    culprit: str | None
    had_started: bool


class Workers:
    """Every call returns at once. An adapter's calls run in the order in which they were made."""

    description: str

    def __init__(self) -> None:
        self._sources = SourceHost({})
        self._readers = ThreadPoolExecutor(_MOST_THREADS, "take")

    def open_source(self, name: str, stream: Stream, feed: FeedOptions) -> Future[None]:
        return self._readers.submit(self._sources.add, name, stream.source, feed)

    def take(self, name: str, stop: bool, most: int) -> Future[tuple[list[Batch], Pixels]]:
        return self._readers.submit(self._sources.take_several, name, stop, most)

    def open_adapter(
        self, name: str, stream: Stream, data: bytes | None, version: int | None
    ) -> Future[Condition]:
        raise NotImplementedError

    def do(self, name: str, method: str, *arguments: Any) -> Future[Any]:
        """Call a method of the `AdapterHost` that has this stream."""
        raise NotImplementedError

    def call(self, name: str, method: str, *arguments: Any) -> Future[Any]:
        """Call a method of the stream's `Adaptation`."""
        return self.do(name, "call", name, method, *arguments)

    def release(self, name: str) -> None:
        """Free what a stream holds."""
        self._readers.submit(self._sources.remove, name)

    def losses(self, replace: bool) -> list[Loss]:
        """The actors that have died or hung. Replacing one waits on Ray, which a stop may have ended too."""
        return []

    def is_lost(self, call: Future[Any]) -> bool:
        """Whether a finished call ended with its actor, which `losses` will report."""
        return False

    def isolate(self, name: str) -> None:
        """From its next opening, read the stream in an actor of its own."""

    def adapter_of(self, name: str) -> object:
        """Equal for streams that share an adapter."""
        return self

    def is_away(self, name: str) -> bool:
        """Whether the stream is a guest of another adapter, and `open_adapter` would take it home."""
        return False

    def close(self) -> None:
        self._sources.close()
        self._readers.shutdown(cancel_futures=True)


class LocalWorkers(Workers):
    def __init__(self, device: str) -> None:
        super().__init__()
        dismiss_helpers()  # this thread's, from loading the model
        self._host, self._thread = AdapterHost(device), ThreadPoolExecutor(1, "adapt")
        self.description = f"one process on {self._host.device}"

    def open_adapter(
        self, name: str, stream: Stream, data: bytes | None, version: int | None
    ) -> Future[Condition]:
        return self._thread.submit(
            self._host.open, name, stream.model_key, stream.model, stream.plan, data, version
        )

    def do(self, name: str, method: str, *arguments: Any) -> Future[Any]:
        return self._thread.submit(getattr(self._host, method), *arguments)

    def release(self, name: str) -> None:
        super().release(name)
        self._thread.submit(self._host.close, name)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        super().close()
