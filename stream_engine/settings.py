"""The settings of a run, declared once for Python and the command line. Imports nothing heavy."""

import csv
import os
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stream_engine.errors import UsageError

if TYPE_CHECKING:
    from torch import nn

FITS = ("auto", "whole", "crop")


def setting(
    default: Any,
    help: str,
    parse: Callable[[str], Any] = str,
    metavar: str = "TEXT",
    *,
    flag: str | None = None,
    bounds: tuple[float, float] | None = None,
) -> Any:
    """Declare a setting. `parse` reads it from the command line, where `bool` makes it a switch."""
    metadata = {"help": help, "parse": parse, "metavar": metavar, "flag": flag, "bounds": bounds}
    return field(default=default, metadata=metadata)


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
            value, bounds = getattr(self, item.name), item.metadata["bounds"]
            if value is None or bounds is None:
                continue
            kinds = int if item.metadata["parse"] is int else int | float
            if not isinstance(value, kinds) or not bounds[0] <= value <= bounds[1]:
                limit = f" to {bounds[1]}" if bounds[1] < float("inf") else ""
                raise UsageError(f"{item.name} must be a number from {bounds[0]}{limit}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """The model, and how a source's images reach it."""

    model: "str | nn.Module" = setting(
        MISSING, "A timm name, torchvision:NAME, cifar-resnet20 or path/to/file.py:factory.", metavar="NAME"
    )
    weights: str | os.PathLike[str] | None = setting(None, "A safetensors or torch file.", metavar="FILE")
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
    ray: bool | str = setting(True, "Join this Ray cluster instead of starting one.", metavar="ADDRESS")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fit not in FITS:
            raise UsageError(f"fit must be one of {', '.join(FITS)}, not {self.fit!r}.")


@dataclass(frozen=True, kw_only=True)
class RunSettings(ModelSettings):
    method: str = setting("auto", "The learner; see `stream-engine methods`.", metavar="NAME")
    guard: bool = setting(
        True,
        "Skip bad frames, and fall back if the learner fails. On by default.",
        bool,
        flag="--guard/--no-guard",
    )
    seed: int = setting(0, "Seed of the random choices.", int, "N", bounds=(0, float("inf")))
    max_frames: int | None = setting(
        None, "End each stream after so many.", int, "N", bounds=(1, float("inf"))
    )
    top_k: int | None = setting(None, "Add the K likeliest classes to each row.", int, "K", bounds=(1, 1000))
    probs: bool = setting(False, "Add every class's probability to each row.", bool)
    metrics_port: int | None = setting(None, "Serve Prometheus metrics here.", int, "PORT", bounds=(0, 65535))
    metrics_host: str = setting("127.0.0.1", "The address that serves them.", metavar="HOST")
    adapters: int | None = setting(
        None, "Adapter actors. By default one per GPU, or per 8 cores.", int, "N", bounds=(1, 4096)
    )
    gpu_share: float | None = setting(
        None, "The part of a GPU that each adapter actor reserves.", float, "SHARE", bounds=(0.01, 1)
    )
