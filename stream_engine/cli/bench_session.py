"""A benchmark as the terminal shows it: progress, a clean stop, and the tables."""

import signal
from collections.abc import Iterator, Sized
from contextlib import AbstractContextManager, contextmanager
from typing import TextIO

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from stream_engine.bench.plan import Plan, Run
from stream_engine.bench.pool import Pool, execute, local_pool
from stream_engine.bench.report import write_results
from stream_engine.bench.scores import collect
from stream_engine.bench.store import Store
from stream_engine.bench.tables import Cell, notes, stream_table
from stream_engine.bench.trial import Outcome
from stream_engine.cli.terminal import console, report, stop_on_signal
from stream_engine.errors import RunError

_STYLES = {"worse": "bold red", "better": "green", "": ""}


def conduct(plan: Plan, store: Store, out: TextIO) -> None:
    """Run what the store lacks, then show and write everything."""
    store.begin(plan)
    outcomes = {run: outcome for run in plan.runs if (outcome := store.load(run))}
    if outcomes:
        report(f"{len(outcomes)} of {len(plan.runs)} runs are already in {store.folder}.")
    failures = []
    if len(outcomes) < len(plan.runs):
        with resumable(outcomes, len(plan.runs)):
            failures = _run_the_rest(plan, store, outcomes)
    results = collect(plan, outcomes, failures)
    if results.rows:
        for stream in results.streams:
            print_table(stream, *stream_table(results, stream), out)
        report(" ".join(notes(results)), "dim")
        report(f"Report: {write_results(results, store)}")
    if failures:
        raise RunError(f"{len(failures)} of {len(plan.runs)} runs failed. The first: {failures[0]}")


@contextmanager
def resumable(finished: Sized, runs: int) -> Iterator[None]:
    """Stop on Ctrl-C or SIGTERM, and say how far the benchmark got."""
    try:
        with stop_on_signal(lambda: signal.raise_signal(signal.SIGINT)):
            yield
    except KeyboardInterrupt:
        report(f"Stopped after {len(finished)} of {runs} runs. The same command resumes.", "yellow")
        raise


def _pool(plan: Plan, runs: int) -> AbstractContextManager[Pool]:
    if not plan.settings.ray:
        return local_pool(plan)
    from stream_engine.bench.ray_pool import ray_pool

    return ray_pool(plan, runs)


def _run_the_rest(plan: Plan, store: Store, outcomes: dict[Run, Outcome]) -> list[str]:
    """Add to `outcomes`, and return the failures."""
    todo, failures, bars = [run for run in plan.runs if run not in outcomes], list[str](), dict[Run, TaskID]()
    progress = progress_bars()
    overall = progress.add_task("all runs", total=len(plan.runs), completed=len(outcomes))

    def title(run: Run) -> str:
        return f"{run.label} on {plan.streams[run.stream].name}, seed {run.seed}"

    def show(reached: dict[Run, int]) -> None:
        for run in bars.keys() - reached.keys():
            progress.remove_task(bars.pop(run))
        for run, frames in reached.items():
            if run not in bars:
                bars[run] = progress.add_task(title(run), total=plan.streams[run.stream].total)
            progress.update(bars[run], completed=frames)

    with progress, _pool(plan, len(todo)) as pool:
        report(f"{len(todo)} runs to do in {pool.description}.", "dim")
        for run, outcome in execute(plan, todo, pool, show):
            if isinstance(outcome, str):
                failures.append(f"{title(run)}: {outcome}")
                report(f"Failed: {failures[-1]}", "red")
            else:
                store.save(run, outcome)
                outcomes[run] = outcome
                if not console.is_terminal:
                    report(f"[{len(outcomes)}/{len(plan.runs)}] {title(run)}")
            progress.advance(overall)
    return failures


def progress_bars() -> Progress:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    return Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    )


def print_table(title: str, headings: list[str], rows: list[list[Cell]], out: TextIO) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(cell.text, _STYLES[cell.verdict]) for cell in row))
    Console(file=out, width=None if out.isatty() else 120).print(Text(f"\n{title}", "bold"), table)
