"""A stream's account as plain values, for the terminal, the API and the live page."""

import time
from typing import Any

from stream_engine.monitoring.account import Account

HISTORY_SECONDS, HISTORY_POINTS = 2.0, 900


def stream_status(account: Account) -> dict[str, Any]:
    stream, condition, latest, scores = account.stream, account.condition, account.latest, account.scores
    modes = {
        "frozen": not condition.learning,
        "in shadow": condition.in_shadow,
        "fallen back": condition.fallen_back,
    }
    counts = [count for count in (stream.source.total, stream.feed.max_frames) if count is not None]
    return {
        "name": account.name,
        "method": stream.plan.method.name,
        "phase": account.phase,
        "modes": [mode for mode, holds in modes.items() if holds],
        "frames": account.frames,
        "total": max(0, min(counts) - account.next_frame + account.frames) if counts else None,
        "dropped": dict(account.dropped),
        "rate": account.rate.recent,
        "mean_rate": account.rate.overall,
        "lag": account.lag,
        "answered_at": account.answered_at,
        "version": condition.version,
        "updates": account.updates,
        "accuracy": scores.accuracy.overall,
        "split": scores.split.recent,
        "compared": scores.frozen.totals[1],
        "latest": latest and vars(latest),
        "teaches": stream.plan.adds_classes,
        "added_classes": list(condition.added_classes),
        "base_accuracy": scores.by_origin["base"].overall,
        "new_accuracy": scores.by_origin["new"].overall,
        "gauges": condition.gauges,
        "flagged": [
            {
                "class_name": name,
                "frames": each.answered,
                "recall": each.recall.recent,
                "false_alarms": each.false_alarms.recent,
            }
            for name, each in scores.classes.items()
        ],
    } | _comparison(account)


def extend_history(account: Account) -> None:
    """Add a point to the chart of the last half hour. An outage leaves a hole in it."""
    now = time.time()
    if account.phase == "running" and account.answered_at:
        account.history.append({"time": now} | _comparison(account))
    while account.history and now - account.history[0]["time"] > HISTORY_SECONDS * HISTORY_POINTS:
        account.history.popleft()


def _comparison(account: Account) -> dict[str, float | None]:
    scores, gauges = account.scores, account.condition.gauges
    return {
        "adapted": scores.adapted.recent,
        "frozen": scores.frozen.recent,
        "agreement": scores.agreement.recent,
        "estimate": gauges.get("estimated_accuracy_ratio"),
        "shift": gauges.get("shift_score"),
    }
