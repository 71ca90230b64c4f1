"""`stream-engine export`."""

from collections import deque
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from stream_engine.cli.arguments import MethodOptions, Overwrite, Sources, named, pairs, with_settings
from stream_engine.cli.terminal import report, results_only
from stream_engine.errors import UsageError
from stream_engine.settings import ModelSettings, RunSettings

Output = Annotated[
    Path,
    typer.Option(
        "--output", "-o", metavar="FILE", help="A .safetensors state dict, or a .pt2 torch.export program."
    ),
]
State = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="Export a checkpointed learner, instead of adapting on a source."),
]
Stream = Annotated[
    str | None, typer.Option(metavar="NAME", help="Which one, if the state has several streams.")
]
_OFFERED = {item.name for item in fields(ModelSettings)} - {"ray", "precision", "compile", "graphs"}
_OFFERED |= {
    "method",
    "guard",
    "seed",
    "max_frames",
    "fps",
    "region",
    "labels",
    "metrics_port",
    "metrics_host",
}


@with_settings(RunSettings, without={item.name for item in fields(RunSettings)} - _OFFERED, method=None)
def export(
    given: dict[str, Any],
    output: Output,
    sources: Sources = None,
    options: MethodOptions = None,
    state: State = None,
    stream: Stream = None,
    overwrite: Overwrite = False,
) -> None:
    """Write adapted weights that load without this package: from a state, or after adapting on one source.

    A camera is read until Ctrl-C or --max-frames.
    """
    from stream_adapters import Teachable
    from stream_adapters import export as exporting
    from stream_engine.cli.session import running
    from stream_engine.output.disk import check_target
    from stream_engine.runtime.job import plain_job
    from stream_engine.runtime.model import load_classifier
    from stream_engine.state import saved_learner
    from stream_engine.state.encoding import decode

    if bool(sources) == bool(state) or (sources and "method" not in given):
        raise UsageError("Give either a source and a --method, or --state.")
    check_target(output, overwrite)
    settings = RunSettings(**given, ray=False)
    with results_only():
        if state:
            learner, _ = saved_learner(state, load_classifier(settings), stream, given.get("method"))
            if isinstance(learner, Teachable):
                if learner.taught:
                    report(
                        "Taught classes are not weights: they stay in the state, and out of the file.",
                        "yellow",
                    )
                learner = learner.learner
        else:
            job = plain_job(named(sources or []), settings, pairs(options))
            if len(job.streams) > 1:
                raise UsageError(
                    f"export adapts on one source, not {len(job.streams)}. Run it once for each."
                )
            ((name, only),) = job.streams.items()
            exporting.check_export(learner := only.plan.method.learner(only.model, settings.seed), output)
            with running(job) as engine:
                deque(engine.batches(), maxlen=0)
            if snapshot := engine.lanes[name].snapshot:
                learner.load_state_dict(decode(snapshot.data)["learner"])
        exporting.export(learner, output)
        report(f"Wrote {output} after {learner.version:,} updates on {learner.frames:,} frames.")
