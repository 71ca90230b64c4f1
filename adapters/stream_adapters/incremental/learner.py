"""What every class-incremental method does: number the classes that get labels, and answer among them."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from stream_adapters.class_list import ClassList, spread_out
from stream_adapters.labels import Label, Labels
from stream_adapters.learner import Answer, Images, Learner, Output, autograd
from stream_adapters.options import Options
from stream_adapters.parts.values import Values

TASK_FRAMES = 256  # After so many labels, a new class begins a new task by itself.


class ClassLearner[OptionsT: Options](Learner[OptionsT]):
    """A method supplies `build_parts`, `features`, `scores` and `learn_rows`.

    Its head has a row for each class that has had a label, in the order that they came. As in the papers,
    the head replaces the model's own, which answers only until two classes have a row.
    """

    uses_labels = adds_classes = checks_itself = True
    exportable = compiles = False
    needs = "labels, a linear last layer"
    learns_unlabelled: ClassVar[bool] = False
    """Whether frames without a label teach it anything."""

    @abstractmethod
    def build_parts(self) -> None: ...

    @abstractmethod
    def features(self, images: Tensor) -> Tensor:
        """[N, feature_size], for uint8 or [0, 1] images."""

    @abstractmethod
    def scores(self, features: Tensor) -> Tensor:
        """Logits [N, rows]."""

    @abstractmethod
    def learn_rows(self, images: Tensor, rows: Tensor) -> int:
        """Learn from images and their classes' rows, which may be new. Return the number of updates."""

    def end_task(self) -> None:
        """Called at a boundary, while `old` still counts the rows of the tasks before."""

    @property
    def class_names(self) -> list[str]:
        return self.classes.names

    @property
    def rows(self) -> int:
        return len(self.tasks["ids"])

    @property
    def old(self) -> int:
        """The rows that there were at the last boundary."""
        count: int = self.tasks["old"]
        return count

    def build(self) -> None:
        self.model = self.source
        self.classes = self.keep("classes", ClassList(self.source.class_names))
        self.tasks = self.keep("tasks", Values(self.source.device, ids=[], old=0, labels=0, ended=0))
        self.build_parts()

    def answer(self, images: Tensor) -> Answer:
        features, classes = self.features(images), len(self.class_names)
        if self.rows < 2:
            own = self.source.quick(images)
            return Answer(spread_out(own, range(own.shape[1]), classes), features=features)
        return Answer(self.logits(features), features=features)

    def logits(self, features: Tensor) -> Tensor:
        """[N, classes] for what `embed` gave, once two classes have had labels."""
        return spread_out(self.scores(features), self.tasks["ids"], len(self.class_names))

    def embed(self, images: Images) -> Tensor:
        with autograd(False):
            return self.features(self.accept(images))

    def glance(self, images: Images) -> Output:
        return self.predict(images)

    def update(self, images: Tensor, answer: Answer) -> int:
        return 0

    def study(self, images: Tensor, labels: list[Label]) -> int:
        return self.learn_rows(images, self.number(labels))

    def number(self, labels: list[Label]) -> Tensor:
        """Each label's row."""
        ids, tasks = self.classes.ids(labels), self.tasks
        if tasks["labels"] >= TASK_FRAMES and not set(ids) <= set(tasks["ids"]):
            self.boundary()
        rows = {index: row for row, index in enumerate(dict.fromkeys(tasks["ids"] + ids))}
        tasks.update(ids=list(rows), labels=tasks["labels"] + len(ids))
        return torch.tensor([rows[index] for index in ids], device=self.source.device)

    def boundary(self) -> None:
        if self.tasks["labels"]:
            with autograd(True):
                self.end_task()
            self.tasks.update(old=self.rows, labels=0, ended=self.tasks["ended"] + 1)

    @property
    def embedding_version(self) -> tuple[int, int]:
        return self.tasks["ended"], self.version

    def gauges(self) -> dict[str, float]:
        return {"taught_classes": float(self.rows)}

    def _read(self, labels: Labels | None, count: int) -> list[Label | None]:
        self.classes.check(known := super()._read(labels, count))
        return known

    def _with_features(self, images: Tensor) -> Answer:
        return self.answer(images)
