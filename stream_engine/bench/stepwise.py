"""What the results of the protocols in tasks share: a row for each run, and a matrix for each method."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

from stream_engine.bench.plan import Run
from stream_engine.bench.report import grid_cell, render, write_files
from stream_engine.bench.scores import Row, Spread, spread_of
from stream_engine.bench.store import Store
from stream_engine.bench.tables import Cell, shown, verdict


@dataclass(frozen=True)
class StepwiseResults(ABC):
    plan: Any
    scores: Mapping[Run, Any]
    """Each has a `matrix` and `figures()`."""
    failures: list[str]

    template: ClassVar[str]
    baseline: ClassVar[str]

    @property
    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def notes(self) -> list[str]: ...

    @property
    def rows(self) -> list[Row]:
        return [
            {"method": run.label, "seed": run.seed} | found.figures() | asdict(found)
            for run in self.plan.runs
            if (found := self.scores.get(run))
        ]

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(row["method"] for row in self.rows))

    def spread(self, method: str, score: str) -> Spread | None:
        return spread_of(row[score] for row in self.rows if row["method"] == method)

    def accuracy(self, method: str, score: str, with_spread: bool = True) -> Cell:
        """Marked where it differs from the baseline's."""
        own, base = self.spread(method, score), self.spread(self.baseline, score)
        return Cell(shown(own, ".1f", with_spread), verdict(base.mean - own.mean if own and base else None))

    def write(self, store: Store) -> Path:
        page = render(
            self.template,
            model=Path(str(self.plan.settings.model)).name,
            source=self.title,
            results=self,
            matrices={method: self._cells(method) for method in self.methods},
        )
        return write_files(store, self.rows, self.notes(), self.failures, page)

    def _cells(self, method: str) -> list[list[dict[str, Any]]]:
        own = self._matrix(method)
        baseline = (self._matrix(self.baseline) or own)[-len(own) :]
        return [
            [grid_cell(f"{value:.1f}", base - value) for value, base in zip(*pair, strict=True)]
            for pair in zip(own, baseline, strict=True)
        ]

    def _matrix(self, method: str) -> list[list[float]]:
        """The mean over the seeds."""
        steps = zip(*(row["matrix"] for row in self.rows if row["method"] == method), strict=True)
        return [[sum(cell) / len(cell) for cell in zip(*step, strict=True)] for step in steps]
