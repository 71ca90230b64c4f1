"""How a stream's answers compare with its labels, and with the frozen model's."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from stream_engine.monitoring.tallies import Mean


class ClassScores:
    def __init__(self) -> None:
        self.answered = 0
        self.recall = Mean()
        self.false_alarms = Mean()
        """Over labelled frames of other classes: whether this one was answered."""


class Scores:
    """Takes entries of a `Ledger`."""

    def __init__(self, flagged: Iterable[int]) -> None:
        self.accuracy, self.agreement = Mean(), Mean()
        self.adapted, self.frozen = Mean(), Mean()
        """Accuracies on the same frames: the labelled ones that both models answered."""
        self.classes = {class_id: ClassScores() for class_id in flagged}

    def count_answers(self, classes: NDArray[np.int64]) -> None:
        for class_id, scores in self.classes.items():
            scores.answered += int((classes == class_id).sum())

    def count_labels(self, entries: NDArray[np.void]) -> None:
        if len(entries := entries[entries["label"] >= 0]):
            self.accuracy.add(entries["class_id"] == entries["label"])
            for class_id, scores in self.classes.items():
                said, was = entries["class_id"] == class_id, entries["label"] == class_id
                scores.recall.add(said[was])
                scores.false_alarms.add(said[~was])
            self._count_pairs(entries)

    def count_shadow(self, entries: NDArray[np.void]) -> None:
        self.agreement.add(entries["adapted"] == entries["frozen"])
        self._count_pairs(entries)

    def _count_pairs(self, entries: NDArray[np.void]) -> None:
        both = entries[(entries["label"] >= 0) & (entries["frozen"] >= 0)]
        self.adapted.add(both["adapted"] == both["label"])
        self.frozen.add(both["frozen"] == both["label"])
