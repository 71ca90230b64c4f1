"""Live streams on a busy adapter take their frames in turn, just before it can answer them.

Were each to ask as soon as it was answered, its frames would wait a whole round in the source, and then
another in the adapter's queue.
"""

import time
from collections import Counter
from collections.abc import Collection

from stream_engine.runtime.lane import Lane
from stream_engine.runtime.workers import Workers

TURNS = 3  # at once on one adapter: enough that it never idles
HOLD_SECONDS = 0.03  # A source that has not handed over by then has no frames ready, and gives up its turn.


def give_turns(lanes: Collection[Lane], workers: Workers) -> bool:
    """Serve those that have waited longest. Return whether any must wait on."""
    flowing = [lane for lane in lanes if lane.intake.flowing and not (lane.finished or lane.intake.ended)]
    waiting = [lane for lane in flowing if not (lane.calls or lane.intake.busy)]
    recently = time.monotonic() - HOLD_SECONDS
    held = Counter(
        workers.adapter_of(lane.name)
        for lane in (flowing if waiting else ())
        if lane.calls or (lane.intake.busy and lane.intake.asked_at > recently)
    )
    for lane in sorted(waiting, key=lambda lane: lane.intake.asked_at):
        if held[adapter := workers.adapter_of(lane.name)] < TURNS:
            held[adapter] += 1
            lane.intake.ask(stop=False)
    return not all(lane.intake.busy for lane in waiting)
