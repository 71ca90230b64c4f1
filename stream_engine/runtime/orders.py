"""Sends batches to an adapter in few calls, since a call to an actor costs as much as a small batch does.

A quick replayable stream sends several batches at a time. Live streams that are answered by one frozen model
send theirs together, and share its pass. Either way, each batch is followed up as if it had gone alone.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from stream_engine.runtime.calls import Flight
from stream_engine.runtime.messages import Cue
from stream_engine.runtime.workers import Pixels, Workers

BUNDLE_SECONDS, ROUND_SECONDS = 0.2, 2.0  # of the adapter's work: in a bundle, and in one of every stream
MOST_IN_BUNDLE = 32


@dataclass(frozen=True)
class Order:
    """Consecutive batches of one stream, whose pixels came in one `take`."""

    stream: str
    flights: Sequence[Flight]
    cues: Sequence[Cue]
    pixels: Pixels


class Bundling:
    """How many batches to take at a time. It grows by steps, and only for a learner that has proved quick."""

    def __init__(self) -> None:
        self._halves, self.size = deque[float](maxlen=2 * MOST_IN_BUNDLE), 1

    def count(self, seconds: float) -> None:
        """Half of a batch, its answer or its update, took the adapter this long."""
        self._halves.append(seconds)

    def next_size(self, patience: float) -> int:
        fitting = int(patience / (2 * fmean(self._halves))) if len(self._halves) > 1 else 1
        self.size = max(1, min(fitting, self.size + 1, MOST_IN_BUNDLE))
        return self.size


class Placed(NamedTuple):
    """By stream, `answered` gives each batch's `Answers` and `Learned` in turn, but for the last `Learned`.

    That update is a call of its own, so that the answers leave before it runs.
    """

    answered: Future[dict[str, list[Any]]]
    learned: Future[dict[str, list[Any]]]


def place(orders: Sequence[Order], workers: Workers) -> Placed:
    cues, first = {order.stream: order.cues for order in orders}, orders[0].stream
    answered = workers.do(first, "infer", cues, *(order.pixels for order in orders))
    return Placed(answered, workers.do(first, "learn", list(cues)))
