"""Building an order: choose each domain's frames, plan the visits, then arrange each visit by class."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from stream_sources.errors import SourceError
from stream_sources.shifts import label_orders
from stream_sources.shifts.corruptions import domain_name, is_corruption, parse_domain
from stream_sources.shifts.label_orders import Indices
from stream_sources.shifts.order import Order
from stream_sources.shifts.order_names import Choice, parse_order_names


class _Frames(NamedTuple):
    """The rows chosen from one domain, and their classes."""

    domain: str
    rows: Indices
    labels: Indices

    def take(self, positions: Indices | slice) -> _Frames:
        return _Frames(self.domain, self.rows[positions], self.labels[positions])


def build_order(
    labels: Mapping[str, NDArray[np.integer[Any]]],
    *,
    domain_order: str,
    label_order: str,
    frames_per_domain: int | None,
    seed: int,
) -> Order:
    """Lay out a stream.

    `labels` maps each domain, in the order to visit, to the class id of each of its rows; rows marked -1 are
    left out. A visit has `frames_per_domain` frames, or as many as there are labelled rows. A domain that is
    visited again shows the same rows, arranged afresh.
    """
    by_domain, by_label = parse_order_names(domain_order, label_order)
    if not labels:
        raise SourceError("There are no domains to order. Name at least one, such as 'clean'.")
    if frames_per_domain is not None and frames_per_domain < 1:
        raise SourceError(
            f"Frames per domain is {frames_per_domain}. Use 1 or more, or leave it out for all."
        )
    if seed < 0:
        raise SourceError(f"The seed is {seed}. Use 0 or more.")

    rng = np.random.default_rng(seed)
    domains = [_labelled(name, np.asarray(ids), by_label) for name, ids in labels.items()]
    if by_label.name != "recorded":
        domains = [frames.take(rng.permutation(len(frames.rows))) for frames in domains]
    if by_label.name == "dominant":
        domains = _skew(domains, frames_per_domain, by_label.value, rng)
    domains = [frames.take(slice(frames_per_domain)) for frames in domains]

    domain, row, event = zip(*(_arrange(v, by_label, rng) for v in _visits(domains, by_domain)), strict=True)
    names = np.concatenate(domain)
    reset = np.zeros(len(names), bool)
    if by_domain.name == "reset":
        reset[1:] = names[1:] != names[:-1]
    return Order(names, np.concatenate(row), np.concatenate(event), reset)


def _labelled(domain: str, ids: NDArray[Any], by_label: Choice) -> _Frames:
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise SourceError(
            f"{domain!r} has labels of {ids.dtype} of shape {ids.shape}. Give one integer class id per row."
        )
    rows = np.flatnonzero(ids >= 0)
    if not len(rows):
        raise SourceError(f"The domain {domain!r} has no labelled rows. Label some, or leave the domain out.")
    if by_label.name in ("dominant", "events") and np.ptp(ids[rows]) == 0:
        raise SourceError(
            f"The order {by_label.name!r} needs two classes; {domain!r} has only class {ids[rows[0]]}. "
            "Add another class, or choose another order."
        )
    return _Frames(domain, rows, ids[rows].astype(np.int64))


def _skew(domains: list[_Frames], limit: int | None, share: float, rng: Generator) -> list[_Frames]:
    """Resample shuffled domains so that one class has `share` of each, repeating rows only if need be."""
    classes, counts = np.unique_counts(np.concatenate([np.unique(frames.labels) for frames in domains]))
    if counts.max() < len(domains):
        raise SourceError(
            "The label order 'dominant' needs a class that every domain has, but "
            f"{', '.join(frames.domain for frames in domains)} share none. Choose another order."
        )
    dominant = rng.choice(classes[counts == len(domains)])
    skewed = []
    for frames in domains:
        total = len(frames.rows[:limit])
        rare = min(round((1 - share) * total), total // 2)
        own, others = np.flatnonzero(frames.labels == dominant), np.flatnonzero(frames.labels != dominant)
        skewed.append(frames.take(np.concatenate([np.resize(own, total - rare), np.resize(others, rare)])))
    return skewed


def _visits(domains: list[_Frames], by_domain: Choice) -> list[list[_Frames]]:
    """The stretches of the stream in turn, each with the domains that it pools."""
    match by_domain.name:
        case "mixed":
            return [domains]
        case "recurring":
            domains = domains * int(by_domain.value)
        case "gradual":
            if not any(is_corruption(frames.domain) for frames in domains):
                raise SourceError(
                    "The domain order 'gradual' varies a corruption's severity, but there is none among "
                    f"{', '.join(frames.domain for frames in domains)}. Add one, or use 'continual'."
                )
            domains = [frames._replace(domain=step) for frames in domains for step in _ramp(frames.domain)]
    return [[frames] for frames in domains]


def _ramp(domain: str) -> list[str]:
    if not is_corruption(domain):
        return [domain]
    name, peak = parse_domain(domain)
    return [domain_name(name, severity) for severity in (*range(1, peak), *range(peak, 0, -1))]


def _arrange(
    visit: list[_Frames], by_label: Choice, rng: Generator
) -> tuple[NDArray[np.str_], Indices, NDArray[np.bool_]]:
    """The domain, row and event mark of each frame of one visit."""
    sizes = [len(frames.rows) for frames in visit]
    shuffle = rng.permutation(sum(sizes))
    labels = np.concatenate([frames.labels for frames in visit])[shuffle]
    event = np.zeros(len(labels), bool)
    match by_label.name:
        case "dirichlet":
            positions = label_orders.dirichlet(labels, by_label.value, rng)
        case "runs":
            positions = label_orders.runs(labels, by_label.value, rng)
        case "sorted":
            positions = label_orders.by_class(labels)
        case "dominant":
            classes, counts = np.unique_counts(labels)
            positions = label_orders.singly(labels != classes[counts.argmax()], rng)
        case "events":
            positions, event = label_orders.events(labels, by_label.value, rng)
        case "recorded":
            # Pooled recordings advance side by side, and the shuffle breaks their ties.
            progress = np.concatenate([np.arange(size) / size for size in sizes])
            positions = np.argsort(progress[shuffle], kind="stable")
        case _:
            positions = np.arange(len(labels))
    chosen = shuffle[positions]
    names = np.repeat([frames.domain for frames in visit], sizes)
    return names[chosen], np.concatenate([frames.rows for frames in visit])[chosen], event
