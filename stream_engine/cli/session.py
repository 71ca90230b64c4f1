"""A running engine as commands show it: a live table, a clean stop, and a summary."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TextIO

from rich.console import RenderableType
from rich.live import Live

from stream_engine.cli.terminal import console, report, stop_on_signal
from stream_engine.monitoring.display import streams_table
from stream_engine.monitoring.status import stream_status
from stream_engine.runtime.engine import Engine
from stream_engine.runtime.job import Job


@contextmanager
def running(
    job: Job,
    view: Callable[[], RenderableType] | None = None,
    screen: Callable[[], TextIO] = lambda: sys.stdout,
) -> Iterator[Engine]:
    """Start an engine. `view` replaces the live table of streams."""
    engine = Engine(job, screen)

    def table(final: bool) -> RenderableType:
        return streams_table(map(stream_status, engine.accounts), final=final)

    with ExitStack() as stack:
        stack.enter_context(stop_on_signal(lambda: setattr(engine, "stopping", True)))
        with console.status("Starting Ray" if job.settings.ray else "Starting"):
            stack.enter_context(engine)
        report(f"Running in {engine.workers.description}.", "dim")
        if resumed := [lane for lane in engine.lanes.values() if lane.snapshot]:
            report(f"Resuming {len(resumed)} of {len(engine.lanes)} streams from their state.", "dim")
        if engine.address:
            report(f"Live page: {engine.address}/   Metrics: {engine.address}/metrics")
        stack.callback(lambda: console.print(table(final=True)))
        if console.is_terminal:
            shown = view or partial(table, final=False)
            stack.enter_context(
                Live(console=console, get_renderable=shown, transient=True, refresh_per_second=2)
            )
        yield engine
