"""The place of one actor, which outlasts the actor: it notices death and silence, and starts another."""

import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray

from stream_engine.runtime.actors import READY_SECONDS
from stream_engine.runtime.line import Line

_SLOW_MARGIN = 5  # An actor gets this many times its slowest answer so far, if that exceeds the deadline.
_RETRY_SECONDS, _FORGIVEN_SECONDS = 2.0, 3600.0


def is_death(error: BaseException | None) -> bool:
    """Ray wraps what the actor's own code raised; any other error of Ray's means that the actor is gone."""
    return isinstance(error, ray.exceptions.RayError) and not isinstance(error, ray.exceptions.RayTaskError)


class Seat:
    """`start` makes an actor, which runs `threads` calls at once. Those made before it is up wait for it.

    Given the folder of a private Ray, it calls the actor over a `Line`.
    """

    def __init__(
        self, start: Callable[[], Any], deadline: Callable[[], float], folder: str | None, threads: int = 1
    ) -> None:
        self._start, self._deadline, self._lock = start, deadline, threading.Lock()
        self._folder, self._threads = folder, threads
        self._line: Line | None = None
        self._slowest, self._hangs = 0.0, 0
        self._begin()

    @property
    def started(self) -> bool:
        return self.ready.done() and not self.ready.exception()

    def call(self, stream: str | None, method: str, *arguments: Any) -> Future[Any]:
        if self._line:
            return self.watch(self._line.call(method, *arguments), stream)
        return self.watch(getattr(self.actor, method).remote(*arguments).future(), stream)

    def watch(self, future: Future[Any], stream: str | None) -> Future[Any]:
        """Take note of a call that was made on `actor` for a stream."""
        with self._lock:
            if not self._calls:
                self._heard_at = time.monotonic()
            self._calls[future] = stream
        future.add_done_callback(self._ended)
        return future

    def trouble(self) -> str | None:
        """Why the actor must be replaced, if it must."""
        now = time.monotonic()
        if self._died:  # an actor that cannot start is not tried again in a tight loop
            return "died" if self.started or now - self._begun_at > _RETRY_SECONDS else None
        # Each hang in a row doubles the time: the actor may only be slow, and must get through in the end.
        patience = max(self._deadline(), _SLOW_MARGIN * self._slowest) * 2**self._hangs
        allowed = patience if self.started else max(patience, READY_SECONDS)
        if self._calls and now - self._heard_at > allowed:
            return f"gave no answer for {allowed:.0f} s"
        return None

    def replace(self) -> str | None:
        """Start anew. Return the stream whose call the old actor had in hand."""
        with self._lock:
            culprit = next(iter(self._calls.values()), None)
            self._hangs = self._hangs + 1 if self.started and not self._died else 0
        self.close()
        self._begin()
        return culprit

    def close(self) -> None:
        ray.kill(self.actor)
        if self._line:
            self._line.close()

    def _begin(self) -> None:
        with self._lock:
            self._calls: dict[Future[Any], str | None] = {}
            self._died, self._begun_at = False, time.monotonic()
        self.actor, self.models = self._start(), set[str]()
        if self._folder:
            self._line = Line(self.actor, f"{self._folder}/{uuid.uuid4().hex}", self._threads)
        self.ready = self.call(None, "__ray_ready__")

    def _ended(self, future: Future[Any]) -> None:
        with self._lock:
            if future not in self._calls:  # of an earlier actor
                return
            if is_death(future.exception()):
                self._died = True
                return
            now = time.monotonic()
            if self._calls.pop(future) is not None:
                self._slowest = max(self._slowest, now - self._heard_at)
            if now - self._begun_at > _FORGIVEN_SECONDS:
                self._hangs = 0
            self._heard_at = now
