"""The demo's table of frozen beside adapted accuracy."""

import numpy as np
import pyarrow as pa
from rich import box
from rich.table import Table
from rich.text import Text

from stream_engine.demo import CONDITIONS

STREAMS = ("frozen", "adapted")
_BAR = 14


class Scoreboard:
    def __init__(self, frames: int, method: str) -> None:
        self._photos, self._method = frames // len(CONDITIONS), method
        self._hits = {stream: np.full(frames, np.nan) for stream in STREAMS}

    def add(self, rows: pa.RecordBatch) -> None:
        correct = rows["class_id"].to_numpy() == rows["label"].to_numpy()
        self._hits[rows["stream"][0].as_py()][rows["frame"].to_numpy()] = correct

    def table(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        table.add_column("condition", no_wrap=True)
        table.add_column("photos", justify="right")
        table.add_column("frozen", width=_BAR + 7, no_wrap=True)
        table.add_column(Text(f"adapted ({self._method})"), width=_BAR + 7, no_wrap=True)
        table.add_column("points", justify="right")
        for index, condition in enumerate(CONDITIONS.values()):
            span = slice(index * self._photos, (index + 1) * self._photos)
            table.add_row(condition, *self._cells(span), end_section=index == len(CONDITIONS) - 1)
        table.add_row("all", *self._cells(slice(None)), style="bold")
        return table

    def _cells(self, span: slice) -> list[Text]:
        hits = np.stack([self._hits[stream][span] for stream in STREAMS])
        hits = hits[:, ~np.isnan(hits).any(0)]  # only frames that both have answered
        if not hits.size:
            return []
        frozen, adapted = hits.mean(1)
        gain = 100 * (adapted - frozen)
        colour = "green" if gain > 0 else "red" if gain < 0 else ""
        return [
            Text(str(hits.shape[1])),
            _bar(frozen, "dim"),
            _bar(adapted, "cyan"),
            Text(f"{gain:+.1f}", colour),
        ]


def _bar(accuracy: float, style: str) -> Text:
    return Text.assemble(f"{accuracy:6.1%} ", ("█" * round(accuracy * _BAR), style))
