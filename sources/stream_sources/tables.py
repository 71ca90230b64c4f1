"""Tables of text, as spreadsheets and people save them."""

import codecs
import csv
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from stream_sources.errors import SourceError
from stream_sources.labels import loosely
from stream_sources.readers.listing import printable

_SEPARATORS = ",;\t|"
_LINES_BEFORE_HEADINGS = 20


class TableRow(dict[str, str]):
    """Cells without surrounding spaces, by heading. `line` is where the row is in its file, from 1."""

    line: int


def read_table(path: Path, known: Collection[str]) -> list[TableRow]:
    """The rows of a CSV file. See `parse_table`."""
    try:
        return parse_table(path.read_bytes(), known, printable(path))
    except OSError as error:
        raise SourceError(f"Cannot read {printable(path)}: {error.strerror}.") from error


def parse_table(data: bytes, known: Collection[str], shown: str) -> list[TableRow]:
    """The rows below the headings, which are normalised: ` File Name` becomes `file_name`.

    The headings are the first line that has the most of the `known` ones, so a title may stand above them
    and they reveal the separator. Blank rows and repeated headings are left out.
    """
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise SourceError(f"{shown} is a workbook. Save it as CSV UTF-8.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_LE, codecs.BOM_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SourceError(f"{shown}, line {line}, is not UTF-8. Save it as CSV UTF-8.") from error
    if "\0" in text:
        raise SourceError(
            f"{shown} holds NUL characters, so it is damaged or not text. Save it as CSV UTF-8."
        )
    lines = list(io.StringIO(text, newline=None))
    found = [
        (len(set(known).intersection(_headings(line, separator))), number, separator)
        for number, line in enumerate(lines[:_LINES_BEFORE_HEADINGS])
        for separator in _SEPARATORS
    ]
    count, above, separator = max(found, key=lambda choice: choice[0], default=(0, 0, ""))
    if not count:
        raise SourceError(f"{shown} has no line of headings. Start it with one, from: {', '.join(known)}.")
    headings = _headings(lines[above], separator)
    if twice := [heading for heading in known if headings.count(heading) > 1]:
        raise SourceError(f"{shown} has two columns headed {twice[0]!r}. Rename or remove one.")
    table = []
    for line, cells in _rows(lines, above + 1, separator, shown):
        if any(cells[len(headings) :]):
            raise SourceError(
                f"{shown}, line {line}, has more cells than there are headings. "
                f"Put quotes around a cell that holds {separator!r}."
            )
        if any(cells) and list(map(heading, cells)) != headings:
            row = TableRow(zip(headings, cells + [""] * len(headings), strict=False))
            row.pop("", None)
            row.line = line
            table.append(row)
    return table


def _rows(lines: list[str], first: int, separator: str, shown: str) -> Iterator[tuple[int, list[str]]]:
    # An open quote would silently swallow the rest of the file: it then swallows this last line too.
    reader = csv.reader([*lines[first:], "\0"], delimiter=separator, skipinitialspace=True)
    line = first + 1
    try:
        for cells in reader:
            if cells == ["\0"]:
                return
            if cells and cells[-1].endswith("\0"):
                break
            yield line, [cell.strip().strip("\ufeff\u200b") for cell in cells]
            line = first + reader.line_num + 1
    except csv.Error:
        pass
    raise SourceError(f"{shown}, line {line}, opens a quote that is never closed.")


def _headings(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
    return list(map(heading, cells))


def heading(cell: str) -> str:
    return re.sub(r"\W+", "_", loosely(cell)).strip("_")
