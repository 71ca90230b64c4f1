"""Labelled images, and their deal into tasks."""

import random
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from stream_engine.bench.settings import BenchSettings
from stream_engine.bench.tasks.data import read_objects
from stream_engine.errors import UsageError
from stream_engine.examples import read_examples
from stream_sources.images import Fit
from stream_sources.readers.columns import Columns


@dataclass(frozen=True)
class Deal:
    """Rows of the images, for one seed."""

    train: list[Tensor]
    test: list[Tensor]
    unlabelled: Tensor


@dataclass(frozen=True)
class Labelled:
    name: str
    images: Tensor
    ids: Tensor
    is_test: Tensor
    names: list[str]

    @property
    def fingerprint(self) -> int:
        described = ascii((self.ids.tolist(), self.is_test.tolist(), self.names)).encode()
        return zlib.crc32(self.images.permute(0, 2, 3, 1).contiguous().numpy().data, zlib.crc32(described))

    def labels(self, rows: Tensor) -> list[str]:
        return [self.names[index] for index in self.ids[rows].tolist()]

    def deal(self, settings: BenchSettings, seed: int) -> Deal:
        """The seed orders the classes, and picks the images that have labels."""
        assert settings.increments is not None
        rng, base = random.Random(seed), settings.base_classes or 0
        order = torch.tensor(rng.sample(range(len(self.names)), len(self.names)))
        tasks = [order[:base]] * bool(base) + list(order[base:].tensor_split(settings.increments))
        if len(tasks[0]) < 2 or not len(tasks[-1]):
            raise UsageError(
                f"{self.name} has {len(order)} classes, too few for these tasks: the first needs two, and "
                "each other one. Lower --increments or --base-classes."
            )
        train, spare = [], list[int]()
        for number, classes in enumerate(tasks):
            most, rows = settings.shots if number and settings.shots else settings.labelled, []
            for index in classes:
                members = ((self.ids == index) & ~self.is_test).nonzero()[:, 0].tolist()
                rng.shuffle(members)
                rows += members[:most]
                spare += members[most:] if most else []
            train.append(torch.tensor(rows))
        test = [(torch.isin(self.ids, classes) & self.is_test).nonzero()[:, 0] for classes in tasks]
        return Deal(train, test, torch.tensor(spare, dtype=torch.int64))


def read_labelled(source: str, fit: Fit, settings: BenchSettings) -> Labelled:
    """Without --test, the source is split as for --tasks."""
    columns, name = Columns(settings.image_column, settings.label_column), Path(source).absolute().name
    if settings.test is None:
        objects = read_objects(source, fit, columns)
        images, is_test = objects.images, objects.is_query
        labels = [objects.names[index] for index in objects.ids.tolist()]
    else:
        train, test = (read_examples(given, fit, columns) for given in (source, settings.test))
        images, labels = torch.cat([train.images, test.images]), train.names + test.names
        is_test = torch.arange(len(labels)) >= len(train.names)
    sides = set(zip(labels, is_test.tolist(), strict=True))
    names = sorted({label for label, tested in sides if not tested})[: settings.max_classes]
    if untested := [label for label in names if (label, True) not in sides]:
        raise UsageError(
            f"{len(untested)} classes of {name} have no test image, such as {untested[0]!r}. "
            "Every class needs images to learn from and to test on, under one name."
        )
    numbers = {label: number for number, label in enumerate(names)}
    ids = torch.tensor([numbers.get(label, -1) for label in labels])
    return Labelled(name, images[ids >= 0], ids[ids >= 0], is_test[ids >= 0], names)
