"""From settings to the runs of a class-incremental benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from stream_adapters.device import pick_device
from stream_adapters.gallery import embed_all
from stream_adapters.incremental.closed_form import ClosedFormLearner
from stream_adapters.models.classifier import Classifier
from stream_adapters.training.models import FEW_SHOT, train
from stream_adapters.training.stage import BaseStage, Recipe
from stream_engine.bench.classes.data import Deal, Labelled, read_labelled
from stream_engine.bench.classes.protocol import Course, Scores
from stream_engine.bench.plan import Run, labelled_methods, parse_methods, run_key, setup_of
from stream_engine.bench.settings import FOR_STREAMS, BenchSettings
from stream_engine.errors import UsageError
from stream_engine.runtime.model import feed_options, load_classifier

MEANS, JOINT, TRAINED_MEANS = "simplecil", "joint", "trained-means"
STAND_FOR = {JOINT: "finetune", TRAINED_MEANS: MEANS}
DEFAULT_METHODS = ("slda", "ranpac")


@dataclass(frozen=True)
class ClassPlan:
    settings: BenchSettings
    model: Classifier
    data: Labelled
    deals: dict[int, Deal]
    passes: int
    batch_size: int
    runs: list[Run]
    _stages: dict[int, dict[str, Any]] = field(default_factory=dict)

    @property
    def frames(self) -> int:
        """Those that one run learns from, at most."""
        return self.passes * sum(map(len, self.deals[self.settings.seed].train))

    def perform(self, run: Run, advance: Callable[[int], None]) -> Scores:
        name, deal, model = run.label.partition(" ")[0], self.deals[run.seed], self.model
        if staged := name in FEW_SHOT or name == TRAINED_MEANS:
            classes, ids = self.data.ids[deal.train[0]].unique(return_inverse=True)
            names = [self.data.names[index] for index in classes.tolist()]
            recipe, cache = Recipe(epochs=self.passes, seed=run.seed), self._stages.setdefault(run.seed, {})
            images = self.data.images[deal.train[0]]
            model = train(BaseStage(model, images, ids, names, recipe, advance, cache), run.method.name)
        learner = run.method.learner(model, run.seed)
        features = self._features[:, : learner.feature_size] if _fixed(run) and not staged else None
        course = Course(learner, self.data, deal, self.passes, self.batch_size, advance, features)
        return course.run(joint=name == JOINT, knows_base=staged)

    @cached_property
    def _features(self) -> Tensor:
        """Made once for all runs: features with fewer earlier stages are the start of those with more."""
        learners = (run.method.learner(self.model, run.seed) for run in self.runs if _fixed(run))
        return embed_all(max(learners, key=lambda learner: learner.feature_size), self.data.images)


def _fixed(run: Run) -> bool:
    kind = run.method.kind
    return issubclass(kind, ClosedFormLearner) and kind.fixed_features and not run.method.guard


def make_class_plan(source: str, methods: Sequence[str], settings: BenchSettings) -> ClassPlan:
    settings.refuse((*FOR_STREAMS, "tasks", "transfer"), "with --increments")
    if settings.shots and not settings.base_classes:
        raise UsageError("--shots is for the classes after a base. Add --base-classes N.")
    asked = parse_methods(methods or DEFAULT_METHODS, STAND_FOR)
    given = {name for name, _ in asked}
    baselines = [MEANS, *[TRAINED_MEANS] * bool(given & FEW_SHOT.keys()), *[JOINT] * (JOINT not in given)]
    model = load_classifier(settings)
    model.card = replace(model.card, parts={})  # the classes of an earlier base stage are not this data's
    everything = [*((name, dict[str, str]()) for name in baselines), *asked]
    contenders = labelled_methods(model, everything, settings.guard, STAND_FOR)
    if idle := [label for label, method in contenders.items() if not method.kind.adds_classes]:
        raise UsageError(f"{idle[0]} learns no new classes. Choose one that does, such as slda or replay.")
    feed = feed_options(model, False, settings)
    data, passes = read_labelled(source, feed.fit, settings), settings.passes or 1
    deals = {seed: data.deal(settings, seed) for seed in range(settings.seed, settings.seed + settings.seeds)}
    split = settings.increments, settings.base_classes, settings.shots, settings.labelled
    setup = *setup_of(model, feed.batch_size, settings), data.fingerprint, split, passes
    runs = [
        Run(run_key(setup, method, label.partition(" ")[0], seed), 0, label, method, seed)
        for label, method in contenders.items()
        for seed in deals
    ]
    model = model.on(pick_device(settings.device))
    return ClassPlan(settings, model, data, deals, passes, feed.batch_size, runs)
