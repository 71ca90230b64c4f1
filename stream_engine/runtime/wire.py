"""Pickled messages on a Unix socket, and values that are passed on as a file descriptor, unread."""

import io
import mmap
import os
import pickle
import socket
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_HEADER_BYTES = 8


class Sealed:
    """A value in shared memory. That has no name, and is freed when no process holds it any more."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def of(cls, value: object) -> Sealed:
        in_memory = hasattr(os, "memfd_create")  # some builds of Python lack it
        with os.fdopen(os.memfd_create("batch"), "wb") if in_memory else tempfile.TemporaryFile() as file:
            pickle.dump(value, file, 5)
            return cls(os.dup(file.fileno()))

    def open(self) -> Any:
        with mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ) as memory:
            return pickle.loads(memory)


class Message:
    def __init__(self, content: object) -> None:
        self._sealed: list[Sealed] = []
        self._data = io.BytesIO()
        self._data.seek(_HEADER_BYTES)
        _Pickler(self._data, self._sealed).dump(content)
        length = self._data.tell() - _HEADER_BYTES
        self._data.seek(0)
        self._data.write(length.to_bytes(_HEADER_BYTES))

    def send(self, peer: socket.socket) -> None:
        peer.sendall(self._data.getvalue())
        for each in self._sealed:
            socket.send_fds(peer, [b"."], [each.descriptor])


def received(peer: socket.socket) -> Iterator[Any]:
    """The messages' contents, until the other end is gone, which may be in the middle of one."""
    with suppress(EOFError, OSError):
        while True:
            yield _Unpickler(peer).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, sealed: list[Sealed]) -> None:
        super().__init__(file, 5)
        self._sealed = sealed

    def persistent_id(self, value: object) -> bool | None:
        if not isinstance(value, Sealed):
            return None
        self._sealed.append(value)
        return True


class _Unpickler(pickle.Unpickler):
    def __init__(self, peer: socket.socket) -> None:
        super().__init__(io.BytesIO(_read(peer, int.from_bytes(_read(peer, _HEADER_BYTES)))))
        self._peer = peer

    def persistent_load(self, _: object) -> Sealed:
        if not (descriptors := socket.recv_fds(self._peer, 1, 1)[1]):
            raise EOFError
        return Sealed(*descriptors)


def _read(peer: socket.socket, count: int) -> bytes:
    """Unbuffered, since reading ahead would drop the descriptors that follow."""
    data = b""
    while len(data) < count:
        if not (more := peer.recv(count - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += more
    return data
