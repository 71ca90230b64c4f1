"""Calls to a real actor over its own socket."""

import os
import random
import signal
import socket
import stat
from contextlib import closing
from pathlib import Path

import ray
from hypothesis import given, settings
from hypothesis import strategies as st

from media import wait_for
from stream_engine.errors import Relayed, one_line
from stream_engine.runtime.line import Reachable
from stream_engine.runtime.ray_session import ray_session
from stream_engine.runtime.seat import Seat, is_death
from stream_engine.runtime.wire import Message, Sealed, received


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.tuples(st.binary(), st.booleans()), max_size=5), max_size=5), st.integers(0, 20))
def test_messages_arrive_whole_or_not_at_all_and_leave_no_descriptor_open(contents, cut):
    before = set(Path("/proc/self/fd").iterdir())
    near, far = socket.socketpair()
    with near, far:
        for parts in contents:
            Message([Sealed.of(data) if sealed else data for data, sealed in parts]).send(near)
        near.sendall(((99).to_bytes(8) + bytes(12))[:cut])
        near.close()
        assert contents == [
            [(part.open(), True) if isinstance(part, Sealed) else (part, False) for part in parts]
            for parts in received(far)
        ]
    assert len(set(Path("/proc/self/fd").iterdir())) <= len(before)


def test_calls_keep_their_order_and_fail_when_the_actor_is_gone():
    class Notebook(Reachable):
        def __init__(self):
            self.notes = []

        def note(self, value):
            self.notes.append(value)
            return len(self.notes)

        def evaluate(self, expression):
            return eval(expression)

    rng = random.Random(0)
    notes = [rng.randbytes(rng.choice([0, 9, 70_000, 900_000])) for _ in range(60)]
    with (
        ray_session(True) as folder,
        closing(Seat(ray.remote(Notebook).remote, lambda: 60, folder)) as seat,
    ):
        # They are made before the actor is up, and some arguments lie in shared memory.
        calls = [seat.call("a", "note", Sealed.of(note) if rng.random() < 0.3 else note) for note in notes]
        assert [call.result(60) for call in calls] == list(range(1, 61))
        assert seat.call("a", "evaluate", "self.notes").result(60) == notes
        assert stat.S_IMODE(Path(folder).stat().st_mode) == 0o700
        assert not any(path.is_socket() for path in Path(folder).iterdir())  # nobody else can connect

        error = seat.call("a", "evaluate", "1 / 0").exception(60)
        assert isinstance(error, Relayed) and one_line(error) == "ZeroDivisionError: division by zero"
        assert "pickle" in one_line(seat.call("a", "evaluate", "lambda: 0").exception(60)).lower()
        assert seat.trouble() is None

        for fault in (signal.SIGKILL, signal.SIGSTOP):
            os.kill(pid := seat.call("a", "evaluate", "__import__('os').getpid()").result(60), fault)
            lost = [seat.call(stream, "note", bytes(2**22)) for stream in "bc"]  # more than a socket holds
            if fault == signal.SIGKILL:
                wait_for(lambda: seat.trouble() == "died")
            assert seat.replace() == "b"
            assert all(is_death(call.exception(60)) for call in lost)
            assert seat.call("a", "note", "anew").result(60) == 1
        os.kill(pid, signal.SIGKILL)
