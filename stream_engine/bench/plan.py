"""From settings to the list of runs: every method on every stream with every seed."""

import hashlib
import inspect
import itertools
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from stream_adapters import AdapterError, find_method, method_names
from stream_adapters.models.classifier import Classifier
from stream_adapters.registry import Method
from stream_engine.bench.settings import BenchSettings
from stream_engine.errors import UsageError
from stream_engine.runtime.job import checked_method
from stream_engine.runtime.model import feed_options, load_classifier, weights_digest
from stream_sources import Reading
from stream_sources.readers.columns import Columns
from stream_sources.shifts import Order, build_order, check_order_names, read_order
from stream_sources.shifts.dataset import Dataset
from stream_sources.shifts.layouts import open_dataset
from stream_sources.shifts.replay import Replay

BASELINE = "frozen"
log = logging.getLogger("stream_engine")


@dataclass(frozen=True, eq=False)
class Run:
    key: str
    """A digest of all that the result depends on."""
    stream: int
    """An index into the plan's streams."""
    label: str
    method: Method
    seed: int


@dataclass(frozen=True)
class Plan:
    source: str
    settings: BenchSettings
    model: Classifier
    generated: bool
    batch_size: int
    streams: list[Replay]
    runs: list[Run]


def make_plan(
    source: str,
    methods: Sequence[str],
    order_files: Sequence[Path],
    settings: BenchSettings,
    presets: Mapping[str, dict[str, str]],
) -> Plan:
    """`methods` are names, each followed by any KEY=VALUE of its own.

    None means all that apply, each with its options from `presets`.
    """
    asked = parse_methods(methods)
    if order_files and (
        settings.shifts or settings.domain_order or settings.label_order or settings.frames_per_domain
    ):
        raise UsageError(
            "An order file fixes the stream. Leave out --shifts, --frames-per-domain and the orders."
        )
    kinds = list(
        itertools.product(
            settings.domain_order or ["continual"], settings.label_order or ["shuffled", "dirichlet"]
        )
    )
    for kind in kinds:
        check_order_names(*kind)
    recorded = {file.stem: read_order(file) for file in order_files}
    if len(recorded) < len(set(order_files)):
        raise UsageError("Two order files have the same name, which names their streams. Rename one.")

    model = load_classifier(settings)
    contenders = labelled_methods(
        model, [(BASELINE, {}), *(asked or _applicable(model, presets))], settings.guard
    )
    feed = feed_options(model, False, settings)
    columns = Columns(settings.image_column, settings.label_column, settings.domain_column)
    warned: set[str] = set()

    def warn_once(message: str) -> None:
        if message not in warned:
            warned.add(message)
            log.warning("%s", message)

    dataset = open_dataset(source, columns, Reading(feed.classes, warn_once))
    streams = [
        Replay(name, dataset, order.head(settings.max_frames or len(order)), feed.fit, seed)
        for seed in range(settings.seed, settings.seed + settings.seeds)
        for name, order in (recorded or _orders(dataset, kinds, settings, seed)).items()
    ]
    shared = setup_of(model, feed.batch_size, settings)
    runs = [
        Run(run_key(shared, method, stream.fingerprint, stream.seed), index, label, method, stream.seed)
        for label, method in contenders.items()
        for index, stream in enumerate(streams)
    ]
    return Plan(source, settings, model, dataset.generated, feed.batch_size, streams, runs)


def setup_of(model: Classifier, batch_size: int, settings: BenchSettings) -> tuple[object, ...]:
    """What all the runs of a benchmark depend on."""
    network = weights_digest(model), model.card.to_json(), str(model.net), model.execution
    return version("adaptive-stream-engine"), *network, batch_size, settings.clock, settings.device


def run_key(setup: tuple[object, ...], method: Method, *own: object) -> str:
    """The method's file is included, so that editing it is not answered with its earlier results."""
    rule = method.kind.__name__, method.options, method.guard, Path(inspect.getfile(method.kind)).read_bytes()
    return hashlib.sha256(repr((setup, rule, *own)).encode()).hexdigest()[:24]


def parse_methods(items: Sequence[str], aliases: Collection[str] = ()) -> list[tuple[str, dict[str, str]]]:
    parsed: list[tuple[str, dict[str, str]]] = []
    for item in items:
        key, equals, value = item.partition("=")
        if not equals:
            if item not in aliases:
                find_method(item)
            parsed.append((item, {}))
        elif parsed:
            parsed[-1][1][key.strip().replace("-", "_")] = value.strip()
        else:
            raise UsageError(f"The option {item} must follow its method, as in --method tent,{item}.")
    return parsed


def labelled_methods(
    model: Classifier,
    asked: list[tuple[str, dict[str, str]]],
    guard: bool,
    aliases: Mapping[str, str] | None = None,
) -> dict[str, Method]:
    """By the label that tables show. `aliases` are names that stand for a method."""
    contenders: dict[str, Method] = {}
    for name, options in asked:
        label = " ".join([name.rpartition(":")[2], *(f"{key}={value}" for key, value in options.items())])
        if (guarded := options.pop("guard", str(guard and name != BASELINE)).lower()) not in (
            "true",
            "false",
        ):
            raise UsageError(f"guard must be true or false, not {guarded!r}.")
        method = checked_method(model, (aliases or {}).get(name, name), options, guarded == "true")
        if contenders.setdefault(label, method) != method:
            raise UsageError(f"Two methods would be shown as {label}. Rename one's class.")
    return contenders


def _applicable(model: Classifier, presets: Mapping[str, dict[str, str]]) -> list[tuple[str, dict[str, str]]]:
    found = []
    for name in method_names():
        if (kind := find_method(name)).learns_features or kind.uses_labels:
            continue  # they do not try for better answers without labels
        try:
            checked_method(model, name, {}, guard=False)
        except AdapterError:
            log.warning("Leaving out %s, which needs %s.", name, kind.needs)
        else:
            if name != BASELINE:
                found.append((name, dict(presets.get(name, {}))))
    return found


def _orders(
    dataset: Dataset, kinds: list[tuple[str, str]], settings: BenchSettings, seed: int
) -> dict[str, Order]:
    names = [dataset.canonical(name) for name in settings.shifts or dataset.visited]
    if len(set(names)) < len(names):
        raise UsageError(
            "A domain is listed twice in --shifts. To return to it, use --domain-order recurring."
        )
    labels = {name: dataset.domain(name).labels for name in names}
    return {
        f"{by_domain}-{by_label}": build_order(
            labels,
            domain_order=by_domain,
            label_order=by_label,
            frames_per_domain=settings.frames_per_domain,
            seed=seed,
        )
        for by_domain, by_label in kinds
    }
