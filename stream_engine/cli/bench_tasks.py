"""`stream-engine bench --tasks` and `--increments`, as the terminal shows them."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from stream_engine.bench.classes.plan import make_class_plan
from stream_engine.bench.classes.protocol import Scores as ClassScores
from stream_engine.bench.classes.report import ClassResults
from stream_engine.bench.plan import Run
from stream_engine.bench.settings import BenchSettings
from stream_engine.bench.store import Store
from stream_engine.bench.tasks.plan import make_task_plan
from stream_engine.bench.tasks.protocol import Scores
from stream_engine.bench.tasks.report import TaskResults
from stream_engine.cli.bench_session import print_table, progress_bars, resumable
from stream_engine.cli.terminal import report, results_only
from stream_engine.errors import RunError, one_line

# How each protocol is planned, scored and shown.
_EMBEDDINGS: Any = make_task_plan, Scores, TaskResults
_CLASSES: Any = make_class_plan, ClassScores, ClassResults


def conduct_tasks(source: str, methods: Sequence[str], settings: BenchSettings, output: Path) -> None:
    """Run what the folder lacks, one run at a time in this process, then show and write everything."""
    store, failures = Store(output), []
    make_plan, kind, results_of = _CLASSES if settings.increments else _EMBEDDINGS
    with results_only() as out:
        plan = make_plan(source, methods, settings)
        store.make("runs")
        scores = {run: found for run in plan.runs if (found := _load(store, run, kind))}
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
                    with store.writing(f"runs/{run.key}.json") as path:
                        path.write_text(json.dumps(asdict(scores[run])))
                    report(f"[{len(scores)}/{len(plan.runs)}] {title}")
                progress.remove_task(bar)
        if scores:
            results = results_of(plan, scores, failures)
            headings, rows = results.table()
            print_table(results.title, headings, rows, out)
            report(" ".join(results.notes()), "dim")
            report(f"Report: {results.write(store)}")
    if failures:
        raise RunError(f"{len(failures)} of {len(plan.runs)} runs failed. The first: {failures[0]}")


def _load(store: Store, run: Run, kind: Any) -> Any:
    """None if the run is absent or damaged, and so must be run."""
    try:
        return kind(**json.loads((store.folder / "runs" / f"{run.key}.json").read_bytes()))
    except OSError, TypeError, ValueError:
        return None
