"""The table of streams that a terminal shows during a run, and every run ends with."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from stream_engine.monitoring.stats import StreamStats


def percent(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.1%}"


def streams_table(stats: Mapping[str, StreamStats], class_names: Sequence[str], *, final: bool) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("stream", overflow="fold")
    table.add_column("method")
    for heading in ("frames", "dropped", "per s", "updates", "accuracy"):
        table.add_column(heading, justify="right", no_wrap=True)
    if not final:
        table.add_column("latest", no_wrap=True, max_width=18)
    for name, stream in stats.items():
        cells = [
            name,
            stream.method + (" (fallen back)" if stream.guard and stream.guard.fallen_back else ""),
            f"{stream.frames:,}" + (f"/{stream.total:,}" if stream.total and not final else ""),
            f"{stream.dropped.total():,}",
            f"{stream.mean_rate if final or not stream.running else stream.rate:,.1f}",
            f"{stream.updates:,}",
            percent(stream.accuracy),
        ]
        if not final:
            cells.append("" if stream.last_class is None else class_names[stream.last_class])
        table.add_row(*map(Text, cells))  # as Text, so that no name is read as markup
    return table
