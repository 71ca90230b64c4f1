"""From settings to the runs of a benchmark in tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from stream_adapters.device import pick_device
from stream_adapters.models.classifier import Classifier
from stream_engine.bench.plan import BASELINE, Run, labelled_methods, parse_methods, run_key, setup_of
from stream_engine.bench.settings import FOR_CLASSES, FOR_STREAMS, BenchSettings
from stream_engine.bench.tasks.data import Objects, read_objects
from stream_engine.bench.tasks.protocol import Scores, run_tasks
from stream_engine.runtime.model import feed_options, load_classifier
from stream_sources.readers.columns import Columns

DEFAULT_METHOD = "vinil"


@dataclass(frozen=True)
class TaskPlan:
    settings: BenchSettings
    model: Classifier
    objects: Objects
    tasks: dict[str, Tensor]
    transfer: Objects | None
    passes: int
    batch_size: int
    runs: list[Run]

    @property
    def frames(self) -> int:
        """Those that one run learns from."""
        return self.passes * int((~self.objects.is_query).sum())

    def perform(self, run: Run, advance: Callable[[int], None]) -> Scores:
        return run_tasks(
            run.method.learner(self.model, run.seed),
            self.objects,
            self.tasks,
            passes=self.passes,
            batch_size=self.batch_size,
            transfer=self.transfer,
            advance=advance,
        )


def make_task_plan(source: str, methods: Sequence[str], settings: BenchSettings) -> TaskPlan:
    assert settings.tasks is not None
    settings.refuse((*FOR_STREAMS, *FOR_CLASSES), "with --tasks")
    asked = parse_methods(methods or [DEFAULT_METHOD])
    model = load_classifier(settings)
    contenders = labelled_methods(model, [(BASELINE, {}), *asked], settings.guard)
    feed = feed_options(model, False, settings)
    objects = read_objects(source, feed.fit, Columns(settings.image_column, settings.label_column))
    tasks, passes = objects.tasks(settings.tasks), settings.passes or 1
    transfer = None if settings.transfer is None else read_objects(settings.transfer, feed.fit, Columns())
    data = objects.fingerprint, transfer and transfer.fingerprint, settings.tasks, passes
    setup = *setup_of(model, feed.batch_size, settings), *data
    runs = [
        Run(run_key(setup, method, seed), 0, label, method, seed)
        for label, method in contenders.items()
        for seed in range(settings.seed, settings.seed + settings.seeds)
    ]
    model = model.on(pick_device(settings.device))
    return TaskPlan(settings, model, objects, tasks, transfer, passes, feed.batch_size, runs)
