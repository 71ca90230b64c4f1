"""Everything about a run that can be checked before anything starts."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from stream_adapters import find_method
from stream_adapters.errors import nearest
from stream_adapters.models.classifier import Classifier
from stream_adapters.monitor import DEFAULT_SHADOW
from stream_adapters.options import resolve
from stream_adapters.registry import Method
from stream_engine.errors import UsageError
from stream_engine.examples import Examples, read_examples
from stream_engine.output.webhook import check_address
from stream_engine.runtime.messages import Plan
from stream_engine.runtime.model import feed_options, load_classifier, weights_digest
from stream_engine.runtime.request import Request, listed, named_sources, placed, regions
from stream_engine.settings import Location, RunSettings
from stream_engine.state.checkpoint import Recipe, SourceKind
from stream_sources import Source
from stream_sources.feed import FeedOptions
from stream_sources.labels import Classes, OtherNames

MOST_FLAGGED = 20
COMPILING_SECONDS = 600
_MODEL_KEYS = (
    "model",
    "weights",
    "size",
    "mean",
    "std",
    "class_names",
    "threshold",
    "precision",
    "compile",
    "graphs",
)


@dataclass(frozen=True)
class Stream:
    source: Source
    feed: FeedOptions
    settings: RunSettings
    model: Classifier
    plan: Plan
    recipe: Recipe
    flagged: Sequence[str]

    @property
    def kind(self) -> SourceKind:
        return "fleeting" if not self.source.seekable else "watched" if self.source.endless else "replayable"

    @property
    def model_key(self) -> str:
        """Streams with the same key can share one copy of the weights."""
        return self.recipe.weights + self.model.card.to_json() + repr(self.model.execution)


class Job:
    """The streams to start with. `settings` and `options` also hold for streams that are added later."""

    def __init__(
        self, requests: Sequence[Request], settings: RunSettings, options: Mapping[str, object]
    ) -> None:
        if not requests:
            raise UsageError("Give at least one source.")
        if settings.webhook:
            check_address(settings.webhook)
        if (settings.webhook or settings.save_flagged) and not any(each.settings.flag for each in requests):
            raise UsageError("Name the classes to post or save with --flag.")
        self.settings, self.options = settings, options
        self._models: dict[str, tuple[Classifier, str]] = {}
        self._methods: dict[str, Method] = {}
        self.streams = self.prepare(requests)

    @property
    def deadline(self) -> float:
        """For an adapter's answer. Any new kind of batch can set off minutes of compiling."""
        compiles = any(model.execution.compile for model, _ in list(self._models.values()))
        return max(self.settings.deadline, COMPILING_SECONDS * compiles)

    def prepare(self, requests: Sequence[Request]) -> dict[str, Stream]:
        """Open the sources and the models. The cheapest checks come first."""
        for request in requests:
            with placed(request):
                method = request.settings.method
                resolve(find_method(method).options_type, request.options, "cifar10", method)
        streams: dict[str, Stream] = {}
        for name, (request, source) in named_sources(requests).items():
            with placed(request):
                stream = self._stream(request, source)
                for suffix, region in regions(request.settings.region).items():
                    if name + suffix in streams:
                        raise UsageError(f"Two streams are named {name + suffix!r}. Give each its own name.")
                    streams[name + suffix] = replace(stream, feed=replace(stream.feed, region=region))
        return streams

    def model(self, settings: RunSettings) -> tuple[Classifier, str]:
        """The model, loaded once, and its digest."""
        values = [getattr(settings, key) for key in _MODEL_KEYS]
        key = repr([id(value) if isinstance(value, torch.nn.Module) else value for value in values])
        if key not in self._models:
            self._models[key] = (model := load_classifier(settings)), weights_digest(model)
        return self._models[key]

    def _stream(self, request: Request, source: Source) -> Stream:
        settings, (model, digest) = request.settings, self.model(request.settings)
        wanted = (
            settings.method,
            request.options,
            settings.guard,
            settings.teach or settings.examples is not None,
        )
        if (key := repr((id(model), wanted))) not in self._methods:
            self._methods[key] = checked_method(model, *wanted)
        method = self._methods[key]
        adds_classes = method.teach or method.kind.adds_classes
        feed = replace(feed_options(model, source.video, settings, settings.max_frames), fps=settings.fps)
        if method.teach or method.kind.uses_labels:
            others: OtherNames = "taken" if method.teach else "expected"
            feed = replace(feed, classes=Classes(model.class_names, model.card.aliases, others))
        flagged = [
            class_name(name, model.class_names, feed.classes, adds_classes) for name in listed(settings.flag)
        ]
        if len(flagged) > MOST_FLAGGED:
            raise UsageError(
                f"At most {MOST_FLAGGED} classes can be flagged, since each has its own metrics."
            )
        if settings.embedding or settings.gallery is not None or settings.probe is not None:
            method.learner(model, 0).embed(torch.zeros(1, 3, *feed.fit.size, dtype=torch.uint8))
        watched = settings.metrics_port is not None
        plan = Plan(
            method,
            settings.seed,
            settings.top_k,
            settings.probs,
            settings.embedding,
            shadow=DEFAULT_SHADOW if settings.shadow is None and watched else settings.shadow,
            in_shadow=settings.answer_with == "frozen",
            saved_classes=flagged if settings.save_flagged else (),
            gallery=None if settings.gallery is None else _named_images(settings.gallery, feed),
            unknown_below=settings.unknown_below,
            probe=None if settings.probe is None else read_examples(settings.probe, feed.fit),
            examples=None if settings.examples is None else _named_images(settings.examples, feed),
        )
        shown = settings.model if isinstance(settings.model, str) else type(settings.model).__name__
        recipe = Recipe(shown, digest, method.name, method.guard, method.teach, asdict(method.options))
        return Stream(source, feed, settings, model, plan, recipe, flagged)


def plain_job(
    given: Sequence[tuple[str | None, object]], settings: RunSettings, options: Mapping[str, object]
) -> Job:
    """A job whose sources, which may come with names, all have the same settings."""
    return Job([Request(name, source, settings, options) for name, source in given], settings, options)


def checked_method(
    model: Classifier, name: str, options: Mapping[str, object], guard: bool, teach: bool = False
) -> Method:
    """Build the learner once here, so that a model that it cannot adapt is refused before Ray starts."""
    method = Method.for_model(model, name, options, guard, teach)
    method.learner(model, seed=0)
    return method


def class_name(label: int | str, names: Sequence[str], classes: Classes, may_be_new: bool) -> str:
    """A class as it is spelled among the `names`, by its name or, failing that, its number."""
    found, text = None if isinstance(label, int) else classes.find(label), str(label).strip()
    if found is None and text.isdecimal() and int(text) < len(names):
        found = int(text)
    if found is not None:
        return names[found]
    if may_be_new and isinstance(label, str) and text:
        return text
    hint = nearest(text, names) or " To add classes, start the stream with --teach." * (not may_be_new)
    raise UsageError(f"The model has no class {label!r}.{hint}")


def _named_images(given: Location, feed: FeedOptions) -> Examples:
    """The folder may be empty, for images that are added while running."""
    if (folder := Path(given).expanduser()).is_dir() and not any(folder.glob("[!.]*")):
        return Examples(torch.empty(0, 3, *feed.fit.size, dtype=torch.uint8), [], [], [], [])
    return read_examples(given, feed.fit)
