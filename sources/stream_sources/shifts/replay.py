"""An order played over a data set."""

import hashlib
from collections.abc import Iterator
from functools import partial

import numpy as np

from stream_sources.errors import SourceError
from stream_sources.images import Fit, Image, decode
from stream_sources.shifts.corruptions import corrupt, parse_domain
from stream_sources.shifts.dataset import Dataset
from stream_sources.shifts.order import Order
from stream_sources.source import Frame, Reading, Source


class Replay(Source):
    """Shifts are generated at the model's size. The seed and a frame's position fix its noise."""

    def __init__(self, name: str, dataset: Dataset, order: Order, fit: Fit, seed: int) -> None:
        self.name, self.order, self.total, self.seed = name, order, len(order), seed
        self._dataset, self._fit = dataset, fit
        self.labels = np.empty(len(order), np.int64)
        digest = hashlib.sha256(repr((fit, dataset.generated and seed, dataset.generated)).encode())
        names, self.domain_ids = np.unique(order.domain, return_inverse=True)
        self.domains: list[str] = names.tolist()
        for index, domain in enumerate(self.domains):
            stored, here = dataset.domain(domain), self.domain_ids == index
            if (last := order.row[here].max()) >= len(stored.labels):
                raise SourceError(
                    f"{name} asks for row {last} of {domain}, which has {len(stored.labels)} rows. "
                    "Use the data that the order was made for."
                )
            self.labels[here] = stored.labels[order.row[here]]
            digest.update(repr((domain, stored.fingerprint)).encode())
        for column in (self.domain_ids, order.row, order.reset):
            digest.update(column.tobytes())
        self.fingerprint = digest.hexdigest()

    def image(self, position: int) -> Image:
        domain = str(self.order.domain[position])
        image = self._fit(decode(self._dataset.domain(domain).image(self.order.row[position])))
        if not self._dataset.generated:
            return image
        return corrupt(image, *parse_domain(domain), np.random.default_rng((self.seed, position)))

    def frames(self, reading: Reading) -> Iterator[Frame]:
        for position, label in enumerate(self.labels.tolist()):
            yield Frame(partial(self.image, position), label=label, mark=self.fingerprint)
