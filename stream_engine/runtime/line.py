"""Calls to an actor of the private Ray, over a socket of their own.

A call through Ray takes milliseconds, and a camera's batch needs three. Ray still starts and ends the actor,
and brings it whatever is passed by reference.
"""

import itertools
import pickle
import queue
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from stream_engine.errors import Relayed
from stream_engine.runtime.futures import settle


@dataclass(frozen=True)
class _Deposit:
    """Stands for an argument that comes through Ray."""

    ticket: int


class Reachable:
    """An actor's end. With one thread, calls run in the order in which they were made."""

    def listen(self, address: str, threads: int) -> None:
        """Whoever connects can run code here, so no other user may be able to enter the address's folder."""
        self._deposits, self._replying = dict[int, Future[Any]](), threading.Lock()
        server = socket.create_server(address, family=socket.AF_UNIX)
        threading.Thread(target=self._serve, args=(server, threads), name="line", daemon=True).start()

    def deposit(self, ticket: int, value: object) -> None:
        self._deposits.setdefault(ticket, Future()).set_result(value)

    def _serve(self, server: socket.socket, threads: int) -> None:
        with server, server.accept()[0] as peer, ThreadPoolExecutor(threads, "call") as pool:
            Path(server.getsockname()).unlink()
            for call in _messages(peer):
                pool.submit(self._answer, peer, *call)

    def _answer(self, peer: socket.socket, ticket: int, method: str, arguments: list[Any]) -> None:
        try:
            reply = pickle.dumps((ticket, getattr(self, method)(*map(self._withdrawn, arguments))), 5)
        except Exception as error:  # whatever a learner or a source raised
            reply = pickle.dumps((ticket, Relayed.of(error)))
        with self._replying:
            peer.sendall(reply)

    def _withdrawn(self, argument: object) -> object:
        if not isinstance(argument, _Deposit):
            return argument
        self._deposits.setdefault(argument.ticket, Future()).result()
        return self._deposits.pop(argument.ticket).result()


class Line:
    """The supervisor's end. No call waits, even if the actor has not started yet or reads nothing."""

    def __init__(self, actor: Any, address: str, threads: int) -> None:
        self._actor, self._socket = actor, socket.socket(socket.AF_UNIX)
        self._tickets, self._awaited = itertools.count(), dict[int, Future[Any]]()
        self._outbox = queue.SimpleQueue[bytes]()
        self._listening: Future[None] = actor.listen.remote(address, threads).future()
        threading.Thread(target=self._write, args=[address], name="line", daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """If the actor is gone, the result is Ray's error for that."""
        ticket, result = next(self._tickets), Future[Any]()
        message = pickle.dumps((ticket, method, list(map(self._deposited, arguments))), 5)
        self._awaited[ticket] = result
        self._outbox.put(message)
        return result

    def close(self) -> None:
        """Fail the calls under way. No more may be made."""
        self._hang_up()
        self._outbox.put(b"")

    def _deposited(self, argument: object) -> object:
        if not isinstance(argument, ray.ObjectRef):
            return argument
        self._actor.deposit.remote(ticket := next(self._tickets), argument)
        return _Deposit(ticket)

    def _write(self, address: str) -> None:
        with self._socket:
            with suppress(ray.exceptions.RayError, OSError):  # then each message fails
                self._listening.result()
                self._socket.connect(address)
                threading.Thread(target=self._read, name="line", daemon=True).start()
            while message := self._outbox.get():
                try:
                    self._socket.sendall(message)
                except OSError:
                    self._hang_up()

    def _read(self) -> None:
        try:
            for ticket, outcome in _messages(self._socket):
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


def _messages(peer: socket.socket) -> Iterator[Any]:
    """Until the other end is gone, which may be in the middle of one."""
    with suppress(EOFError, OSError, pickle.UnpicklingError), peer.makefile("rb") as file:
        while True:
            yield pickle.load(file)
