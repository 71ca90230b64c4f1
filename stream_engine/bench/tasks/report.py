"""The table, the matrices and the files of a benchmark in tasks."""

from stream_engine.bench.plan import BASELINE
from stream_engine.bench.stepwise import StepwiseResults
from stream_engine.bench.tables import Cell, common_notes, shown
from stream_engine.bench.tasks.plan import TaskPlan


class TaskResults(StepwiseResults):
    plan: TaskPlan
    template, baseline = "tasks/report.html.j2", BASELINE

    @property
    def title(self) -> str:
        return self.plan.objects.name

    def table(self) -> tuple[list[str], list[list[Cell]]]:
        """Accuracies are marked where they differ from the frozen model's in the same column."""
        columns = {"accuracy %": "accuracy", "forgetting": "forgetting", "whitened %": "whitened"}
        columns |= {"transfer %": "transfer"} if self.plan.transfer else {}
        rows = []
        for method in self.methods:
            cells = [Cell(method)]
            for score in columns.values():
                cell = self.accuracy(method, score)
                cells.append(Cell(cell.text) if score == "forgetting" else cell)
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
