"""The `stream-engine` command. Commands import torch and Ray only when they run."""

import sys

import typer

from stream_engine.cli import bench, check, ctl, demo, export, methods, run, search, train
from stream_engine.cli.terminal import report
from stream_engine.errors import RunError, UsageError
from stream_engine.runtime.garbage import collect_rarely

app = typer.Typer(
    help="Keep a vision model adapted to live image streams, without labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, a camera's address among them
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (demo.demo, run.run, check.check, bench.bench, methods.methods, export.export, search.search):
    app.command()(command)
app.command()(train.train)
app.add_typer(ctl.ctl, name="ctl")


def main() -> None:
    """Exit with 0 on success, 2 for bad usage or input, and 1 for a failure while running."""
    collect_rarely()
    try:
        app(prog_name="stream-engine")
    except ValueError as error:
        from stream_adapters import AdapterError
        from stream_sources import SourceError

        if not isinstance(error, UsageError | AdapterError | SourceError):
            raise
        report(f"Error: {error}", "red")
        sys.exit(2)
    except (RunError, OSError) as error:
        report(f"Error: {error}", "red")
        sys.exit(1)
