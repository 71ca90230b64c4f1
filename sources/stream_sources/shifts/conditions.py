"""A source that plays another one again under each of several conditions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from stream_sources.images import Image, Stored, decode
from stream_sources.shifts.corruptions import corrupt, parse_domain
from stream_sources.source import Frame, Reading, Source


class ChangingConditions(Source):
    """`domains` are names such as `clean` or `fog:3`. The same seed gives the same pixels."""

    def __init__(self, source: Source, domains: Sequence[str], seed: int) -> None:
        self._source, self._domains, self._seed = source, [parse_domain(name) for name in domains], seed
        self.name, self.total = source.name, source.total and source.total * len(domains)

    def frames(self, reading: Reading) -> Iterator[Frame]:
        for visit, domain in enumerate(self._domains):
            for row, frame in enumerate(self._source.frames(reading)):
                yield replace(frame, image=partial(_shifted, frame.image, domain, (self._seed, visit, row)))


def _shifted(image: Image | Stored, domain: tuple[str, int], key: tuple[int, ...]) -> Image:
    return corrupt(decode(image), *domain, np.random.default_rng(key))
