"""Ways to arrange frames by class.

Each takes the classes of frames that are already shuffled, and returns a permutation of their positions.
"""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

type Indices = NDArray[np.int64]

_MAX_SLOTS = 1000  # Keeps the Dirichlet order linear in the number of classes.
_EVENT_RUN_LENGTH = 100
_EVENT_ATTEMPTS = 50


def by_class(labels: Indices) -> Indices:
    """Ascending class ids."""
    return np.argsort(labels, kind="stable")


def dirichlet(labels: Indices, concentration: float, rng: Generator) -> Indices:
    """Spread each class over time slots in Dirichlet shares, as NOTE does (Gong et al., NeurIPS 2022).

    NOTE starts again until every slot has ten frames, which may be never. Here short slots are kept. Classes
    take their turns in random order, so that their ids say nothing about when they appear.
    """
    counts = np.unique_counts(labels).counts
    classes = np.split(by_class(labels), counts.cumsum()[:-1])
    filled = np.zeros(min(len(classes), _MAX_SLOTS), np.int64)
    times = np.empty(len(labels))
    for index in rng.permutation(len(classes)):
        members = classes[index]
        slots = np.flatnonzero(filled < len(labels) / len(filled))
        shares = rng.dirichlet(np.full(len(slots), concentration))
        sizes = np.diff((shares.cumsum()[:-1] * len(members)).astype(int), prepend=0, append=len(members))
        filled[slots] += sizes
        times[members] = np.repeat(slots + rng.random(len(slots)), sizes)  # One block per class and slot.
    return np.argsort(times, kind="stable")


def runs(labels: Indices, mean_length: float, rng: Generator) -> Indices:
    """Cut each class at random places and shuffle the pieces."""
    counts = np.unique_counts(labels).counts
    starts = np.zeros(len(labels), bool)
    starts[counts.cumsum() - counts] = True
    if len(counts) > 1:
        # Neighbouring pieces of one class merge into one run, so there must be more pieces than runs.
        differ = 1 - np.sum((counts / len(labels)) ** 2)
        pieces = np.clip(round(len(labels) / mean_length / differ), len(counts), len(labels))
        starts[rng.choice(np.flatnonzero(~starts), pieces - len(counts), replace=False)] = True
    times = rng.permutation(int(starts.sum()))[starts.cumsum() - 1]
    return by_class(labels)[np.argsort(times, kind="stable")]


def singly(rare: NDArray[np.bool_], rng: Generator) -> Indices:
    """Keep the marked frames apart. They must not outnumber the others."""
    common, singles = np.flatnonzero(~rare), np.flatnonzero(rare)
    return np.insert(common, rng.choice(len(common) + 1, len(singles), replace=False), singles)


def events(labels: Indices, share: float, rng: Generator) -> tuple[Indices, NDArray[np.bool_]]:
    """Long runs broken by single frames of another class, and a mask of those frames.

    A single that finds no room inside another class's run goes to the end, unmarked.
    """
    count = round(share * len(labels))
    background = count + runs(labels[count:], _EVENT_RUN_LENGTH, rng)
    hosts = labels[background]
    free = 1 + np.flatnonzero(hosts[1:] == hosts[:-1])
    gaps = np.full(count, len(background))
    for _ in range(_EVENT_ATTEMPTS):
        waiting = np.flatnonzero(gaps == len(background))[: len(free)]
        if not len(waiting):
            break
        offers = rng.choice(len(free), len(waiting), replace=False)
        fits = hosts[free[offers]] != labels[waiting]
        gaps[waiting[fits]] = free[offers[fits]]
        free = np.delete(free, offers[fits])
    marks = np.insert(np.zeros(len(background), bool), gaps, gaps < len(background))
    return np.insert(background, gaps, np.arange(count)), marks
