"""`stream-engine run`."""

import sys
from collections import deque
from typing import Any

from stream_engine.cli.arguments import Config, MethodOptions, Sources, with_settings
from stream_engine.cli.terminal import console, report, results_only
from stream_engine.settings import RunSettings


@with_settings(RunSettings, model=None, output="-")
def run(
    given: dict[str, Any], sources: Sources = None, options: MethodOptions = None, config: Config = None
) -> None:
    """Adapt a model on each source, and write one row per frame."""
    from stream_engine.cli.jobs import job_from
    from stream_engine.cli.session import running

    with results_only() as results:
        job = job_from(given, sources, options, config)
        # On one terminal with the live table, rows must go through it so as to appear above it.
        shared = results.isatty() and console.is_terminal
        with running(job, screen=lambda: sys.stderr if shared else results) as engine:
            deque(engine.batches(), maxlen=0)
        if engine.sinks.file:
            report(f"Wrote {engine.sinks.rows:,} rows to {job.settings.output}.")
