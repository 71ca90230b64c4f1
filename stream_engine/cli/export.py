"""`stream-engine export`."""

from collections import deque
from dataclasses import MISSING
from pathlib import Path
from typing import Annotated

import typer

from stream_engine.cli.arguments import MethodOptions, Overwrite, Sources, named, pairs, with_settings
from stream_engine.cli.terminal import report, results_only
from stream_engine.errors import UsageError
from stream_engine.settings import RunSettings

Output = Annotated[
    Path,
    typer.Option(
        "--output", "-o", metavar="FILE", help="A .safetensors state dict, or a .pt2 torch.export program."
    ),
]


@with_settings(
    RunSettings, without=("ray", "adapters", "gpu_share", "top_k", "probs"), ray=False, method=MISSING
)
def export(
    settings: RunSettings,
    sources: Sources,
    output: Output,
    options: MethodOptions = None,
    overwrite: Overwrite = False,
) -> None:
    """Adapt on one source, then write weights that load without this package.

    A camera is read until Ctrl-C or --max-frames.
    """
    from stream_adapters import export as exporting
    from stream_engine.cli.session import running
    from stream_engine.output.writers import check_target
    from stream_engine.runtime.job import prepare
    from stream_engine.runtime.workers import LocalWorkers

    check_target(output, overwrite)
    with results_only():
        job = prepare(named(sources), settings, pairs(options))
        if len(job.streams) > 1:
            raise UsageError(f"export adapts on one source, not {len(job.streams)}. Run it once for each.")
        with running(job) as engine:
            assert isinstance(engine.workers, LocalWorkers)
            (learner,) = engine.workers.adapter.learners.values()
            exporting.check_export(learner, output)
            deque(engine.batches(), maxlen=0)
        exporting.export(learner, output)
        report(f"Wrote {output} after {learner.version:,} updates on {learner.frames:,} frames.")
