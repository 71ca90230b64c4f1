"""`stream-engine ctl`: talk to a running engine."""

import base64
import json
import os
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from stream_engine.cli.arguments import MethodOptions, pairs
from stream_engine.errors import RunError, UsageError
from stream_engine.monitoring.display import percent, streams_table
from stream_engine.web.access import TOKEN_VARIABLE

ctl = typer.Typer(
    help="Talk to a running engine, which must serve with --metrics-port.", no_args_is_help=True
)

_TIMEOUT_SECONDS = (5, 400)
_LABELS_PER_POST = 200_000

Address = Annotated[
    str,
    typer.Option(
        "--address",
        "--port",
        "-a",
        envvar="STREAM_ENGINE_ADDRESS",
        metavar="ADDRESS",
        help=f"The engine's port, HOST:PORT or URL. A token is taken from {TOKEN_VARIABLE}.",
    ),
]
Stream = Annotated[str | None, typer.Argument(help="The stream; it may be left out if there is only one.")]
AnyStream = Annotated[str | None, typer.Argument(help="The stream; by default all.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
PORT = "9108"


def _call(address: str, path: str, body: dict[str, Any] | None = None, **query: Any) -> Any:
    import requests

    base = address if "://" in address else f"http://{'127.0.0.1:' * address.isdecimal()}{address}"
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    with requests.Session() as session:
        session.trust_env = base.startswith("https://")  # a proxy must not get the token in the clear
        try:
            answer = session.request(
                "GET" if body is None else "POST",
                f"{base.rstrip('/')}/api/{path}",
                query,
                json=body,
                headers={"Authorization": f"Bearer {token}"} if token else {},
                timeout=_TIMEOUT_SECONDS,
                allow_redirects=False,
            )
            result = answer.json()
        except requests.RequestException, UnicodeError:
            raise RunError(
                f"No engine answers at {base}. Start it with --metrics-port, and pass that as --address."
            ) from None
    if not answer.ok:
        raise (UsageError if answer.status_code < 500 else RunError)(result["detail"])
    return result


def _order(address: str, action: str, **body: Any) -> None:
    print(_call(address, action, body)["message"].replace("An operator ", "Done: ", 1))


def _when(time: float) -> str:
    return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"


def _event_line(event: dict[str, Any]) -> str:
    where = f"{event.get('stream', '')} frame {event['frame']}, version {event['version']}".strip()
    return f"{_when(event['time'])}  {where}: {event['message']}"


@ctl.command()
def status(stream: AnyStream = None, as_json: AsJson = False, address: Address = PORT) -> None:
    """Show the streams; for one, also whether adaptation helps, and its restore points."""
    found = _call(address, "status", stream=stream)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    Console().print(streams_table(found["streams"], final=False))
    for each in found["streams"] if stream or len(found["streams"]) == 1 else ():
        print(f"\nOn labelled frames: adapted {percent(each['adapted'])}, frozen {percent(each['frozen'])}")
        print(f"Agreement with the frozen model: {percent(each['agreement'])}")
        print(f"Estimate of the accuracy, without labels: {percent(each['estimate'])}")
        print(f"Model version: {each['version']}")
        for point in each["restore_points"]:
            print(f"Restore point: version {point['version']}, of {_when(point['time'])}")
    for alarm in found["alarms"]:
        print(f"Alarm: {alarm}")


@ctl.command()
def freeze(stream: AnyStream = None, address: Address = PORT) -> None:
    """Stop learning, and answer with the model as it is."""
    _order(address, "freeze", stream=stream)


@ctl.command()
def resume(stream: AnyStream = None, address: Address = PORT) -> None:
    """Go on learning."""
    _order(address, "resume", stream=stream)


@ctl.command()
def shadow(stream: AnyStream = None, address: Address = PORT) -> None:
    """Answer with the original model, and adapt in the shadow."""
    _order(address, "shadow", stream=stream)


@ctl.command()
def promote(stream: AnyStream = None, address: Address = PORT) -> None:
    """Answer with the adapted model."""
    _order(address, "promote", stream=stream)


@ctl.command()
def reset(stream: Stream = None, address: Address = PORT) -> None:
    """Start the learner afresh."""
    _order(address, "reset", stream=stream)


@ctl.command()
def rollback(
    stream: Stream = None,
    to: Annotated[
        int | None,
        typer.Option(metavar="VERSION", help="Take the newest restore point not after this version."),
    ] = None,
    address: Address = PORT,
) -> None:
    """Put the learner back to a restore point; by default the latest."""
    _order(address, "rollback", stream=stream, to=to)


@ctl.command()
def boundary(stream: Stream = None, address: Address = PORT) -> None:
    """Mark the end of a task, for learners that consolidate there."""
    _order(address, "boundary", stream=stream)


@ctl.command()
def checkpoint(address: Address = PORT) -> None:
    """Write a checkpoint now."""
    _order(address, "checkpoint")


@ctl.command()
def add(
    stream: Annotated[str, typer.Argument(help="Its name.")],
    source: Annotated[str, typer.Argument(help="As for run.")],
    method: Annotated[str | None, typer.Option(metavar="NAME", help="By default the engine's.")] = None,
    options: MethodOptions = None,
    fps: Annotated[float | None, typer.Option(metavar="RATE", help="As for run.")] = None,
    region: Annotated[list[str] | None, typer.Option(metavar="[NAME=]X,Y,W,H", help="As for run.")] = None,
    watch: Annotated[bool | None, typer.Option("--watch", help="As for run.")] = None,
    address: Address = PORT,
) -> None:
    """Add a stream, on the engine's model, until the engine stops."""
    if os.path.lexists(source):  # the engine has another working directory
        source = str(Path(source).absolute())
    given = {"method": method, "options": pairs(options), "fps": fps, "region": region, "watch": watch}
    _order(address, "add", stream=stream, source=source, **given)


@ctl.command()
def remove(
    stream: Annotated[str, typer.Argument(help="Its name.")],
    forget: Annotated[bool, typer.Option("--forget", help="Also drop what it has learned.")] = False,
    address: Address = PORT,
) -> None:
    """End a stream, and withdraw its metrics."""
    _order(address, "remove", stream=stream, forget=forget)


@ctl.command()
def label(
    stream: Stream = None,
    frame: Annotated[int | None, typer.Argument(help="The frame's number.")] = None,
    name: Annotated[str | None, typer.Argument(metavar="[LABEL]", help="Its true class.")] = None,
    file: Annotated[
        Path | None,
        typer.Option(metavar="CSV", help="Labels in the columns frame, label and, if need be, stream."),
    ] = None,
    address: Address = PORT,
) -> None:
    """Send late labels: STREAM FRAME LABEL, or a file of them."""
    from stream_engine.late_labels import read_labels

    if (file is None) == (name is None):
        raise UsageError("Give either STREAM FRAME LABEL or --file.")
    labels = read_labels(file, stream) if file else [{"stream": stream, "frame": frame, "label": name}]
    for start in range(0, len(labels), _LABELS_PER_POST):
        counts = _call(address, "labels", {"labels": labels[start : start + _LABELS_PER_POST]})
        print(
            f"{counts['scored']:,} scored, {counts['learned']:,} learned from, "
            f"{counts['repeated']:,} already labelled, "
            f"{counts['unknown']:,} of frames that are too old, were dropped or have not come."
        )
        for added in counts["added"]:
            print(f"New class: {added}")


Images = Annotated[list[Path], typer.Argument(exists=True, dir_okay=False, help="Image files that show it.")]


def _show(address: str, action: str, stream: str, name: str, images: list[Path]) -> None:
    encoded = [base64.b64encode(image.read_bytes()).decode() for image in images]
    _order(address, action, stream=stream, name=name, images=encoded)


@ctl.command()
def teach(
    stream: Annotated[str, typer.Argument(help="A stream that runs with --teach.")],
    name: Annotated[str, typer.Argument(help="The class, new or not.")],
    images: Images,
    address: Address = PORT,
) -> None:
    """Teach a class from a few images."""
    _show(address, "teach", stream, name, images)


@ctl.command()
def forget(
    stream: Annotated[str, typer.Argument(help="The stream.")],
    name: Annotated[str, typer.Argument(help="A class that was taught.")],
    address: Address = PORT,
) -> None:
    """Stop answering with a taught class, and drop its examples."""
    _order(address, "forget", stream=stream, name=name)


@ctl.command()
def enrol(
    stream: Annotated[str, typer.Argument(help="A stream that has a --gallery.")],
    name: Annotated[str, typer.Argument(help="The object's name.")],
    images: Images,
    address: Address = PORT,
) -> None:
    """Add images of an object to a stream's gallery."""
    _show(address, "enrol", stream, name, images)


@ctl.command()
def events(stream: AnyStream = None, as_json: AsJson = False, address: Address = PORT) -> None:
    """List what has happened, with the frame and the model version at the time."""
    for event in _call(address, "events", stream=stream):
        print(json.dumps(event) if as_json else _event_line(event))


@ctl.command()
def why(
    stream: Annotated[str, typer.Argument(help="The stream.")],
    frame: Annotated[int, typer.Argument(help="The frame's number.")],
    address: Address = PORT,
) -> None:
    """Say which model version answered a frame, and what had changed that model."""
    found = _call(address, "prediction", stream=stream, frame=frame)
    if found["model_version"] is None:
        print(
            f"Frame {frame} is not among the recent answers. Its row, if it has one, holds its model_version."
        )
    else:
        others = ", ".join(f"{key}: {found[key]}" for key in ("adapted", "frozen", "label") if found[key])
        print(f"Model version {found['model_version']} answered {found['class_name']} ({others}).")
    print(
        "Before it, besides routine updates:" if found["events"] else "Only routine updates came before it."
    )
    for event in found["events"][-10:]:
        print(" ", _event_line(event))
