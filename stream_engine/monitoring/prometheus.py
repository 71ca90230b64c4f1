"""What `/metrics` says. A scrape reads the supervisor's figures and never waits on an actor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

from prometheus_client.utils import floatToGoString

from stream_engine.monitoring.account import Account
from stream_engine.monitoring.scores import ClassScores
from stream_engine.monitoring.tallies import BUCKETS, WINDOW

PREFIX = "stream_engine_"
_RECENT = f"the last {WINDOW:,}"
_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", '"': '\\"'})
_BOUNDS = list(map(floatToGoString, BUCKETS))


@dataclass(frozen=True)
class Shared:
    """What the streams have in common. It is exported with each, so that every series has a stream."""

    failing: Mapping[str, bool]
    checkpointed_at: float | None
    webhook_dropped: Mapping[str, int] | None


@dataclass(frozen=True)
class Family:
    """`read` gives a value, or values by `label`. None leaves a series out: unknown must not read as zero."""

    name: str
    help: str
    read: Callable[[Account, Shared], Any]
    label: str | None = None


def _gauge(name: str, help: str) -> Family:
    return Family(name, help, lambda a, _: a.condition.gauges.get(name))


def _by_class(name: str, help: str, read: Callable[[ClassScores], float | None]) -> Family:
    def values(account: Account, _: Shared) -> dict[str, float | None]:
        return {name: read(each) for name, each in account.scores.classes.items()}

    return Family(name, help, values, "class")


def _by_model(name: str, help: str, read: Callable[[Any], float | None]) -> Family:
    def values(account: Account, _: Shared) -> dict[str, float | None]:
        means = {"adapted": account.scores.adapted, "frozen": account.scores.frozen}
        return {model: read(mean) for model, mean in means.items() if mean.totals[1]}

    return Family(name, help, values, "model")


FAMILIES = (
    Family("frames_total", "Frames answered.", lambda a, _: a.frames),
    Family("frames_dropped_total", "Frames read but not answered.", lambda a, _: a.dropped, "reason"),
    Family(
        "throughput_frames_per_second", "The rate of answers over about 10 s.", lambda a, _: a.rate.recent
    ),
    Family(
        "stage_seconds_total", "Time spent to decode, infer and learn.", lambda a, _: a.stage_seconds, "stage"
    ),
    Family("running", "1 until the stream ends or fails.", lambda a, _: a.running),
    Family(
        "up",
        "1 while the stream is answering or has reached its end.",
        lambda a, _: a.phase in ("running", "ended"),
    ),
    Family("last_frame_timestamp_seconds", "When a frame was last answered.", lambda a, _: a.answered_at),
    Family("gap_seconds_total", "The length of the outages that have ended.", lambda a, _: a.gap_seconds),
    Family(
        "events_total",
        "Shifts, gaps, restarts, rollbacks and shrunk batches.",
        lambda a, _: a.event_counts,
        "kind",
    ),
    Family("updates_total", "Updates made to the model.", lambda a, _: a.updates),
    Family("learning", "0 while an operator has frozen the learner.", lambda a, _: a.condition.learning),
    Family(
        "learning_share_ratio",
        "The share of batches that there is time to learn from.",
        lambda a, _: a.effort.share,
    ),
    Family("in_shadow", "1 while adaptation runs in the shadow only.", lambda a, _: a.condition.in_shadow),
    Family(
        "guard_fallen_back",
        "1 while the guard has the frozen model answer.",
        lambda a, _: a.condition.fallen_back,
    ),
    Family("guard_events_total", "Times that the guard stepped in.", lambda a, _: a.guard_events, "kind"),
    Family(
        "guard_skipped_frames_total",
        "Blank, repeated or non-finite frames: answered, but not learned from.",
        lambda a, _: a.skipped,
        "reason",
    ),
    Family(
        "confidence_ratio",
        f"Mean confidence of {_RECENT} frames. It can rise while accuracy falls.",
        lambda a, _: a.confidence.recent,
    ),
    _gauge("estimated_accuracy_ratio", "An estimate of the learner's recent accuracy, made without labels."),
    _gauge("shift_score", "How far the frames are from those before them. A shift is reported at 1."),
    Family(
        "agreement_ratio",
        f"How often both models gave one class, of {_RECENT} frames that both answered.",
        lambda a, _: a.scores.agreement.recent,
    ),
    Family("accuracy_ratio", "Accuracy over all labelled frames.", lambda a, _: a.scores.accuracy.overall),
    Family(
        "window_accuracy_ratio",
        f"Accuracy over {_RECENT} labelled frames.",
        lambda a, _: a.scores.accuracy.recent,
    ),
    Family(
        "labelled_frames_total",
        "Frames answered that have a label.",
        lambda a, _: a.scores.accuracy.totals[1],
    ),
    Family(
        "correct_frames_total",
        "Frames whose answer was their label.",
        lambda a, _: a.scores.accuracy.totals[0],
    ),
    Family(
        "compared_frames_total",
        "Labelled frames that both models answered.",
        lambda a, _: a.scores.frozen.totals[1],
    ),
    _by_model(
        "compared_correct_frames_total", "Those that a model answered rightly.", lambda mean: mean.totals[0]
    ),
    _by_model(
        "compared_accuracy_ratio", f"A model's accuracy over {_RECENT} of those.", lambda mean: mean.recent
    ),
    _by_class("flagged_frames_total", "Frames answered with a flagged class.", lambda each: each.answered),
    _by_class(
        "recall_ratio", f"The share found, of {_RECENT} frames labelled so.", lambda each: each.recall.recent
    ),
    _by_class(
        "false_alarm_ratio",
        f"The share answered with the class, of {_RECENT} frames labelled otherwise.",
        lambda each: each.false_alarms.recent,
    ),
    _gauge("loss", "The recent loss of a learner of features."),
    _gauge("effective_rank", "The dimensions that the embedding uses. It falls in a collapse."),
    _gauge("memory_fill_ratio", "How full the replay memory is."),
    _gauge("memory_redundancy_ratio", "How alike its nearest items are."),
    _gauge("probe_accuracy_ratio", "k-NN accuracy of the embedding on the probe images."),
    Family(
        "classes_accuracy_ratio",
        f"Where classes can be added: accuracy over {_RECENT} labelled frames of the base or the new ones.",
        lambda a, _: {
            key: mean.recent for key, mean in a.scores.by_origin.items() if a.stream.plan.adds_classes
        },
        "classes",
    ),
    _gauge("taught_classes", "Classes added with --teach."),
    _gauge("gallery_images", "Images enrolled."),
    Family(
        "delivery_failing",
        "1 while the output, state, webhook or frames take nothing.",
        lambda _, s: s.failing,
        "target",
    ),
    Family(
        "checkpoint_timestamp_seconds",
        "When a checkpoint was last written.",
        lambda _, shared: shared.checkpointed_at,
    ),
    Family(
        "webhook_dropped_rows_total",
        "Rows that waited too long for the webhook.",
        lambda a, shared: None if shared.webhook_dropped is None else shared.webhook_dropped.get(a.name, 0),
    ),
)
LATENCY = Family(
    "latency_seconds",
    "A histogram by batch: from capture (live) or hand-over to the answer.",
    lambda a, _: a.latency,
)


def exposition(accounts: list[Account], shared: Shared) -> str:
    """The text format. The library's writer checks and escapes every label of every series anew, which for a
    hundred streams takes longer than a scrape may."""
    streams, lines = [(_label("stream", account.name), account) for account in accounts], list[str]()
    for family in FAMILIES:
        name, series = PREFIX + family.name, []
        for stream, account in streams:
            found = family.read(account, shared)
            if family.label is None:
                series.append((stream, found))
            else:
                series += [
                    (",".join(sorted([stream, _label(family.label, key)])), value)
                    for key, value in list(found.items())
                ]
        if samples := [f"{name}{{{labels}}} {float(value)}" for labels, value in series if value is not None]:
            lines += [*_heading(family, "counter" if name.endswith("_total") else "gauge"), *samples]
    lines += _heading(LATENCY, "histogram")
    for stream, account in streams:
        name, seen = PREFIX + LATENCY.name, LATENCY.read(account, shared)
        counts = list(accumulate(seen.counts))
        lines += (f'{name}_bucket{{le="{le}",{stream}}} {n}' for le, n in zip(_BOUNDS, counts, strict=True))
        lines += f"{name}_count{{{stream}}} {counts[-1]}", f"{name}_sum{{{stream}}} {seen.seconds}"
    return "\n".join(lines) + "\n"


def _heading(family: Family, kind: str) -> list[str]:
    return [f"# HELP {PREFIX}{family.name} {family.help}", f"# TYPE {PREFIX}{family.name} {kind}"]


@lru_cache(4096)
def _label(name: str, value: str) -> str:
    return f'{name}="{value.translate(_ESCAPES)}"'
