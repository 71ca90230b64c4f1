"""`stream-engine run`."""

import sys
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from stream_engine.cli.arguments import MethodOptions, Overwrite, Sources, named, pairs, with_settings
from stream_engine.cli.terminal import console, report, results_only
from stream_engine.settings import RunSettings

Output = Annotated[
    str,
    typer.Option("--output", "-o", metavar="FILE", help="A .jsonl, .csv, .parquet or .arrow file, or -."),
]


@with_settings(RunSettings)
def run(
    settings: RunSettings,
    sources: Sources,
    options: MethodOptions = None,
    output: Output = "-",
    overwrite: Overwrite = False,
) -> None:
    """Adapt a model on each source, and write one row per frame."""
    from stream_engine.cli.session import running
    from stream_engine.output.writers import check_output, json_lines, open_output
    from stream_engine.runtime.job import prepare

    path = None if output == "-" else Path(output).expanduser()
    if path is not None:
        check_output(path, overwrite, inputs=[source for _, source in named(sources)])
    with results_only() as results:
        with running(prepare(named(sources), settings, pairs(options))) as engine:
            batches = engine.batches()
            if (first := next(batches, None)) is None:  # nothing is created or replaced without a row to show
                return
            # On one terminal with the live table, rows must go through it so as to appear above it.
            screen = sys.stderr if results.isatty() and console.is_terminal else results
            with (
                open_output(path, engine.format.schema) if path else nullcontext(json_lines(screen)) as write
            ):
                for batch in chain([first], batches):
                    write(batch)
        if path is not None:
            report(f"Wrote {sum(stream.frames for stream in engine.stats.values()):,} rows to {path}.")
