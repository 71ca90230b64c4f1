"""One stream's calls to its adapter, whose results are taken in the order of the calls."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from stream_engine.errors import RunError, UsageError, one_line
from stream_engine.runtime.workers import Pixels, Workers
from stream_sources.feed import Batch


@dataclass(frozen=True)
class Flight:
    """A batch on its way to be answered. Its age counts from `since`."""

    batch: Batch
    pixels: Pixels
    """Those of its whole `take`."""
    since: float


@dataclass(frozen=True)
class Call:
    """A failure goes to whoever waits for `reply`. Without one, it is raised."""

    future: Future[Any]
    then: Callable[[Any], Any]
    flight: Flight | None = None
    reply: Future[Any] | None = None
    item: tuple[str, int] | None = None
    """Where calls share a future, this one's stream and place in the result. A failure may stand there."""

    def outcome(self) -> Any:
        """The result, or the exception."""
        if error := self.future.exception():
            return error
        result = self.future.result()
        return result if self.item is None else result[self.item[0]][self.item[1]]


class Calls:
    def __init__(self, workers: Workers, wake: threading.Event) -> None:
        self._workers, self._wake, self._queue = workers, wake, deque[Call]()
        self.heard_at = time.monotonic()
        """When the adapter last answered, or had nothing to do."""

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def unanswered(self) -> list[Flight]:
        return [call.flight for call in self._queue if call.flight]

    def add(self, call: Call) -> None:
        watched = bool(self._queue) and self._queue[-1].future is call.future
        self._queue.append(call)
        if not watched:
            call.future.add_done_callback(lambda _: self._wake.set())

    def next_result(self) -> tuple[Call, Any] | None:
        """The oldest call and its result, if it has one. A call that ended with its actor never has."""
        while self._queue:
            if not (call := self._queue[0]).future.done() or self._workers.is_lost(call.future):
                return None
            self.heard_at, outcome = time.monotonic(), call.outcome()
            if not isinstance(outcome, BaseException):
                return self._queue.popleft(), outcome
            if not call.reply:
                raise outcome
            _refuse(self._queue.popleft(), UsageError(one_line(outcome, typed=False)))
        self.heard_at = time.monotonic()
        return None

    def clear(self, reason: str) -> list[Flight]:
        """Forget the calls under way, and return the batches among them that have no answer."""
        unanswered = self.unanswered
        while self._queue:
            _refuse(self._queue.pop(), RunError(reason))
        return unanswered


def _refuse(call: Call, error: Exception) -> None:
    if call.reply and not call.reply.done():
        call.reply.set_exception(error)
