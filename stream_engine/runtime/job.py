"""Everything about a run that can be checked before anything starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from stream_adapters import find_method
from stream_adapters.models.classifier import Classifier
from stream_adapters.options import resolve
from stream_adapters.registry import Method
from stream_engine.errors import UsageError
from stream_engine.runtime.model import feed_options, load_classifier
from stream_engine.settings import RunSettings
from stream_sources import Source, open_source, open_sources
from stream_sources.feed import FeedOptions
from stream_sources.readers.columns import Columns


@dataclass(frozen=True)
class Stream:
    source: Source
    feed: FeedOptions
    method: Method


@dataclass(frozen=True)
class Job:
    streams: Mapping[str, Stream]
    model: Classifier
    settings: RunSettings


def prepare(
    given: Sequence[tuple[str | None, object]], settings: RunSettings, options: Mapping[str, object]
) -> Job:
    """Open the sources, which may come with names, and the model. The cheapest checks come first."""
    resolve(find_method(settings.method).options_type, options, "cifar10", settings.method)
    sources = _named_sources(given, Columns(settings.image_column, settings.label_column))
    model = load_classifier(settings)
    method = checked_method(model, settings.method, options, settings.guard)
    streams = {
        name: Stream(source, feed_options(model, source.video, settings, settings.max_frames), method)
        for name, source in sources.items()
    }
    return Job(streams, model, settings)


def checked_method(model: Classifier, name: str, options: Mapping[str, object], guard: bool) -> Method:
    """Build the learner once here, so that a model that it cannot adapt is refused before Ray starts."""
    method = Method.for_model(model, name, options, guard)
    method.learner(model, seed=0)
    return method


def _named_sources(given: Sequence[tuple[str | None, object]], columns: Columns) -> dict[str, Source]:
    if not given:
        raise UsageError("Give at least one source.")
    sources: dict[str, Source] = {}
    for name, item in given:
        if name in sources:
            raise UsageError(f"Two streams are named {name!r}. Give each its own name.")
        if name is not None:
            sources[name] = open_source(item, columns)
    for source in open_sources([item for name, item in given if name is None], columns):
        choices = (f"{source.name}-{number}" if number > 1 else source.name for number in count(1))
        sources[next(name for name in choices if name not in sources)] = source
    return sources
