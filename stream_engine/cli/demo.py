"""`stream-engine demo`."""

from dataclasses import fields

from stream_engine.cli.arguments import with_settings
from stream_engine.cli.terminal import report, results_only
from stream_engine.demo import MODEL, PHOTOS
from stream_engine.settings import RunSettings

_OFFERED = {"model", "method", "guard", "device", "ray", "seed", "max_frames", "metrics_port", "metrics_host"}


@with_settings(
    RunSettings, without={item.name for item in fields(RunSettings)} - _OFFERED, model=MODEL, metrics_port=0
)
def demo(settings: RunSettings) -> None:
    """Stream real photographs through changing conditions, frozen beside adapted."""
    report(f"Loading {settings.model}; its weights are downloaded the first time.", "dim")
    from rich.console import Console

    from stream_engine.cli.session import running
    from stream_engine.demo.job import demo_job
    from stream_engine.demo.scoreboard import Scoreboard

    with results_only() as results:
        job = demo_job(settings)
        board = Scoreboard(job.streams["frozen"].source.total or 0, settings.method)
        with running(job, board.table) as engine:
            report("Both models see the same frames. Labels only keep the score.")
            for rows in engine.batches():
                board.add(rows)
        report("")
        Console(file=results).print(board.table())
        report(f"\nPhotographs: CC BY 2.0, credited in {PHOTOS.with_name('ATTRIBUTION.md')}", "dim")
