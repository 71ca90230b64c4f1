"""The table and the files of a class-incremental benchmark."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stream_engine.bench.classes.plan import MEANS, TRAINED_MEANS, ClassPlan
from stream_engine.bench.classes.protocol import Scores
from stream_engine.bench.plan import Run
from stream_engine.bench.report import grid_cell, render, write_files
from stream_engine.bench.scores import Row
from stream_engine.bench.store import Store
from stream_engine.bench.tables import Cell, common_notes, shown, verdict
from stream_engine.bench.tasks.report import MethodRows

ACCURACIES = ("last", "average", "base", "new", "harmonic")
FALLS = ("forgetting", "drop")


@dataclass(frozen=True)
class ClassResults(MethodRows):
    plan: ClassPlan
    scores: Mapping[Run, Scores]
    failures: list[str]

    @property
    def title(self) -> str:
        return self.plan.data.name

    @property
    def rows(self) -> list[Row]:
        return [
            {"method": run.label, "seed": run.seed} | found.figures() | asdict(found)
            for run in self.plan.runs
            if (found := self.scores.get(run))
        ]

    def table(self) -> tuple[list[str], list[list[Cell]]]:
        """Accuracies are marked where they differ from those of frozen class means."""
        rows = []
        for method in self.methods:
            cells = [Cell(method)]
            for score in ACCURACIES:
                own, means = self.spread(method, score), self.spread(MEANS, score)
                loss = means.mean - own.mean if own and means else None
                cells.append(Cell(shown(own, ".1f", with_spread=score == "last"), verdict(loss)))
            rows.append([*cells, *(Cell(shown(self.spread(method, fall), ".1f", False)) for fall in FALLS)])
        return ["method", *(f"{score} %" for score in ACCURACIES), *FALLS], rows

    def notes(self) -> list[str]:
        plan, deal = self.plan, self.plan.deals[self.plan.settings.seed]
        said = [
            f"{len(plan.data.names)} classes come in {len(deal.train)} tasks, in a seeded order, "
            f"with {sum(map(len, deal.train)):,} labelled images in all and {sum(map(len, deal.test)):,} to "
            f"test on. "
            f"Gradients pass over them {'once' if plan.passes == 1 else f'{plan.passes} times'}.",
            f"{MEANS} is class means on the frozen model, and joint is finetune on all tasks at once.",
        ]
        if TRAINED_MEANS in self.methods:
            said.append(f"{TRAINED_MEANS} is class means after the few-shot methods' common base stage.")
        return said + common_notes(plan.settings)

    def write(self, store: Store) -> Path:
        page = render(
            "classes/report.html.j2",
            model=Path(str(self.plan.settings.model)).name,
            source=self.title,
            results=self,
            matrices={method: self._cells(method) for method in self.methods},
        )
        return write_files(store, self.rows, self.notes(), self.failures, page)

    def _cells(self, method: str) -> list[list[dict[str, Any]]]:
        def matrix(label: str) -> list[list[float]]:
            seeds = [row["matrix"] for row in self.rows if row["method"] == label]
            return [
                [sum(cell) / len(cell) for cell in zip(*step, strict=True)]
                for step in zip(*seeds, strict=True)
            ]

        own = matrix(method)
        means = (matrix(MEANS) or own)[-len(own) :]
        return [
            [grid_cell(f"{value:.1f}", base - value) for value, base in zip(*pair, strict=True)]
            for pair in zip(own, means, strict=True)
        ]
