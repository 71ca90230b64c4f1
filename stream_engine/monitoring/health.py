"""Whether the engine is alive, and whether it is of use, judged by progress."""

import time

from stream_engine.runtime.engine import Engine

STUCK_DEADLINES = 4  # Recovery gets so many deadlines before the whole process counts as stuck.
IDLE_SECONDS = 30


def stuck(engine: Engine) -> list[str]:
    """Faults that restarting the process could mend. A camera's outage is none."""
    now, limit = time.monotonic(), STUCK_DEADLINES * engine.job.deadline
    if now - engine.beat > limit:
        return [f"The supervisor has done nothing for {now - engine.beat:.0f} s."]
    waiting = sum(not lane.finished and now - lane.calls.heard_at > limit for lane in engine.lanes.values())
    return [f"{waiting} streams have waited over {limit:.0f} s for their learner."] if waiting else []


def unready(engine: Engine) -> list[str]:
    """Why no answers are to be had now. A watched folder is ready while it waits for files."""
    if engine.stopping:
        return ["The engine is stopping."]
    idle = max(IDLE_SECONDS, engine.job.settings.deadline)
    working = any(
        account.phase == "running"
        and (account.stream.kind == "watched" or time.time() - (account.answered_at or 0) < idle)
        for account in engine.accounts
    )
    failing = [
        f"The {target} cannot be written." for target in ("output", "state") if engine.alarms.get(target)
    ]
    return stuck(engine) + failing + ([] if working else ["No stream is answering frames."])
