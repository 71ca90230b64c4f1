"""The settings of a benchmark. Imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from stream_engine.errors import UsageError
from stream_engine.settings import ModelSettings, setting, words

_ORDERS = ("shifts", "domain_column", "domain_order", "label_order", "frames_per_domain", "max_frames")
FOR_STREAMS = (*_ORDERS, "clock", "workers", "ray")
FOR_CLASSES = ("test", "base_classes", "shots", "labelled", "max_classes")


class Clock(NamedTuple):
    """How fast frames come: in frames a second, or as a multiple of the frozen model's own rate."""

    rate: float
    per_second: bool

    def __str__(self) -> str:
        return (
            f"{self.rate:g} frames a second"
            if self.per_second
            else f"{self.rate:g} times the frozen model's rate"
        )


def clock(text: str) -> Clock:
    number = text.strip().lower().removesuffix("fps")
    if not 0 < float(number) < inf:
        raise ValueError(text)
    return Clock(float(number), number != text.strip().lower())


@dataclass(frozen=True, kw_only=True)
class BenchSettings(ModelSettings):
    shifts: Sequence[str] | None = setting(
        None, "Domains in turn, such as clean,fog,snow:3. By default all at severity 5.", words, "LIST"
    )
    domain_column: str | None = setting(None, "The Arrow column of natural domains.", metavar="NAME")
    domain_order: Sequence[str] | None = setting(
        None, "continual (default), reset, gradual, mixed, recurring[:3].", words, "LIST"
    )
    label_order: Sequence[str] | None = setting(
        None,
        "shuffled and dirichlet[:0.1] (default), runs[:5], sorted, dominant[:0.9], events[:0.05], recorded.",
        words,
        "LIST",
    )
    frames_per_domain: int | None = setting(
        None, "Frames of each visit to a domain.", int, "N", bounds=(1, inf)
    )
    max_frames: int | None = setting(None, "Cut each stream after so many.", int, "N", bounds=(1, inf))
    tasks: int | None = setting(
        None,
        "Score embeddings instead: learn the source's objects in so many tasks.",
        int,
        "N",
        bounds=(1, 100),
    )
    passes: int | None = setting(
        None, "With --tasks or --increments: times that each task is streamed.", int, "N", bounds=(1, inf)
    )
    transfer: str | None = setting(
        None, "With --tasks: other objects to score on at the end.", metavar="SOURCE"
    )
    increments: int | None = setting(
        None, "Score new classes instead: learn the source's in so many tasks.", int, "N", bounds=(1, 1000)
    )
    test: str | None = setting(None, "With --increments: the images to score on.", metavar="SOURCE")
    base_classes: int | None = setting(
        None, "With --increments: classes of a first task before them.", int, "N", bounds=(2, inf)
    )
    shots: int | None = setting(
        None, "With --base-classes: labelled images of each later class.", int, "N", bounds=(1, inf)
    )
    labelled: int | None = setting(
        None,
        "With --increments: labels for each class. Other images come without.",
        int,
        "N",
        bounds=(1, inf),
    )
    max_classes: int | None = setting(
        None, "With --increments: use only so many classes, by name.", int, "N", bounds=(2, inf)
    )
    guard: bool = setting(False, "Guard every method, as `run` does. For one: tent,guard=true.", bool)
    seeds: int = setting(1, "Repeat everything with so many seeds.", int, "N", bounds=(1, 1000))
    seed: int = setting(0, "The first of them.", int, "N", bounds=(0, inf))
    clock: Clock | None = setting(
        None, "Do not wait for learning: 25fps, or 0.5 for half the frozen model's rate.", clock, "RATE"
    )
    workers: int | None = setting(
        None, "Runs at once. By default one per GPU, or per core and 4 GiB.", int, "N", bounds=(1, 4096)
    )

    def refuse(self, names: Sequence[str], where: str) -> None:
        """Stop at any of these settings that was given."""
        for name in names:
            if (value := getattr(self, name)) is not None and not isinstance(value, bool):
                raise UsageError(f"--{name.replace('_', '-')} does not apply {where}. Leave it out.")
