"""The table and the files of a class-incremental benchmark."""

from stream_engine.bench.classes.plan import MEANS, TRAINED_MEANS, ClassPlan
from stream_engine.bench.stepwise import StepwiseResults
from stream_engine.bench.tables import Cell, common_notes, shown

ACCURACIES = ("last", "average", "base", "new", "harmonic")
FALLS = ("forgetting", "drop")


class ClassResults(StepwiseResults):
    plan: ClassPlan
    template, baseline = "classes/report.html.j2", MEANS

    @property
    def title(self) -> str:
        return self.plan.data.name

    def table(self) -> tuple[list[str], list[list[Cell]]]:
        """Accuracies are marked where they differ from those of frozen class means."""
        rows = []
        for method in self.methods:
            cells = [Cell(method), *(self.accuracy(method, score, score == "last") for score in ACCURACIES)]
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
