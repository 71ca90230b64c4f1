"""`stream-engine methods`."""

import inspect
from dataclasses import fields
from typing import Annotated, get_args, get_type_hints

import typer
from rich import box
from rich.console import Console
from rich.table import Table


def methods(
    name: Annotated[str | None, typer.Argument(help="Show this method's rule and options.")] = None,
) -> None:
    """List the methods, or describe one."""
    from stream_adapters import find_method, method_names

    console = Console(markup=False, highlight=False, emoji=False)
    if name is None:
        rows = [[known, summary(known), find_method(known).needs] for known in method_names()]
        console.print(_table(["method", "what it does", "needs"], rows))
        return
    kind = find_method(name)
    about = inspect.getdoc(inspect.getmodule(kind)) or ""
    paragraphs = [f"{name}: {summary(name)}", *about.split("\n\n"), f"Needs: {kind.needs}."]
    console.print("\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs), end="\n\n")
    if rows := option_rows(name):
        console.print(_table(["option", "default", "meaning"], rows))
        console.print(
            "\nChange one with --set KEY=VALUE. Of several defaults, the model's size and classes pick one."
        )


def summary(name: str) -> str:
    from stream_adapters import find_method

    return (inspect.getdoc(find_method(name)) or "").partition("\n")[0]


def option_rows(name: str) -> list[list[str]]:
    """Each option's name, defaults and meaning."""
    from stream_adapters import find_method

    kind = find_method(name).options_type
    rows = []
    for item in fields(kind):
        defaults = [
            str(item.default),
            *(f"{regime}: {value}" for regime, value in item.metadata["defaults"].items()),
        ]
        choices = get_args(get_type_hints(kind)[item.name])
        rows.append(
            [
                item.name,
                ", ".join(defaults),
                item.metadata["help"] + (f" ({', '.join(choices)})" if choices else ""),
            ]
        )
    return rows


def _table(headings: list[str], rows: list[list[str]]) -> Table:
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*row)
    return table
