"""One learner through all the tasks. Accuracies are percentages."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stream_adapters import Learner
from stream_adapters.device import wait_for
from stream_adapters.gallery import embed_all
from stream_adapters.parts.neighbours import cosines, vote, whitened
from stream_engine.bench.tasks.data import Objects


@dataclass(frozen=True)
class Scores:
    matrix: list[list[float]]
    """After each task, the accuracy on every task's queries, against the whole gallery."""
    whitened: float
    """The final accuracy once the features are whitened on the gallery, which takes no gradient."""
    transfer: float | None
    frames_per_second: float

    @property
    def accuracy(self) -> float:
        return sum(self.matrix[-1]) / len(self.matrix)

    @property
    def forgetting(self) -> float:
        """The mean fall of all tasks but the last from their best. The end counts, so it is at least 0."""
        falls = [max(history) - history[-1] for history in zip(*self.matrix, strict=True)][:-1]
        return sum(falls) / max(1, len(falls))

    def figures(self) -> dict[str, float]:
        return {"accuracy": self.accuracy, "forgetting": self.forgetting}


def recognised(features: Tensor, objects: Objects, whiten: bool = False) -> Tensor:
    """By image: 100 for a query that the gallery's votes name rightly, 0 for another, and NaN elsewhere."""
    ids, is_query = objects.ids.to(features.device), objects.is_query.to(features.device)
    features = whitened(features, features[~is_query]) if whiten else features
    keys = features[~is_query]
    votes = torch.cat([vote(cosines(part, keys), ids[~is_query]) for part in features.split(1024)])
    return (100.0 * (votes == ids)).where(is_query, torch.nan).cpu()


def run_tasks(
    learner: Learner[Any],
    objects: Objects,
    tasks: Mapping[str, Tensor],
    *,
    passes: int,
    batch_size: int,
    transfer: Objects | None = None,
    advance: Callable[[int], None] = lambda frames: None,
) -> Scores:
    """Stream each task's gallery images in order, so many times, then end the task and score all of them."""
    matrix, seconds, embedded, features = [], 0.0, None, torch.empty(0)
    for member in tasks.values():
        started = time.perf_counter()
        for rows in (member & ~objects.is_query).nonzero()[:, 0].repeat(passes).split(batch_size):
            learner.step(objects.images[rows], [f"object {number}" for number in objects.ids[rows].tolist()])
            advance(len(rows))
        learner.boundary()
        wait_for(learner.source.device)
        seconds += time.perf_counter() - started
        if embedded != learner.embedding_version:
            embedded, features = learner.embedding_version, embed_all(learner, objects.images)
        if not features.isfinite().all():
            raise FloatingPointError("the features are no longer finite; try a lower learning rate")
        right = recognised(features, objects)
        matrix.append([right[task].nanmean().item() for task in tasks.values()])
    right = recognised(features, objects, whiten=True)
    return Scores(
        matrix,
        sum(right[task].nanmean().item() for task in tasks.values()) / len(tasks),
        None
        if transfer is None
        else recognised(embed_all(learner, transfer.images), transfer).nanmean().item(),
        learner.frames / seconds,
    )
