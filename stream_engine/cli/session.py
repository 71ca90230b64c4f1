"""A running engine as commands show it: a live table, a clean stop, and a summary."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from rich.console import RenderableType
from rich.live import Live

from stream_engine.cli.terminal import console, report, stop_on_signal
from stream_engine.monitoring.display import streams_table
from stream_engine.runtime.engine import Engine
from stream_engine.runtime.job import Job


@contextmanager
def running(job: Job, view: Callable[[], RenderableType] | None = None) -> Iterator[Engine]:
    """Start an engine. `view` replaces the live table of streams."""
    engine = Engine(job)
    table = partial(streams_table, engine.stats, job.model.class_names)
    with ExitStack() as stack:
        stack.enter_context(stop_on_signal(lambda: setattr(engine, "stopping", True)))
        with console.status("Starting Ray" if job.settings.ray else "Starting"):
            stack.enter_context(engine)
        report(f"Running in {engine.workers.description}.", "dim")
        if engine.metrics_url:
            report(f"Metrics: {engine.metrics_url}", "dim")
        stack.callback(lambda: console.print(table(final=True)))
        if console.is_terminal:
            shown = view or partial(table, final=False)
            stack.enter_context(
                Live(console=console, get_renderable=shown, transient=True, refresh_per_second=2)
            )
        yield engine
