"""Named images, held in memory: a gallery, a probe set, or the data of a benchmark in tasks."""

import hashlib
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stream_engine.errors import UsageError
from stream_sources import Frame, Reading, Source, SourceError, open_source
from stream_sources.images import Fit, Image, decode
from stream_sources.labels import Classes
from stream_sources.readers.columns import Columns
from stream_sources.readers.files import ImageFiles
from stream_sources.readers.listing import printable

log = logging.getLogger("stream_engine")


@dataclass(frozen=True)
class Examples:
    images: Tensor
    """uint8 [N, 3, H, W]."""
    names: list[str]
    paths: list[str]
    rows: list[int]
    """Each image's place in the source, which has gaps where one could not be read."""
    digests: list[str]
    """Of each image's name and full-size pixels, which no model's size changes."""

    def beyond(self, known: Sequence[str]) -> tuple[Examples, list[str]]:
        """The images whose digests are not `known`, and the digests of all."""
        seen = set(known)
        new = list({digest: at for at, digest in enumerate(self.digests) if digest not in seen}.values())
        columns = (self.names, self.paths, self.rows, self.digests)
        chosen = Examples(self.images[new], *([column[at] for at in new] for column in columns))  # type: ignore[arg-type]
        return chosen, [*known, *chosen.digests]


def read_examples(given: object, fit: Fit, columns: Columns | None = None) -> Examples:
    """A folder's images are named after their subfolder, or else their file; a table's by its labels."""
    source = open_source(given, columns)
    frames = list_frames(source)
    paths = [frame.path or f"{source.name}, row {row}" for row, frame in enumerate(frames)]
    names, digests = _names(source, frames), dict[int, str]()

    def fitted(row: int) -> Image | None:
        try:
            digests[row] = hashlib.sha256(
                (image := decode(frames[row].image)).tobytes() + names[row].encode()
            ).hexdigest()[:32]
            return fit(image)
        except SourceError as error:
            if len(frames) == 1:
                raise SourceError(f"Cannot read {paths[row]}: {error}.") from error
            log.warning("Leaving out %s: %s.", paths[row], error)
            return None

    with ThreadPoolExecutor() as pool:
        images = {
            row: image for row, image in enumerate(pool.map(fitted, range(len(frames)))) if image is not None
        }
    if not images:
        raise UsageError(f"{source.name} has no image that can be read.")
    pixels = torch.from_numpy(np.stack(list(images.values()))).permute(0, 3, 1, 2)
    return Examples(
        pixels,
        [names[row] for row in images],
        [paths[row] for row in images],
        list(images),
        [digests[row] for row in images],
    )


def list_frames(source: Source) -> list[Frame]:
    """All of a source's frames, not yet decoded."""
    if source.endless or source.video:
        raise UsageError(f"{source.name} is a video or a camera. Give images, a folder of them, or a table.")
    return list(source.frames(Reading(Classes([]), warn=lambda _: None)))


def _names(source: Source, frames: Sequence[Frame]) -> list[str]:
    if isinstance(source, ImageFiles):
        files = map(Path, source.paths)
        return [printable(os.fspath(file.parent) if file.parent.name else file.stem) for file in files]
    names = [
        frame.label_name or (None if frame.label in (None, -1) else str(frame.label)) for frame in frames
    ]
    if any(names) and not all(names):
        raise UsageError(f"Row {names.index(None)} of {source.name} has no label. Name every image.")
    stems = (Path(frame.path).stem if frame.path else str(row) for row, frame in enumerate(frames))
    return [name or stem for name, stem in zip(names, stems, strict=True)]
