"""Keeps a second engine out of a state directory, and lets one in after the first was killed."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import filelock

from stream_engine.errors import UsageError
from stream_engine.state.store import Store

BEAT_SECONDS = 2.0
_SILENT_BEATS = 5


def exclusive(store: Store, on_loss: Callable[[], None]) -> AbstractContextManager[None]:
    """Hold the store for the length of the block. `on_loss` is called if another engine has taken it over."""
    return _file_lock(store) if store.local else _Lease(store).held(on_loss)


def _refusal(store: Store) -> UsageError:
    return UsageError(f"Another engine is using {store.shown}. Stop it, or use another --state directory.")


@contextmanager
def _file_lock(store: Store) -> Iterator[None]:
    lock = filelock.FileLock(f"{store.folder}/lock", thread_local=False)
    try:
        store.files.create_dir(store.folder)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise _refusal(store) from None
    except OSError as error:
        raise UsageError(f"Cannot use {store.shown} for the state: {error}") from error
    try:
        yield
    finally:
        lock.release()


class _Lease:
    """Object stores have no locks, so the holder keeps rewriting one object. No clocks are compared."""

    def __init__(self, store: Store) -> None:
        self._store, self._path, self._owner = store, f"{store.folder}/lease", secrets.token_hex(8).encode()

    @contextmanager
    def held(self, on_loss: Callable[[], None]) -> Iterator[None]:
        found = self._read()
        for _ in range(_SILENT_BEATS if found else 0):
            time.sleep(BEAT_SECONDS)
            if self._read() not in (found, b""):
                raise _refusal(self._store)
        self._renew()
        time.sleep(BEAT_SECONDS / 2)  # of two that start together, the later write wins
        if not self._read().startswith(self._owner):
            raise _refusal(self._store)
        done = threading.Event()
        beating = threading.Thread(target=self._beat, args=(done, on_loss), name="lease", daemon=True)
        beating.start()
        try:
            yield
        finally:
            done.set()
            beating.join(BEAT_SECONDS)
            with suppress(OSError):
                if self._read().startswith(self._owner):
                    self._store.files.delete_file(self._path)

    def _beat(self, done: threading.Event, on_loss: Callable[[], None]) -> None:
        while not done.wait(BEAT_SECONDS):
            with suppress(OSError):  # an outage of the store shows as failing checkpoints
                if (found := self._read()) and not found.startswith(self._owner):
                    on_loss()
                    return
                self._renew()

    def _read(self) -> bytes:
        try:
            with self._store.files.open_input_stream(self._path) as file:
                return bytes(file.read())
        except FileNotFoundError:
            return b""

    def _renew(self) -> None:
        with self._store.files.open_output_stream(self._path) as file:
            file.write(self._owner + secrets.token_hex(8).encode())
