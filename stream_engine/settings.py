"""The settings of a run, declared once for Python and the command line. Imports nothing heavy."""

import csv
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from stream_engine.errors import UsageError

if TYPE_CHECKING:
    from torch import nn

FITS = ("auto", "whole", "crop")
Location = str | os.PathLike[str]
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"kb": 1e3, "mb": 1e6, "gb": 1e9}


def setting(
    default: Any,
    help: str,
    parse: Callable[[str], Any] = str,
    metavar: str = "TEXT",
    *,
    flag: str | None = None,
    bounds: tuple[float, float] | None = None,
    repeats: bool = False,
) -> Any:
    """Declare a setting. `parse` reads it from the command line, where `bool` makes it a switch."""
    metadata = {"help": help, "parse": parse, "metavar": metavar, "flag": flag, "bounds": bounds}
    return field(default=default, metadata=metadata | {"repeats": repeats})


def parsed(item: Field[Any], text: str) -> Any:
    """A setting's value from what the user typed."""
    try:
        return item.metadata["parse"](text)
    except UsageError:
        raise
    except ValueError as error:
        expected = {int: "a whole number", float: "a number"}.get(
            item.metadata["parse"], item.metadata["metavar"]
        )
        raise UsageError(f"{text!r} is not {expected}.") from error


def check_bounds(item: Field[Any], value: object) -> None:
    if value is None or (bounds := item.metadata["bounds"]) is None:
        return
    whole = item.metadata["parse"] is int
    if not isinstance(value, int if whole else int | float) or not bounds[0] <= value <= bounds[1]:
        limit = f" to {bounds[1]:g}" if bounds[1] < inf else ""
        raise UsageError(f"{item.name} must be a number from {bounds[0]}{limit}, not {value!r}.")


class Period(NamedTuple):
    """How long, or how large, a part of the output grows."""

    seconds: float = inf
    bytes: float = inf

    @classmethod
    def parse(cls, text: str) -> Period | None:
        if (plain := str(text).strip().lower()) == "never":
            return None
        match = re.fullmatch(r"(\d+\.?\d*) *([a-z]+)", plain)
        if not match or match[2] not in _SECONDS | _BYTES or not float(match[1]):
            raise UsageError(
                f"rotate must be never, or a number with s, min, h, d, kB, MB or GB, not {text!r}."
            )
        return cls(*(float(match[1]) * units.get(match[2], inf) for units in (_SECONDS, _BYTES)))

    def is_over(self, seconds: float, size: int) -> bool:
        return seconds >= self.seconds or size >= self.bytes


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.strip("()[] ").replace(",", " ").split()]


def sides(text: str) -> int | list[int]:
    return int(text) if text.isdecimal() else [int(part) for part in text.lower().split("x")]


def words(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def names(text: str) -> list[str]:
    """Names separated by commas, or a file with one on each line."""
    if "," in text and not os.path.isfile(text):  # noqa: PTH113 (Path raises on text too long for a name)
        return words(text)
    try:
        lines = Path(text).read_text("utf-8-sig").splitlines(keepends=True)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Class names must be a list with commas, or a UTF-8 file: {error}") from error
    # In a text file a comma can be part of a name, as in "tench, Tinca tinca".
    table = text.lower().endswith(".csv") or sum(bool(line.strip()) for line in lines) == 1
    cells = csv.reader(lines) if table else ([line] for line in lines)
    rows = [row for row in ([cell.strip() for cell in row if cell.strip()] for row in cells) if row]
    if len(rows) > 1 and (wide := next((row for row in rows if len(row) > 1), None)):
        raise UsageError(f"{text} has several columns, as in {wide}. Keep only the column of class names.")
    return [name for row in rows for name in row]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks the bounds of every subclass's settings."""

    def __post_init__(self) -> None:
        for item in fields(self):
            check_bounds(item, getattr(self, item.name))


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """The model, and how a source's images reach it."""

    model: str | nn.Module = setting(
        MISSING, "A timm name, torchvision:NAME, cifar-resnet20 or path/to/file.py:factory.", metavar="NAME"
    )
    weights: Location | None = setting(None, "A safetensors or torch file.", metavar="FILE")
    size: int | Sequence[int] | None = setting(None, "Input size, such as 224 or 180x320.", sides, "HxW")
    mean: float | Sequence[float] | None = setting(None, "Mean of pixels in [0, 1].", numbers, "R,G,B")
    std: float | Sequence[float] | None = setting(None, "Their standard deviation.", numbers, "R,G,B")
    class_names: Sequence[str] | None = setting(
        None,
        "Class names in order, with commas, or a file with one a line.",
        names,
        "NAMES",
        flag="--classes",
    )
    threshold: float | None = setting(
        None, "Probability from which a two-class model answers its second class.", float, "P"
    )
    fit: str = setting("auto", "whole, crop, or auto: video whole, stills as the weights ask.", metavar="HOW")
    image_column: str | None = setting(None, "The Arrow column of images.", metavar="NAME")
    label_column: str | None = setting(None, "The Arrow column of labels.", metavar="NAME")
    batch_size: int | None = setting(
        None, "Frames in a batch. By default 64 up to 64 pixels, else 32.", int, "N", bounds=(1, 65536)
    )
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.", metavar="DEVICE")
    precision: str = setting("float32", "float32, or bfloat16 where the hardware has it.", metavar="TYPE")
    compile: bool = setting(False, "Compile the model's passes: a slow start, then faster.", bool)
    graphs: bool = setting(False, "On a GPU, replay passes as CUDA graphs.", bool)
    ray: bool | str = setting(True, "Join this Ray cluster instead of starting one.", metavar="ADDRESS")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fit not in FITS:
            raise UsageError(f"fit must be one of {', '.join(FITS)}, not {self.fit!r}.")


@dataclass(frozen=True, kw_only=True)
class StreamSettings(ModelSettings):
    """What may differ between the streams of one engine, but for `device` and `ray`."""

    method: str = setting("auto", "The learner; see `stream-engine methods`.", metavar="NAME")
    guard: bool = setting(
        True,
        "Skip bad frames, and fall back if the learner fails. On by default.",
        bool,
        flag="--guard/--no-guard",
    )
    seed: int = setting(0, "Seed of the random choices.", int, "N", bounds=(0, inf))
    max_frames: int | None = setting(None, "End each stream after so many.", int, "N", bounds=(1, inf))
    fps: float | None = setting(
        None, "Use at most so many frames a second of a camera or video.", float, "RATE", bounds=(0.0001, 1e4)
    )
    region: Any = setting(
        None,
        "Look only at this part, in pixels or fractions. Repeat it for one stream each.",
        metavar="[NAME=]X,Y,W,H",
        repeats=True,
    )
    watch: bool = setting(False, "Keep reading a folder as files arrive.", bool)
    labels: Location | None = setting(None, "A CSV file of labels for a folder or video.", metavar="FILE")
    teach: bool = setting(False, "Let a label with a new name add a class.", bool)
    examples: Location | None = setting(
        None, "Named images of new classes. It implies --teach.", metavar="DIR"
    )
    change_model: bool = setting(
        False, "Take another model's state: its place, gallery and taught classes only.", bool
    )
    gallery: Location | None = setting(None, "Named images of objects to recognise.", metavar="DIR")
    unknown_below: float | None = setting(
        None, "The similarity that a gallery match needs.", float, "COSINE", bounds=(-1, 1)
    )
    probe: Location | None = setting(None, "Named images on which to score the embedding.", metavar="DIR")
    flag: Sequence[str] | None = setting(
        None, "Classes that matter: they get metrics, the webhook and saved frames.", words, "NAMES"
    )
    shadow: float | None = setting(
        None, "Share of frames that the frozen model answers too, to compare.", float, "SHARE", bounds=(0, 1)
    )
    answer_with: str = setting(
        "adapted", "adapted, or frozen: then adaptation runs in the shadow only.", metavar="MODEL"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.answer_with not in ("adapted", "frozen"):
            raise UsageError(f"answer_with must be adapted or frozen, not {self.answer_with!r}.")


@dataclass(frozen=True, kw_only=True)
class RunSettings(StreamSettings):
    output: Location | None = setting(
        None, "A .jsonl, .csv, .parquet or .arrow file, or -.", metavar="FILE", flag="--output -o"
    )
    overwrite: bool = setting(False, "Replace the output if it exists.", bool)
    rotate: str | None = setting(
        None, "Start a new part after 10min, 500MB or never. Endless streams: 1h.", metavar="PERIOD"
    )
    keep_parts: int | None = setting(None, "Delete all closed parts but so many.", int, "N", bounds=(1, inf))
    top_k: int | None = setting(None, "Add the K likeliest classes to each row.", int, "K", bounds=(1, 1000))
    probs: bool = setting(False, "Add every class's probability to each row.", bool)
    embedding: bool = setting(False, "Add the frame's features to each row.", bool)
    webhook: str | None = setting(None, "Post the rows of flagged classes here.", metavar="URL")
    save_flagged: Location | None = setting(None, "Save the frames of flagged classes here.", metavar="DIR")
    keep_frames: int = setting(10_000, "Delete all saved frames but so many.", int, "N", bounds=(1, inf))
    state: Location | None = setting(None, "Checkpoint to this directory or URL, and resume.", metavar="DIR")
    checkpoint_every: float = setting(60, "Seconds between checkpoints.", float, "S", bounds=(0.01, 1e6))
    deadline: float = setting(
        30, "Seconds of silence after which an actor is hung.", float, "S", bounds=(1, 1e6)
    )
    metrics_port: int | None = setting(
        None, "Serve metrics, the live page and the controls here.", int, "PORT", bounds=(0, 65535)
    )
    metrics_host: str = setting("127.0.0.1", "The address that serves them.", metavar="HOST")
    adapters: int | None = setting(
        None, "Adapter actors. By default one per GPU, or per 8 cores.", int, "N", bounds=(1, 4096)
    )
    gpu_share: float | None = setting(
        None, "The part of a GPU that each adapter actor reserves.", float, "SHARE", bounds=(0.01, 1)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rotate is not None:
            Period.parse(self.rotate)
        if (self.rotate or self.keep_parts) and self.output in (None, "-"):
            raise UsageError("Only a file can be rotated. Name one with --output.")


PER_STREAM = frozenset(item.name for item in fields(StreamSettings)) - {"device", "ray"}
