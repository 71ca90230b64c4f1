"""Writes reference.md from the code: python docs/make_reference.py"""

import inspect
from pathlib import Path

import typer

from stream_adapters import find_method, method_names
from stream_engine.cli import app
from stream_engine.cli.methods import option_rows, summary
from stream_engine.monitoring.prometheus import FAMILIES, LATENCY, PREFIX


def table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [headings, ["---"] * len(headings), *rows])


def usage(parameter) -> str:
    flags = ", ".join(flag for flag in parameter.opts if flag.startswith("-"))
    return f"`{' '.join(filter(None, [flags, parameter.metavar])) or parameter.name.upper()}`"


def reference() -> str:
    parts = ["# Reference", "Generated from the code by `python docs/make_reference.py`.", "## Commands"]
    for name, command in typer.main.get_command(app).commands.items():
        parts += [f"### stream-engine {name}", command.help]
        if orders := getattr(command, "commands", None):
            rows = [
                [f"`{key}`", ", ".join(map(usage, each.params)), each.help] for key, each in orders.items()
            ]
            parts.append(table(["Command", "Arguments", "Meaning"], rows))
        else:
            parts.append(
                table(["Argument", "Meaning"], [[usage(each), each.help] for each in command.params])
            )
    rows = [
        [f"`{each.name}{f'{{{each.label}}}' if each.label else ''}`", each.help]
        for each in (*FAMILIES, LATENCY)
    ]
    parts += [
        "## Metrics",
        f"Each starts with `{PREFIX}` and has a `stream` label.",
        table(["Metric", "Meaning"], rows),
    ]
    parts += [
        "## Methods",
        "Where an option has several defaults, the first is for models of up to 64 pixels and 10 classes, "
        "`cifar100` for up to 64 pixels and 100 classes, and `imagenet` for all others. "
        "A model with no stated size is judged by its classes alone.",
    ]
    for name in method_names():
        kind = find_method(name)
        parts += [
            f"### {name}",
            f"{summary(name)} Needs: {kind.needs}.",
            inspect.getdoc(inspect.getmodule(kind)),
        ]
        if rows := option_rows(name):
            parts.append(table(["Option", "Default", "Meaning"], [[f"`{row[0]}`", *row[1:]] for row in rows]))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), encoding="utf-8")
