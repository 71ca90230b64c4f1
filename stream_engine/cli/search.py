"""`stream-engine search`."""

from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from stream_engine.cli.arguments import Overwrite, with_settings
from stream_engine.cli.terminal import report, results_only
from stream_engine.errors import UsageError
from stream_engine.settings import ModelSettings

Query = Annotated[str, typer.Argument(metavar="QUERY", help="An image, or a folder or pattern of them.")]
GalleryImages = Annotated[
    str | None,
    typer.Argument(
        metavar="GALLERY",
        help="A folder of images, named after their subfolders or files, or a labelled table. "
        "By default the gallery in --state.",
    ),
]
State = Annotated[
    str | None, typer.Option("--state", metavar="DIR", help="Use the embedding that a run has learned.")
]
Stream = Annotated[str | None, typer.Option("--stream", metavar="NAME", help="Which stream of that state.")]
Method = Annotated[
    str | None, typer.Option("--method", metavar="FILE:CLASS", help="That run's method, if it is your own.")
]
Top = Annotated[int, typer.Option("--top", metavar="K", min=1, max=1000, help="Images for each query.")]
Sheet = Annotated[
    Path | None, typer.Option("--sheet", metavar="FILE", help="Draw a contact sheet: .png, .jpg or .pdf.")
]
Json = Annotated[bool, typer.Option("--json", help="Print a line of JSON for each image found.")]


@with_settings(ModelSettings, without=("ray", "batch_size", "precision", "compile", "graphs"), ray=False)
def search(
    settings: ModelSettings,
    query: Query,
    gallery: GalleryImages = None,
    state: State = None,
    stream: Stream = None,
    method: Method = None,
    top: Top = 5,
    sheet: Sheet = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Find the gallery images nearest to a query.

    The embedding is the model's own, an exported one (--weights), or a run's (--state).
    """
    if state is None and (gallery is None or stream or method):
        raise UsageError("Give a GALLERY after the query. --stream and --method are for use with --state.")
    from stream_engine.retrieval import check_sheet, draw_sheet, find

    if sheet is not None:
        check_sheet(sheet, overwrite)
    with results_only() as out:
        found = find(settings, query, gallery, top, state=state, stream=stream, method=method)
        if as_json:
            out.writelines(f"{line}\n" for line in found.json_lines())
        else:
            console = Console(file=out, width=None if out.isatty() else 1000, markup=False, emoji=False)
            for path, name, hits in zip(found.queries.paths, found.names, found.hits, strict=True):
                table = Table(
                    "similarity", "name", "image", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False
                )
                for column in table.columns:
                    column.overflow = "fold"
                for hit in hits:
                    table.add_row(f"{hit.similarity:.3f}", hit.name, hit.path)
                console.print(f"{path}: {name or 'unknown'}", table, "", highlight=False)
        report(f"A query is unknown below a similarity of {found.threshold:.2f}.", "dim")
        if sheet is not None:
            draw_sheet(found, sheet)
            report(f"Contact sheet: {sheet}")
