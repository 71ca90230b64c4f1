"""From each run's answers to its scores, and from seeds to their mean and spread. Errors are percentages."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_engine.bench.plan import BASELINE, Plan, Run
from stream_engine.bench.trial import UNREADABLE, Outcome
from stream_sources.shifts.replay import Replay

ERRORS = {"error": "Error", "class_error": "Per-class error", "event_error": "Error on single events"}
HARM_POINTS = 1.0
"""A method counts as worse or better than frozen from this difference."""
_CURVE_POINTS, _LEAST_FRAMES_PER_POINT = 150, 32

Row = dict[str, Any]


class Spread(NamedTuple):
    """Over seeds. The standard deviation is the sample's, and None for one seed."""

    mean: float
    deviation: float | None


@dataclass(frozen=True)
class Results:
    plan: Plan
    rows: list[Row]
    """One for each finished run, as written to results.parquet and results.json."""
    failures: list[str]

    @property
    def streams(self) -> list[str]:
        return list(dict.fromkeys(row["stream"] for row in self.rows))

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(row["method"] for row in self.rows))

    def of(self, stream: str, method: str) -> list[Row]:
        return [row for row in self.rows if row["stream"] == stream and row["method"] == method]

    def spread(self, stream: str, method: str, score: str) -> Spread | None:
        return spread_of(row[score] for row in self.of(stream, method))

    def overall(self, method: str, score: str) -> float | None:
        """The mean over streams, which count equally; None unless the method has all that any has."""
        having = [s for s in self.streams if any(self.spread(s, other, score) for other in self.methods)]
        found = [self.spread(stream, method, score) for stream in having]
        return statistics.mean(each.mean for each in found if each) if found and all(found) else None

    def ranked(self, stream: str | None = None, score: str = "error") -> list[str]:
        """The baseline, then the rest from best to worst, on one stream or over all."""

        def rank(method: str) -> tuple[bool, float]:
            value = (
                self.overall(method, score)
                if stream is None
                else (self.spread(stream, method, score) or [None])[0]
            )
            return method != BASELINE, np.inf if value is None else value

        return sorted((m for m in self.methods if stream is None or self.of(stream, m)), key=rank)


def spread_of(values: Iterable[float | None]) -> Spread | None:
    if not (known := [value for value in values if value is not None]):
        return None
    return Spread(statistics.mean(known), statistics.stdev(known) if len(known) > 1 else None)


def collect(plan: Plan, outcomes: Mapping[Run, Outcome], failures: list[str]) -> Results:
    rows = {run: score(run, plan.streams[run.stream], outcomes[run]) for run in plan.runs if run in outcomes}
    frozen = {run.stream: row for run, row in rows.items() if run.label == BASELINE}
    for run, row in rows.items():
        for name in ERRORS:
            base = frozen.get(run.stream, {}).get(name)
            row[f"{name}_minus_frozen"] = None if base is None or row[name] is None else row[name] - base
    return Results(plan, list(rows.values()), failures)


def score(run: Run, stream: Replay, outcome: Outcome) -> Row:
    answered, measures = outcome.classes != UNREADABLE, outcome.measures
    scored = answered & (stream.labels >= 0)
    wrong = (outcome.classes != stream.labels)[scored]
    smoothed = np.where(outcome.smoothed >= 0, outcome.smoothed, outcome.classes)
    by_class = _errors_by(stream.labels[scored], wrong)
    by_domain = _errors_by(stream.domain_ids[scored], wrong)
    visited = dict.fromkeys(stream.domain_ids[scored].tolist())
    step = max(_LEAST_FRAMES_PER_POINT, -(-len(scored) // _CURVE_POINTS))
    over_time = _errors_by(np.flatnonzero(scored) // step, wrong)
    return {
        "stream": stream.name,
        "method": run.label,
        "seed": run.seed,
        "frames": int(answered.sum()),
        "unreadable": int((~answered).sum()),
        "error": _percent(wrong),
        "class_error": statistics.mean(by_class.values()) if by_class else None,
        "event_error": _percent(wrong[stream.order.event[scored]]),
        "smoothed_error": _percent((smoothed != stream.labels)[scored])
        if (outcome.smoothed >= 0).any()
        else None,
        "domain_errors": [{"domain": stream.domains[index], "error": by_domain[index]} for index in visited],
        "errors_over_time": [{"frame": index * step, "error": error} for index, error in over_time.items()],
        "confidence": _percent(outcome.confidence[answered]),
        "adapted": _percent(outcome.adapted[answered]),
        "updates": measures.updates,
        "frames_per_second": int(answered.sum()) / measures.seconds,
        "cost_f": measures.cost,
        "peak_memory_mib": measures.peak_bytes / 2**20,
        "device": measures.device,
        "run": run.key,
    }


def mean_by(rows: Iterable[Row], column: str, key: str) -> dict[Any, float]:
    """A list column's errors, averaged over the rows, by `key`."""
    errors = defaultdict(list)
    for row in rows:
        for entry in row[column]:
            errors[entry[key]].append(entry["error"])
    return {name: statistics.mean(values) for name, values in errors.items()}


def _percent(values: NDArray[Any]) -> float | None:
    return 100 * float(values.mean()) if len(values) else None


def _errors_by(groups: NDArray[np.integer[Any]], wrong: NDArray[np.bool_]) -> dict[int, float]:
    sizes, misses = np.bincount(groups), np.bincount(groups, wrong)
    return {int(group): float(100 * misses[group] / sizes[group]) for group in np.flatnonzero(sizes)}
