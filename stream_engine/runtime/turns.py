"""Live streams on a busy adapter take their frames in turn, just before it can answer them.

Were each to ask as soon as it was answered, its frames would wait a whole round in the source, and then
another in the adapter's queue.
"""

import time
from collections import defaultdict
from collections.abc import Collection

from stream_engine.runtime.lane import Lane
from stream_engine.runtime.orders import place
from stream_engine.runtime.workers import Workers

TURNS = 3  # at once on one adapter: enough that it never idles
POOLED_TURN = 16  # Frames that make one turn, of streams that share passes.
HOLD_SECONDS = 0.03  # A source that has not handed over by then has no frames ready, and gives up its turn.


def give_turns(lanes: Collection[Lane], workers: Workers) -> bool:
    """Serve those that have waited longest. Return whether any must wait on."""
    flowing = [lane for lane in lanes if lane.intake.flowing and not (lane.finished or lane.intake.ended)]
    waiting = [lane for lane in flowing if not (lane.occupied or lane.intake.busy)]
    recently, held = time.monotonic() - HOLD_SECONDS, defaultdict[object, float](float)
    for lane in flowing if waiting else ():
        if lane.occupied or (lane.intake.busy and lane.intake.asked_at > recently):
            held[workers.adapter_of(lane.name)] += _turn(lane)
    for lane in sorted(waiting, key=lambda lane: lane.intake.asked_at):
        if held[adapter := workers.adapter_of(lane.name)] < TURNS:
            held[adapter] += _turn(lane)
            lane.intake.ask(stop=False)
    return not all(lane.intake.busy for lane in waiting)


def pool(lanes: Collection[Lane], workers: Workers) -> None:
    """Place the orders that have gathered for a model while it was answering the last ones."""
    pools = defaultdict[object, list[Lane]](list)
    for lane in lanes:
        if lane.pools and not lane.finished:
            pools[workers.adapter_of(lane.name), lane.stream.model_key].append(lane)
    for members in pools.values():
        orders = {lane: order for lane in members if (order := lane.order)}
        if orders and not any(lane.calls.unanswered for lane in members):
            placed = place(list(orders.values()), workers)
            for lane, order in orders.items():
                lane.follow(order, placed)


def _turn(lane: Lane) -> float:
    return min(1, lane.intake.frames / POOLED_TURN) if lane.pools else 1
