"""One learner through all the tasks. Accuracies are percentages."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stream_adapters import Learner
from stream_adapters.gallery import CHUNK
from stream_adapters.incremental.closed_form import ClosedFormLearner
from stream_engine.bench.classes.data import Deal, Labelled


@dataclass(frozen=True)
class Scores:
    matrix: list[list[float]]
    """After each task, the accuracy on each task so far. Joint training has only the last row."""
    sizes: list[int]
    """The test images of each task."""
    seconds: float

    def figures(self) -> dict[str, float | None]:
        """The first task's classes are the base. Forgetting counts the end, so it is at least 0."""
        steps, end = [self._mean(row) for row in self.matrix], self.matrix[-1]
        base, new = end[0], self._mean(end, 1) if len(end) > 1 else None
        falls = [
            max(row[task] for row in self.matrix if task < len(row)) - end[task]
            for task in range(len(end) - 1)
        ]
        stepwise = len(steps) > 1
        return {
            "last": steps[-1],
            "average": sum(steps) / len(steps) if stepwise else None,
            "forgetting": sum(falls) / len(falls) if stepwise else None,
            "drop": steps[0] - steps[-1] if stepwise else None,
            "base": base,
            "new": new,
            "harmonic": None if new is None else 2 * base * new / max(base + new, 1e-9),
        }

    def _mean(self, row: list[float], first: int = 0) -> float:
        sizes = self.sizes[first : len(row)]
        return sum(value * size for value, size in zip(row[first:], sizes, strict=True)) / sum(sizes)


@dataclass(frozen=True)
class Course:
    """`features` are those of all the images, for a learner whose features never change."""

    learner: Learner[Any]
    data: Labelled
    deal: Deal
    passes: int
    batch_size: int
    advance: Callable[[int], None]
    features: Tensor | None

    def run(self, *, joint: bool, knows_base: bool) -> Scores:
        started, rng, deal, matrix = time.perf_counter(), random.Random(self.learner.seed), self.deal, []
        for number, rows in enumerate([torch.cat(deal.train)] if joint else deal.train):
            if number or not knows_base:
                self._learn(rows, rng)
            matrix.append(list(map(self._accuracy, deal.test if joint else deal.test[: number + 1])))
        return Scores(matrix, list(map(len, deal.test)), time.perf_counter() - started)

    def _learn(self, rows: Tensor, rng: random.Random) -> None:
        learner, data, spare = self.learner, self.data, self.deal.unlabelled
        method = getattr(learner, "learner", learner)
        for _ in range(1 if isinstance(method, ClosedFormLearner) else self.passes):
            for part in rows[rng.sample(range(len(rows)), len(rows))].split(self.batch_size):
                if len(spare) and getattr(method, "learns_unlabelled", False):
                    learner.step(data.images[spare[rng.choices(range(len(spare)), k=len(part))]])
                if self.features is not None and isinstance(learner, ClosedFormLearner):
                    learner.teach_features(self.features[part], data.labels(part))
                else:
                    learner.teach(data.images[part], data.labels(part))
                self.advance(len(part))
        learner.boundary()

    def _accuracy(self, rows: Tensor) -> float:
        learner = self.learner
        if self.features is not None and isinstance(learner, ClosedFormLearner):
            logits = [learner.logits(self.features[part]) for part in rows.split(CHUNK)]
        else:
            logits = [learner.predict(self.data.images[part]).logits for part in rows.split(CHUNK)]
        if not (joined := torch.cat(logits)).isfinite().all():
            raise FloatingPointError("the answers are no longer finite; try a lower learning rate")
        names, answers = learner.class_names, joined.argmax(1).tolist()
        right = [
            names[answer] == label for answer, label in zip(answers, self.data.labels(rows), strict=True)
        ]
        return 100 * sum(right) / len(right)
