"""What happened to a stream, other than frames and routine updates."""

import logging
from dataclasses import dataclass

from stream_adapters.guard import GuardEvent

KEPT_EVENTS = 200
COUNTED_KINDS = ("shift", "gap", "restart", "rollback", "out_of_memory")

_GUARD_FINDINGS = {
    "blank": "The picture is blank",
    "frozen_picture": "The picture is not changing",
    "non_finite": "Values are not finite",
    "collapse": "The learner has collapsed",
    "worse_than_frozen": "The learner looks worse than the frozen model, which now answers",
    "recovered": "The learner answers again",
}
_GUARD_ACTIONS = {
    "skipped": "; such frames are answered but not learned from.",
    "rolled_back": "; the learner is back at its last good state.",
    "reset": "; the learner starts afresh.",
    "resumed": ".",
}


@dataclass(frozen=True)
class Event:
    """It came before `frame`, and left the model at `version`."""

    time: float
    frame: int
    version: int
    kind: str
    message: str


def describe_guard(event: GuardEvent) -> tuple[str, str]:
    """The kind and message of a guard's event."""
    kind = "rollback" if event.action in ("rolled_back", "reset") else "guard"
    return kind, _GUARD_FINDINGS[event.kind] + _GUARD_ACTIONS[event.action]


class Alarms(dict[str, str | None]):
    """Why rows, frames or checkpoints are not getting where they should, by target. None while they are."""

    def report(self, target: str, trouble: str | None) -> None:
        if bool(trouble) != bool(self.get(target)):
            message = f"Alarm: {trouble}" if trouble else f"The {target} works again."
            logging.getLogger("stream_engine").warning("%s", message)
        self[target] = trouble
