"""Sends batches to an adapter in few calls, since a call to an actor costs as much as a small batch does.

A quick replayable stream sends several batches at a time. Live streams that are answered by one frozen model
send theirs together, and share its pass. Either way, each batch is followed up as if it had gone alone.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from stream_engine.runtime.calls import Flight
from stream_engine.runtime.futures import derived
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


def place(orders: Sequence[Order], workers: Workers) -> list[list[Future[Any]]]:
    """For each order, the futures of its first batch's `Answers`, of its `Learned`, and so on.

    The last update is a call of its own, so that the answers leave before it runs.
    """
    cues, first = {order.stream: order.cues for order in orders}, orders[0].stream
    answered = workers.do(first, "infer", cues, *(order.pixels for order in orders))
    learned = workers.do(first, "learn", list(cues))
    return [
        [*_items(answered, order.stream, 2 * len(order.cues) - 1), *_items(learned, order.stream, 1)]
        for order in orders
    ]


def _items(whole: Future[dict[str, list[Any]]], stream: str, count: int) -> list[Future[Any]]:
    """A stream's results end early at a failure, which is then also that of all the rest."""

    def item(index: int, results: dict[str, list[Any]]) -> Any:
        return results[stream][min(index, len(results[stream]) - 1)]

    return [derived(whole, partial(item, index)) for index in range(count)]
