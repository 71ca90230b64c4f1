"""Calls to an actor of the private Ray, over a socket of their own.

A call through Ray takes milliseconds, and a batch needs three. Ray still starts and ends the actor.
"""

import itertools
import queue
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray

from stream_engine.errors import Relayed
from stream_engine.runtime.futures import settle
from stream_engine.runtime.wire import Message, Sealed, received


class Reachable:
    """An actor's end. With one thread, calls run in the order in which they were made."""

    def listen(self, address: str, threads: int) -> None:
        """Whoever connects can run code here, so no other user may be able to enter the address's folder."""
        self._replying = threading.Lock()
        server = socket.create_server(address, family=socket.AF_UNIX)
        threading.Thread(target=self._serve, args=(server, threads), name="line", daemon=True).start()

    def _serve(self, server: socket.socket, threads: int) -> None:
        with server, server.accept()[0] as peer, ThreadPoolExecutor(threads, "call") as pool:
            Path(server.getsockname()).unlink()
            for call in received(peer):
                pool.submit(self._answer, peer, *call)

    def _answer(self, peer: socket.socket, ticket: int, method: str, arguments: list[Any]) -> None:
        try:
            opened = [each.open() if isinstance(each, Sealed) else each for each in arguments]
            reply = Message((ticket, getattr(self, method)(*opened)))
        except Exception as error:  # whatever a learner or a source raised
            reply = Message((ticket, Relayed.of(error)))
        with self._replying:
            reply.send(peer)


class Line:
    """The supervisor's end. No call waits, even if the actor has not started yet or reads nothing."""

    def __init__(self, actor: Any, address: str, threads: int) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(True)  # the program may have set a default timeout
        self._tickets, self._awaited = itertools.count(), dict[int, Future[Any]]()
        self._outbox = queue.SimpleQueue[Message | None]()
        self._listening: Future[None] = actor.listen.remote(address, threads).future()
        threading.Thread(target=self._write, args=[address], name="line", daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """A `Sealed` argument arrives opened. If the actor is gone, the result is Ray's error for that."""
        ticket, result = next(self._tickets), Future[Any]()
        message = Message((ticket, method, arguments))
        self._awaited[ticket] = result
        self._outbox.put(message)
        return result

    def close(self) -> None:
        """Fail the calls under way. No more may be made."""
        self._hang_up()
        self._outbox.put(None)

    def _write(self, address: str) -> None:
        with self._socket:
            with suppress(ray.exceptions.RayError, OSError):  # then each message fails
                self._listening.result()
                self._socket.connect(address)
                threading.Thread(target=self._read, name="line", daemon=True).start()
            while message := self._outbox.get():
                try:
                    message.send(self._socket)
                except OSError:
                    self._hang_up()

    def _read(self) -> None:
        try:
            for ticket, outcome in received(self._socket):
                if result := self._awaited.pop(ticket, None):
                    settle(result, outcome)
        finally:
            self._hang_up()

    def _hang_up(self) -> None:
        with suppress(OSError):  # it is not connected
            self._socket.shutdown(socket.SHUT_RDWR)
        for ticket in list(self._awaited):
            if result := self._awaited.pop(ticket, None):
                result.set_exception(ray.exceptions.ActorDiedError())
