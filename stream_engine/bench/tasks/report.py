"""The table, the matrices and the files of a benchmark in tasks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stream_engine.bench.plan import BASELINE, Run
from stream_engine.bench.report import grid_cell, render, write_files
from stream_engine.bench.scores import Row, Spread, spread_of
from stream_engine.bench.store import Store
from stream_engine.bench.tables import Cell, common_notes, shown, verdict
from stream_engine.bench.tasks.plan import TaskPlan
from stream_engine.bench.tasks.protocol import Scores


class MethodRows(ABC):
    """Results with a row for each method and seed."""

    @property
    @abstractmethod
    def rows(self) -> list[Row]: ...

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(row["method"] for row in self.rows))

    def spread(self, method: str, score: str) -> Spread | None:
        return spread_of(row[score] for row in self.rows if row["method"] == method)


@dataclass(frozen=True)
class TaskResults(MethodRows):
    plan: TaskPlan
    scores: Mapping[Run, Scores]
    failures: list[str]

    @property
    def title(self) -> str:
        return self.plan.objects.name

    @property
    def rows(self) -> list[Row]:
        return [
            {
                "method": run.label,
                "seed": run.seed,
                "accuracy": found.accuracy,
                "forgetting": found.forgetting,
            }
            | asdict(found)
            for run in self.plan.runs
            if (found := self.scores.get(run))
        ]

    def table(self) -> tuple[list[str], list[list[Cell]]]:
        """Accuracies are marked where they differ from the frozen model's in the same column."""
        columns = {"accuracy %": "accuracy", "forgetting": "forgetting", "whitened %": "whitened"}
        columns |= {"transfer %": "transfer"} if self.plan.transfer else {}
        rows = []
        for method in self.methods:
            cells = [Cell(method)]
            for score in columns.values():
                own, frozen = self.spread(method, score), self.spread(BASELINE, score)
                loss = frozen.mean - own.mean if own and frozen and score != "forgetting" else None
                cells.append(Cell(shown(own, ".1f"), verdict(loss)))
            rows.append([*cells, Cell(shown(self.spread(method, "frames_per_second"), ",.0f", False))])
        return ["method", *columns, "per s"], rows

    def notes(self) -> list[str]:
        plan, queries = self.plan, int(self.plan.objects.is_query.sum())
        return [
            f"{queries:,} queries of {len(plan.objects.ids.unique())} objects are named by their 100 nearest "
            f"among {len(plan.objects.ids) - queries:,} gallery images, which the learners saw in order, "
            f"{'once' if plan.passes == 1 else f'{plan.passes} times'} a task.",
            "Whitened is the same score after whitening the features on the gallery; the frozen model's is "
            "what can be had with no gradient.",
            *(
                [f"Transfer is the same score on {plan.transfer.name}, never learned."]
                if plan.transfer
                else []
            ),
            *common_notes(plan.settings),
        ]

    def write(self, store: Store) -> Path:
        page = render(
            "tasks/report.html.j2",
            model=Path(str(self.plan.settings.model)).name,
            source=self.title,
            results=self,
            matrices={method: self._cells(method) for method in self.methods},
        )
        return write_files(store, self.rows, self.notes(), self.failures, page)

    def _cells(self, method: str) -> list[list[dict[str, Any]]]:
        def matrix(label: str) -> Any:
            return np.mean([row["matrix"] for row in self.rows if row["method"] == label], 0)

        own = matrix(method)
        frozen = matrix(BASELINE) if BASELINE in self.methods else own
        return [
            [grid_cell(f"{value:.1f}", base - value) for value, base in zip(*pair, strict=True)]
            for pair in zip(own, frozen, strict=True)
        ]
