"""The table of streams that `run` shows and ends with, and that `ctl` prints."""

from collections.abc import Iterable, Mapping
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text


def percent(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.1%}"


def streams_table(streams: Iterable[Mapping[str, Any]], *, final: bool) -> Table:
    """`streams` are as `status.stream_status` gives them."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("stream", overflow="fold")
    table.add_column("method")
    for heading in ("frames", "dropped", "per s", "updates", "accuracy"):
        table.add_column(heading, justify="right", no_wrap=True)
    if not final:
        table.add_column("latest", no_wrap=True, max_width=18)
    for stream in streams:
        notes = [*stream["modes"], *{stream["phase"]} - {"running", "ended"}]
        cells = [
            stream["name"],
            stream["method"] + (f" ({', '.join(notes)})" if notes else ""),
            f"{stream['frames']:,}" + (f"/{stream['total']:,}" if stream["total"] and not final else ""),
            f"{sum(stream['dropped'].values()):,}",
            f"{stream['mean_rate' if final or stream['phase'] == 'ended' else 'rate']:,.1f}",
            f"{stream['updates']:,}",
            percent(stream["accuracy"]),
        ]
        if not final:
            cells.append(
                stream["latest"]["instance"] or stream["latest"]["class_name"] if stream["latest"] else ""
            )
        table.add_row(*map(Text, cells))  # as Text, so that no name is read as markup
        for origin in ("base", "new") if stream["new_accuracy"] is not None else ():
            table.add_row(
                "", f"{origin} classes", *[""] * 4, percent(stream[f"{origin}_accuracy"]), style="dim"
            )
    return table
