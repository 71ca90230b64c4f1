"""`stream-engine bench --tasks`, as the terminal shows it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from stream_engine.bench.settings import BenchSettings
from stream_engine.bench.store import Store
from stream_engine.bench.tasks.plan import make_task_plan
from stream_engine.bench.tasks.report import TaskResults, load_scores, save_scores
from stream_engine.cli.bench_session import print_table, progress_bars, resumable
from stream_engine.cli.terminal import report, results_only
from stream_engine.errors import RunError, one_line


def conduct_tasks(source: str, methods: Sequence[str], settings: BenchSettings, output: Path) -> None:
    """Run what the folder lacks, one run at a time in this process, then show and write everything."""
    store, failures = Store(output), []
    with results_only() as out:
        plan = make_task_plan(source, methods, settings)
        store.make("runs")
        scores = {run: found for run in plan.runs if (found := load_scores(store, run))}
        if scores:
            report(f"{len(scores)} of {len(plan.runs)} runs are already in {store.folder}.")
        with resumable(scores, len(plan.runs)), progress_bars() as progress:
            for run in [run for run in plan.runs if run not in scores]:
                title = f"{run.label}, seed {run.seed}"
                bar = progress.add_task(title, total=plan.frames)
                try:
                    scores[run] = plan.perform(run, partial(progress.advance, bar))
                except Exception as error:  # a user's method can raise anything, and the others go on
                    failures.append(f"{title}: {one_line(error)}")
                    report(f"Failed: {failures[-1]}", "red")
                else:
                    save_scores(store, run, scores[run])
                    report(f"[{len(scores)}/{len(plan.runs)}] {title}")
                progress.remove_task(bar)
        if scores:
            results = TaskResults(plan, scores, failures)
            print_table(plan.objects.name, *results.table(), out)
            report(" ".join(results.notes()), "dim")
            report(f"Report: {results.write(store)}")
    if failures:
        raise RunError(f"{len(failures)} of {len(plan.runs)} runs failed. The first: {failures[0]}")
