"""`stream-engine demo`."""

from dataclasses import fields, replace

from stream_engine.cli.arguments import with_settings
from stream_engine.cli.terminal import report, results_only
from stream_engine.demo import MODEL, PHOTOS
from stream_engine.settings import RunSettings

_OFFERED = {"model", "method", "device", "ray", "seed", "max_frames", "metrics_port", "metrics_host"}


@with_settings(
    RunSettings, without={item.name for item in fields(RunSettings)} - _OFFERED, model=MODEL, method="norm"
)
def demo(settings: RunSettings) -> None:
    """Stream real photographs through changing conditions, frozen beside adapted."""
    report(f"Loading {settings.model}; its weights are downloaded the first time.", "dim")
    from rich.console import Console

    from stream_engine.cli.session import running
    from stream_engine.demo.scoreboard import CONDITIONS, Scoreboard
    from stream_engine.runtime.job import Method, prepare
    from stream_sources import open_source
    from stream_sources.shifts.conditions import ChangingConditions

    photos = open_source(PHOTOS)
    board = Scoreboard(photos.total or 0, str(settings.method))
    with results_only() as results:
        job = prepare(
            [("adapted", ChangingConditions(photos, list(CONDITIONS), settings.seed))], settings, {}
        )
        frozen = replace(job.streams["adapted"], method=Method("frozen", {}))
        with running(replace(job, streams={"frozen": frozen, **job.streams}), board.table) as engine:
            report(f"{photos.total} photographs under {len(CONDITIONS)} conditions. Labels only keep score.")
            for rows in engine.batches():
                board.add(rows)
        report("")
        Console(file=results).print(board.table())
        report(f"\nPhotographs: CC BY 2.0, credited in {PHOTOS.with_name('ATTRIBUTION.md')}", "dim")
