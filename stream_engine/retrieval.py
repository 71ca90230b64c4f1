"""The gallery images nearest to some queries, and a contact sheet of them."""

import json
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from stream_adapters import Gallery
from stream_adapters.device import pick_device
from stream_adapters.gallery import embed_all
from stream_adapters.registry import Method
from stream_engine.errors import UsageError
from stream_engine.examples import Examples, read_examples
from stream_engine.output.disk import check_target, replacing
from stream_engine.runtime.model import feed_options, load_classifier
from stream_engine.settings import ModelSettings
from stream_engine.state.saved import saved_learner
from stream_sources.readers.columns import Columns

SHEET_FORMATS = (".png", ".jpg", ".jpeg", ".pdf")
SHEET_ROWS, SHEET_HITS = 24, 12


class Hit(NamedTuple):
    similarity: float
    name: str
    path: str
    image: Tensor


@dataclass(frozen=True)
class Found:
    """By query: its name, or None if it is unknown, and its nearest images, best first."""

    queries: Examples
    names: list[str | None]
    hits: list[list[Hit]]
    threshold: float

    def json_lines(self) -> Iterator[str]:
        for query, hits in zip(self.queries.paths, self.hits, strict=True):
            for rank, (similarity, name, path, _) in enumerate(hits, 1):
                row = {"query": query, "rank": rank, "name": name, "path": path}
                yield json.dumps(row | {"similarity": similarity, "known": similarity >= self.threshold})


def find(
    settings: ModelSettings,
    query: str,
    images: str | None,
    top: int,
    *,
    state: str | None,
    stream: str | None,
    method: str | None,
) -> Found:
    """Search `images`, or else the gallery that was saved in `state`."""
    model = load_classifier(settings).on(pick_device(settings.device))
    fit, columns = (
        feed_options(model, False, settings).fit,
        Columns(settings.image_column, settings.label_column),
    )
    queries = read_examples(query, fit)
    if state is None:
        learner, saved = Method.for_model(model, "frozen", {}, guard=False).learner(model, seed=0), None
    else:
        learner, saved = saved_learner(state, model, stream, method)
    gallery = Gallery(learner, megabytes=inf)  # the images are in memory already
    if images is not None:
        examples = read_examples(images, fit, columns)
        gallery.enrol(examples.images, examples.names)
        paths = examples.paths
    elif saved is not None and saved["names"]:
        gallery.load_state_dict(saved)
        gallery.refresh()
        paths = [f"enrolled image {row}" for row in range(len(gallery))]
    else:
        raise UsageError("The state holds no gallery. Give a folder of images after the query.")
    features = embed_all(learner, queries.images)
    similarities, rows = (part.tolist() for part in gallery.nearest(features, top))
    hits = [
        [
            Hit(value, gallery.names[row], paths[row], gallery.images[row])
            for value, row in zip(*best, strict=True)
        ]
        for best in zip(similarities, rows, strict=True)
    ]
    return Found(queries, gallery.match(features).names, hits, gallery.threshold)


def check_sheet(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in SHEET_FORMATS:
        raise UsageError(f"The contact sheet {path} must end in one of {', '.join(SHEET_FORMATS)}.")
    check_target(path, overwrite)


def draw_sheet(found: Found, path: Path) -> None:
    """A row for each query: the query as the model saw it, then its hits. Those too far to count are grey."""
    from matplotlib.figure import Figure

    from stream_engine.bench.charts import COLOURS, GREY, INK

    rows, columns = min(len(found.hits), SHEET_ROWS), min(len(found.hits[0]), SHEET_HITS)
    if (rows, columns) != (len(found.hits), len(found.hits[0])):
        logging.getLogger("stream_engine").warning(
            "The sheet shows %d queries and %d images each.", rows, columns
        )
    height, width = found.queries.images.shape[2:]
    figure = Figure((1.6 * (columns + 1.25), (1.6 * height / width + 0.45) * rows), layout="constrained")
    grid = figure.subplots(rows, columns + 2, squeeze=False, width_ratios=[1, 0.15] + [1] * columns)
    for row, (first, _, *cells) in enumerate(grid):
        query = Path(found.queries.paths[row]).name, f"is {found.names[row] or 'unknown'}"
        panels = [(first, found.queries.images[row], query, INK)]
        for axes, hit in zip(cells, found.hits[row], strict=False):
            colour = COLOURS["better"] if hit.similarity >= found.threshold else GREY
            panels.append((axes, hit.image, (hit.name, f"{hit.similarity:.2f}"), colour))
        for axes, image, lines, colour in panels:
            axes.imshow(image.permute(1, 2, 0).numpy())
            caption = "\n".join(line if len(line) <= 22 else f"{line[:10]}…{line[-11:]}" for line in lines)
            axes.set_title(caption, color=colour, fontsize=9, parse_math=False)
    for axes in grid.flat:
        axes.set_axis_off()
    with replacing(path) as temporary, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the printed table has such names in full
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=110)
