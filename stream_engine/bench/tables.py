"""One stream's scores as text, for the terminal and the report alike."""

from typing import NamedTuple

from stream_engine.bench.plan import BASELINE
from stream_engine.bench.scores import HARM_POINTS, Results, Spread
from stream_engine.bench.settings import BenchSettings


class Cell(NamedTuple):
    text: str
    verdict: str = ""
    """`worse` or `better` than frozen, or neither."""


def verdict(difference: float | None) -> str:
    return (
        "" if difference is None or abs(difference) < HARM_POINTS else "worse" if difference > 0 else "better"
    )


def shown(value: Spread | None, form: str, with_spread: bool = True) -> str:
    if value is None:
        return "-"
    return format(value.mean, form) + (
        f" ±{value.deviation:.1f}" if with_spread and value.deviation is not None else ""
    )


def stream_table(results: Results, stream: str) -> tuple[list[str], list[list[Cell]]]:
    """Headings and rows. Columns that say nothing about this stream are left out."""
    columns = {
        "error %": ("error", ".1f"),
        "vs frozen": ("error_minus_frozen", "+.1f"),
        "per class": ("class_error", ".1f"),
    }
    for heading, score in (("events", "event_error"), ("smoothed", "smoothed_error")):
        if any(results.spread(stream, method, score) for method in results.methods):
            columns[heading] = (score, ".1f")
    if results.plan.settings.clock:
        columns["adapted %"] = ("adapted", ".0f")
    columns |= {
        "per s": ("frames_per_second", ",.0f"),
        "cost F": ("cost_f", ".1f"),
        "MiB": ("peak_memory_mib", ",.0f"),
    }
    rows = []
    for method in results.ranked(stream):
        cells = [Cell(method)]
        for score, form in columns.values():
            value = results.spread(stream, method, score)
            if score == "error_minus_frozen":
                cells.append(
                    Cell("")
                    if method == BASELINE
                    else Cell(shown(value, form), verdict(value.mean if value else None))
                )
            else:
                cells.append(Cell(shown(value, form, with_spread=score == "error")))
        rows.append(cells)
    return ["method", *columns], rows


def common_notes(settings: BenchSettings) -> list[str]:
    spread = f"Means over {settings.seeds} seeds, ± their standard deviation."
    said = [spread if settings.seeds > 1 else "One seed, so the spread is unknown: --seeds 3 shows it."]
    return said + ["The methods ran under the guard."] * settings.guard


def notes(results: Results) -> list[str]:
    """What a reader must know to trust the figures."""
    plan, said = results.plan, []
    if plan.generated and any(domain != "clean" for stream in plan.streams for domain in stream.domains):
        said.append("The shifts are regenerated, not the published CIFAR-10-C or ImageNet-C data.")
    said += common_notes(plan.settings)
    if plan.settings.clock:
        said.append(
            f"The stream ran at {plan.settings.clock}; a method that fell behind answered without learning."
        )
    if unreadable := max((row["unreadable"] for row in results.rows), default=0):
        said.append(f"Up to {unreadable} frames of a stream could not be decoded and were left out.")
    devices = ", ".join(dict.fromkeys(row["device"] for row in results.rows))
    return [*said, f"F is one plain forward pass of the model, timed in the same run, on {devices}."]
