"""`stream-engine bench`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from stream_engine.bench.settings import FOR_CLASSES, BenchSettings
from stream_engine.cli.arguments import with_settings
from stream_engine.cli.terminal import results_only
from stream_engine.demo import CONDITIONS, PHOTOS, QUICK_MODEL
from stream_engine.errors import UsageError
from stream_engine.settings import words

# What keeps the benchmark of the bundled photographs to a few minutes on two cores.
_QUICK_SIZE, _QUICK_OPTIONS = 160, {"cotta": {"views": "4"}}

Source = Annotated[
    str | None,
    typer.Argument(
        metavar="SOURCE",
        help="Any labelled source, a CIFAR-10-C or ImageNet-C folder, or a folder with one table per domain. "
        "By default the bundled photographs.",
    ),
]
Methods = Annotated[
    list[str] | None,
    typer.Option(
        "--method",
        "--methods",
        metavar="LIST",
        help="Methods, each followed by its options: note,tent,lr=0.01. By default all that adapt answers, "
        "vinil with --tasks, or slda and ranpac with --increments. The baselines always run.",
    ),
]
Orders = Annotated[
    list[Path] | None,
    typer.Option("--order", metavar="FILE", help="Replay this order file, or each in this folder."),
]
Output = Annotated[
    Path, typer.Option("--output", "-o", metavar="DIR", help="Results go here, and resume from here.")
]


@with_settings(BenchSettings, model=None)
def bench(
    settings: BenchSettings,
    source: Source = None,
    methods: Methods = None,
    orders: Orders = None,
    output: Output = Path("bench-results"),
) -> None:
    """Compare methods on the same streams: a table, result files and an HTML report."""
    quicker, asked = {}, words(",".join(methods or ()))
    if settings.tasks or settings.increments:
        if source is None or settings.model is None or orders:
            raise UsageError(
                f"--{'increments' if settings.increments else 'tasks'} needs a SOURCE of labelled "
                "images and a --model, and takes no --order."
            )
        from stream_engine.cli.bench_tasks import conduct_tasks

        return conduct_tasks(source, asked, settings, output.expanduser())
    settings.refuse(FOR_CLASSES, "without --increments")
    if settings.passes or settings.transfer:
        raise UsageError("--passes and --transfer are for a benchmark of embeddings. Add --tasks N.")
    if source is None:
        source, quicker = str(PHOTOS), _QUICK_OPTIONS
        if settings.model is None:
            settings = replace(settings, model=QUICK_MODEL, size=settings.size or _QUICK_SIZE)
        if not orders:  # most of the photographs are alone in their class, so only repeats can correlate them
            label_order = settings.label_order or ["shuffled", "dominant"]
            settings = replace(settings, shifts=settings.shifts or list(CONDITIONS), label_order=label_order)
    elif settings.model is None:
        raise UsageError("Name the model to benchmark with --model.")
    files = [file for path in orders or () for file in sorted(path.glob("*.parquet")) or [path]]

    from stream_engine.bench.plan import make_plan
    from stream_engine.bench.store import Store
    from stream_engine.cli.bench_session import conduct

    store = Store(output.expanduser())
    with results_only() as results:
        return conduct(make_plan(source, asked, files, settings, quicker), store, results)
