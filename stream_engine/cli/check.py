"""`stream-engine check`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from stream_engine.cli.arguments import Config, MethodOptions, Sources, with_settings
from stream_engine.cli.terminal import report, results_only
from stream_engine.settings import RunSettings

Pictures = Annotated[
    Path, typer.Option("--pictures", metavar="DIR", help="Where to save what the model would see.")
]
Wait = Annotated[
    float, typer.Option("--wait", metavar="S", min=0.1, help="Seconds to wait for each stream's first frame.")
]


@with_settings(RunSettings, model=None, output="-")
def check(
    given: dict[str, Any],
    sources: Sources = None,
    options: MethodOptions = None,
    config: Config = None,
    pictures: Pictures = Path("check-pictures"),
    wait: Wait = 40,
) -> None:
    """Open every stream as `run` would, report on each, and save what the model would see.

    It takes the options of `run`, and writes nothing but the pictures. A picture from an earlier check is
    kept unless --overwrite is given.
    """
    from stream_engine.checking import check_streams, save_picture
    from stream_engine.cli.jobs import requests_from

    with results_only() as out:
        requests, settings, shared = requests_from(given, sources, options, config)
        findings, saved = [], list[Path]()
        for finding in check_streams(requests, settings, shared, wait):
            findings.append(finding)
            lines = [f"{finding.name}: {'FAILED' if finding.problem else 'ok'}"]
            lines += [f"  {subject:<8} {text}" for subject, text in finding.facts]
            if finding.picture is not None:
                saved.append(
                    save_picture(
                        finding.picture, pictures.expanduser(), finding.name, settings.overwrite, saved
                    )
                )
                lines.append(f"  {'saved':<8} {saved[-1]}")
            if finding.problem:
                lines.append(f"  {'problem':<8} {finding.problem}")
            print(*lines, sep="\n", file=out, flush=True)
    if failed := [finding for finding in findings if finding.problem]:
        report(f"{len(failed)} of {len(findings)} streams failed.", "red")
        raise typer.Exit(1 if all(finding.opened for finding in failed) else 2)
