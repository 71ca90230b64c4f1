"""Command-line options made from the settings' one declaration."""

import functools
import inspect
import re
from collections.abc import Callable, Collection
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from stream_engine.errors import UsageError
from stream_engine.settings import Settings, parsed

Command = Callable[..., None]

Sources = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SOURCE",
        help="A camera index, URL, video, image, folder, pattern, Arrow or Parquet file, or - for an Arrow "
        "stream on standard input. NAME=SOURCE names the stream.",
    ),
]
MethodOptions = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set an option of the method.")
]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of named streams.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]


def named(sources: list[str]) -> list[tuple[str | None, object]]:
    """Split off each `NAME=`, unless the whole text is a path, as in `date=2027/frames`."""
    matches = [(text, re.fullmatch(r"([\w.-]+)=(.+)", text)) for text in sources]
    return [
        (match[1], match[2]) if match and not Path(text.partition("/")[0]).exists() else (None, text)
        for text, match in matches
    ]


def pairs(items: list[str] | None) -> dict[str, str]:
    split = [item.partition("=") for item in items or ()]
    for key, equals, _ in split:
        if not equals:
            raise UsageError(f"--set takes KEY=VALUE, not {key!r}.")
    return {key.strip().replace("-", "_"): value for key, _, value in split}


def with_settings(
    kind: type[Settings], *, without: Collection[str] = (), **defaults: Any
) -> Callable[[Command], Command]:
    """Give a command one option per setting, and pass them to it as `settings`.

    Settings named in `without` get no option. `defaults` replace the declared ones. A command that takes
    `given` instead gets only the values that were typed, and applies the defaults itself.
    """

    def decorate(command: Command) -> Command:
        offered = [item for item in fields(kind) if item.name not in without]
        offered.sort(key=lambda item: item.name not in ("model", "method"))
        options = [_parameter(item, defaults.get(item.name, item.default)) for item in offered]
        if "ray" not in without:
            switch = Annotated[
                bool, typer.Option("--no-ray", help="Stay in one process; the results are the same.")
            ]
            options.append(
                inspect.Parameter("no_ray", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=switch)
            )

        @functools.wraps(command)
        def call(**given: Any) -> None:
            if given.pop("no_ray", False):
                if given["ray"] is not None:
                    raise UsageError("--ray and --no-ray contradict each other. Give one.")
                given["ray"] = False
            values = {item.name: value for item in offered if (value := given.pop(item.name)) is not None}
            command(values if first.name == "given" else kind(**defaults | values), **given)

        first, *own = inspect.signature(command).parameters.values()
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*options[:2], *own, *options[2:])]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {p.name: p.annotation for p in parameters}
        return call

    return decorate


def _parameter(item: Field[Any], default: Any) -> inspect.Parameter:
    flags, parse = (
        (item.metadata["flag"] or f"--{item.name.replace('_', '-')}").split(),
        item.metadata["parse"],
    )

    def parser(text: str) -> Any:
        try:
            return parsed(item, text)
        except UsageError as error:
            raise typer.BadParameter(str(error)) from error

    shown = "" if default in (None, MISSING) or isinstance(default, bool) else f" [default: {default}]"
    annotation: Any = Annotated[bool | None, typer.Option(*flags, help=item.metadata["help"])]
    if parse is not bool:
        option = typer.Option(
            *flags, help=item.metadata["help"] + shown, parser=parser, metavar=item.metadata["metavar"]
        )
        annotation = (
            Annotated[list[str] | None, option] if item.metadata["repeats"] else Annotated[str, option]
        )
    unset = inspect.Parameter.empty if default is MISSING else None
    return inspect.Parameter(item.name, inspect.Parameter.KEYWORD_ONLY, default=unset, annotation=annotation)
