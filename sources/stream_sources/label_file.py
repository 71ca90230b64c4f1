"""Labels that come in a table beside a folder or a video."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from stream_sources.errors import SourceError
from stream_sources.labels import loosely
from stream_sources.readers.files import ImageFiles
from stream_sources.readers.listing import is_image, printable
from stream_sources.source import Source
from stream_sources.tables import TableRow, heading, read_table

FILE = ("file", "file_name", "filename", "path", "file_path", "filepath", "image", "image_name", "image_path")
FRAME = ("frame", "frame_number", "frame_index")
LABEL = ("label", "labels", "class", "class_name", "category")

Parts = tuple[str, ...]


def attach_labels(source: Source, path: Path, column: str | None = None) -> None:
    """Give the source the labels in a CSV file. `column` is the user's choice of the label column."""
    shown, wanted = printable(path), (heading(column),) if column else LABEL
    if source.endless:
        raise SourceError(f"{shown} cannot label {source.name}, whose frames are not known in advance.")
    if not (rows := read_table(path, (*FILE, *FRAME, *wanted))):
        raise SourceError(f"{shown} has no rows below its headings.")
    label = column_of(rows[0], wanted[:1] if wanted[0] in rows[0] else wanted, shown)
    if isinstance(source, ImageFiles) and (rows[0].keys() & FILE or rows[0].keys().isdisjoint(FRAME)):
        key, find = column_of(rows[0], FILE, shown), _Files(source).number
    else:
        key, find = column_of(rows[0], FRAME, shown), frame_number
    found: dict[int, TableRow] = {}
    absent = []
    for row in filter(lambda row: row[label], rows):
        try:
            number = find(row[key])
        except SourceError as error:
            raise SourceError(f"{shown}, line {row.line}: {error}") from error
        if number is None:
            absent.append(row)
        elif loosely((other := found.setdefault(number, row))[label]) != loosely(row[label]):
            raise SourceError(
                f"{shown} labels {row[key]!r} as {other[label]!r} on line {other.line} and as "
                f"{row[label]!r} on line {row.line}. Keep one."
            )
    if not (found or absent):
        raise SourceError(f"The column {label!r} of {shown} is empty.")
    if source.total is not None and (last := max(found, default=0)) >= source.total:
        source.remarks = (
            f"{shown} labels frame {last:,}, but {source.name} has frames 0 to {source.total - 1:,}.",
        )
    if absent:
        example = f"such as {absent[0][key]!r} on line {absent[0].line}"
        if not found:
            raise SourceError(f"None of the files in {shown}, {example}, is in {source.identity}.")
        source.remarks = (f"{shown} names {len(absent):,} files that are not in the source, {example}.",)
    source.frame_labels = {number: row[label] for number, row in found.items()}


def column_of(row: TableRow, names: tuple[str, ...], shown: str) -> str:
    if len(found := [name for name in names if name in row]) != 1:
        raise SourceError(
            f"{shown} needs exactly one column headed {' or '.join(names)}. It has: {', '.join(row)}."
        )
    return found[0]


def frame_number(text: str) -> int:
    """1.000 is refused: it is a thousand in some countries and one in others."""
    if not (number := re.fullmatch(r"(\d+)(?:[.,]00?)?", text)):
        raise SourceError(f"{text!r} is not a frame number. Write plain digits, counting from 0.")
    return int(number[1])


class _Files:
    """Finds a folder's files by paths that may be shorter or longer, or were written on another system."""

    def __init__(self, source: ImageFiles) -> None:
        self._by_stem: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for number, path in enumerate(source.paths):
            self._by_stem[_stem(_parts(path)[-1])].append((number, path))

    def number(self, text: str) -> int | None:
        if not (given := _parts(text)):
            raise SourceError("a label has no file beside it.")
        scores = {
            (number, path): (score, text.replace("\\", "/").endswith(path))
            for number, path in self._by_stem.get(_stem(given[-1]), ())
            if (score := self._score(given, _parts(path)))
        }
        top = max(scores.values(), default=None)
        best = [file for file, score in scores.items() if score == top]
        if len(best) > 1:
            choices = " or ".join(printable(path) for _, path in best[:2])
            raise SourceError(f"{text!r} could be {choices}. Give its subfolder and its extension.")
        return best[0][0] if best else None

    def _score(self, given: Parts, path: Parts) -> int:
        """How much of the path is given: all of it beats its end alone, and 0 is another file."""
        if not is_image(given[-1]):
            path = (*path[:-1], _stem(path[-1]))
        if given[-len(path) :] == path:
            return 1 + len(path)
        return int(path[-len(given) :] == given)


def _parts(path: str) -> Parts:
    parts = re.split(r"[\\/]", unicodedata.normalize("NFC", path).casefold())
    return tuple(part for part in parts if part not in ("", "."))


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name
