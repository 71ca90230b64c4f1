"""How a stream's answers compare with its labels, and with the frozen model's."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from stream_engine.monitoring.tallies import Mean


class ClassScores:
    def __init__(self) -> None:
        self.class_id: int | None = None
        """None until a class of this name has been taught."""
        self.answered = 0
        self.recall = Mean()
        self.false_alarms = Mean()
        """Over labelled frames of other classes: whether this one was answered."""


class Scores:
    """Takes entries of a `Ledger`."""

    def __init__(self, own_classes: int, flagged: Iterable[str]) -> None:
        self._own_classes = own_classes
        self.accuracy, self.agreement = Mean(), Mean()
        self.adapted, self.frozen = Mean(), Mean()
        """Accuracies on the same frames: the labelled ones that both models answered."""
        self.split = Mean()
        """Of those: whether exactly one of the two was right."""
        self.by_origin = {"base": Mean(), "new": Mean()}
        """Accuracies on frames of the model's own classes, and of those that were added."""
        self.classes = {name: ClassScores() for name in flagged}

    def count_answers(self, classes: NDArray[np.int64]) -> None:
        for scores in self.classes.values():
            scores.answered += int((classes == scores.class_id).sum())

    def count_labels(self, entries: NDArray[np.void]) -> None:
        if len(entries := entries[entries["label"] >= 0]):
            right, own = entries["class_id"] == entries["label"], entries["label"] < self._own_classes
            self.accuracy.add(right)
            self.by_origin["base"].add(right[own])
            self.by_origin["new"].add(right[~own])
            for scores in self.classes.values():
                said, was = entries["class_id"] == scores.class_id, entries["label"] == scores.class_id
                scores.recall.add(said[was])
                scores.false_alarms.add(said[~was])
            self._count_pairs(entries)

    def count_shadow(self, entries: NDArray[np.void]) -> None:
        self.agreement.add(entries["adapted"] == entries["frozen"])
        self._count_pairs(entries)

    def _count_pairs(self, entries: NDArray[np.void]) -> None:
        both = entries[(entries["label"] >= 0) & (entries["frozen"] >= 0)]
        self.adapted.add(adapted := both["adapted"] == both["label"])
        self.frozen.add(frozen := both["frozen"] == both["label"])
        self.split.add(adapted != frozen)
