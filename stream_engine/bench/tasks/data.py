"""A labelled set of objects, split into a gallery and queries, and cut into tasks."""

import zlib
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stream_engine.errors import UsageError
from stream_engine.examples import list_frames, read_examples
from stream_sources import open_source
from stream_sources.images import Fit
from stream_sources.readers.arrow import ArrowFile
from stream_sources.readers.columns import Columns

IS_QUERY = {"gallery": False, "train": False, "query": True, "test": True}


@dataclass(frozen=True)
class Objects:
    """By image, in the source's order. The learner sees the gallery's images and never the queries."""

    name: str
    images: Tensor
    ids: Tensor
    is_query: Tensor
    names: list[str]
    """By id."""
    groups: list[str]
    """What tasks are made of: each image's category if it has one, or else its object."""

    @property
    def fingerprint(self) -> int:
        described = ascii((self.ids.tolist(), self.is_query.tolist(), self.groups)).encode()
        return zlib.crc32(self.images.permute(0, 2, 3, 1).contiguous().numpy().data, zlib.crc32(described))

    def tasks(self, count: int) -> dict[str, Tensor]:
        """Each task's title and which images belong to it. Groups are dealt out in order of appearance."""
        groups = list(dict.fromkeys(self.groups))
        if count > len(groups):
            raise UsageError(
                f"{self.name} has {len(groups)} categories or objects, too few for {count} tasks."
            )
        tasks = {}
        for number, part in enumerate(np.array_split(groups, count), 1):
            title = f"{number}: " + (", ".join(part) if len(part) < 3 else f"{part[0]} to {part[-1]}")
            tasks[title] = member = torch.from_numpy(np.isin(self.groups, part))
            if len(self.is_query[member].unique()) < 2:
                raise UsageError(f"Task {title} needs both gallery images and queries. Use fewer tasks.")
        return tasks


def read_objects(given: str, fit: Fit, columns: Columns) -> Objects:
    """Without a `split` column, the first half of each object's images is its gallery."""
    examples, name = read_examples(given, fit, columns), Path(given).absolute().name
    totals, seen = Counter(examples.names), Counter[str]()
    if len(totals) < 2 or max(totals.values()) < 2:
        raise UsageError(
            f"{name} must show several objects, several times each. Label them, or give each a folder."
        )

    def column(title: str) -> list[str] | None:
        source = open_source(given, columns)
        if not (isinstance(source, ArrowFile) and title in source.schema.names):
            return None
        frames = list_frames(open_source(given, replace(columns, domain=title)))
        return [str(frames[row].domain) for row in examples.rows]

    if splits := column("split"):
        if strange := {split.lower() for split in splits} - IS_QUERY.keys():
            raise UsageError(f"The split column of {name} holds {min(strange)!r}. Use {', '.join(IS_QUERY)}.")
        is_query = [IS_QUERY[split.lower()] for split in splits]
    else:
        is_query = []
        for label in examples.names:
            is_query.append(2 * seen[label] >= totals[label])
            seen[label] += 1
    if len(set(is_query)) < 2:
        raise UsageError(f"The split column of {name} must mark both gallery images and queries.")
    numbers = {label: number for number, label in enumerate(totals)}
    ids = torch.tensor([numbers[label] for label in examples.names])
    groups = column("category") or [label.partition("/")[0] for label in examples.names]
    return Objects(name, examples.images, ids, torch.tensor(is_query), list(totals), groups)
