"""The fleet file: the settings of a run and of its named streams, in YAML.

Values are read as the text that was typed, by the settings' own parsers, so that a class named `no` or a
stream named `007` stays what it is.
"""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import Field, dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode
from yaml.constructor import SafeConstructor

from stream_engine.errors import UsageError
from stream_engine.settings import PER_STREAM, RunSettings, check_bounds, parsed

MOST_BYTES = 1 << 20
_SETTINGS = {item.name: item for item in fields(RunSettings)}
_SYNONYMS = {"classes": "class_names", "regions": "region", "set": "options"}
_PLACEHOLDER = re.compile(r"\$\$\{|\$\{(\w+)(?::-([^}]*))?\}")
_JOINERS = {"HxW": "x", "R,G,B": ","}


@dataclass(frozen=True)
class Section:
    """Settings, a method's options and, for a stream, its source."""

    place: str
    values: dict[str, Any]
    options: dict[str, str]
    source: str | None = None

    def over(self, base: Section) -> Section:
        """Options belong to a method, so they are inherited only along with it."""
        same = self.values.get("method") in (None, base.values.get("method", _SETTINGS["method"].default))
        return Section(
            self.place, base.values | self.values, (base.options if same else {}) | self.options, self.source
        )


@dataclass(frozen=True)
class Fleet:
    defaults: Section
    """With the settings of the whole engine."""
    streams: dict[str, Section]


def read_fleet(path: Path) -> Fleet:
    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if len(text) > MOST_BYTES:
        raise UsageError(f"{path} is over {MOST_BYTES >> 20} MiB, which is too large for a fleet file.")
    try:
        return _Reader(path).fleet(yaml.compose(text, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a password
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces." if "'\\t'" in str(error.problem) else ""
        hint += " The file has no-break spaces; make them plain ones." * ("\xa0".encode() in text)
        raise UsageError(f"{path}{line}: this is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError, RecursionError:
        raise UsageError(f"{path} is not YAML text. Save it as UTF-8.") from None


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._folder = path, path.absolute().parent

    def fleet(self, root: Node | None) -> Fleet:
        if root is None:
            raise UsageError(f"{self._path} is empty. It needs at least `streams:`.")
        engine_wide = _SETTINGS.keys() - PER_STREAM
        top = self._known(root, {*engine_wide, "defaults", "streams"})
        if "streams" not in top or not (named := self._entries(top.pop("streams"))):
            raise UsageError(f"{self._path} has no streams. Under `streams:`, give each as `NAME: SOURCE`.")
        defaults = self._section(self._known(top.pop("defaults", None), {*PER_STREAM, "options"}) | top, root)
        return Fleet(defaults, {name: self._stream(key, node) for name, (key, node) in named.items()})

    def _stream(self, key: Node, node: Node) -> Section:
        entries: dict[str, Node] = (
            {"source": node}
            if isinstance(node, ScalarNode)
            else self._known(node, {*PER_STREAM, "options", "source"})
        )
        if "source" not in entries or _is_null(entries["source"]):
            raise UsageError(f"{self._place(key)}: the stream {key.value} has no `source:`.")
        return self._section(entries, key)

    def _section(self, entries: dict[str, Node], head: Node) -> Section:
        options = {
            name.replace("-", "_"): self._text(node)
            for name, (_, node) in self._entries(entries.pop("options", None)).items()
        }
        source = self._beside(self._text(entries.pop("source"))) if "source" in entries else None
        values = {name: self._value(_SETTINGS[name], node) for name, node in entries.items()}
        return Section(self._place(head), values, options, source)

    def _value(self, item: Field[Any], node: Node) -> Any:
        """An empty value is the setting's own default."""
        if _is_null(node) and item.name != "model":
            return item.default
        metavar = item.metadata["metavar"]
        if item.name == "region" and isinstance(node, MappingNode):
            return {name: self._joined(box, ",") for name, (_, box) in self._entries(node).items()}
        if item.name == "region":
            several = isinstance(node, SequenceNode) and any(
                "," in self._joined(box, ",") for box in node.value
            )
            return [self._joined(box, ",") for box in (node.value if several else [node])]
        if metavar == "NAMES" and isinstance(node, SequenceNode):
            return list(map(self._text, node.value))
        text = self._joined(node, _JOINERS[metavar]) if metavar in _JOINERS else self._text(node)
        names_a_file = (item.name == "class_names" and "," not in text) or ".py:" in text
        with self._at(node, item.name):
            if item.metadata["parse"] is bool or item.name == "ray":
                value = SafeConstructor.bool_values.get(text.lower(), text if item.name == "ray" else None)
                if value is None:
                    raise UsageError(f"{text!r} is not true or false.")
                return value
            value = parsed(item, self._beside(text) if metavar in ("FILE", "DIR") or names_a_file else text)
            check_bounds(item, value)
            return value

    def _known(self, node: Node | None, valid: Collection[str]) -> dict[str, Node]:
        found: dict[str, Node] = {}
        for typed, (key, value) in self._entries(node).items():
            name = typed.lower().replace("-", "_")
            if (name := _SYNONYMS.get(name, name)) not in valid:
                raise UsageError(f"{self._place(key)}: unknown key {typed!r}. {_advice(name, valid)}")
            if found.setdefault(name, value) is not value:
                raise UsageError(f"{self._place(key)}: {name!r} is given twice.")
        return found

    def _entries(self, node: Node | None) -> dict[str, tuple[Node, Node]]:
        """A mapping's keys and values by the keys' text, with what `<<` merges in."""
        if node is None or _is_null(node):
            return {}
        if not isinstance(node, MappingNode):
            raise UsageError(f"{self._place(node)}: expected lines of `key: value` here.")
        merged, own = dict[str, tuple[Node, Node]](), dict[str, tuple[Node, Node]]()
        for key, value in node.value:
            if key.tag.endswith(":merge"):
                for other in value.value if isinstance(value, SequenceNode) else [value]:
                    merged = self._entries(other) | merged
            elif own.setdefault(name := self._text(key), (key, value))[0] is not key:
                raise UsageError(f"{self._place(key)}: {name!r} is given twice.")
        return merged | own

    def _joined(self, node: Node, joiner: str) -> str:
        return (
            joiner.join(map(self._text, node.value)) if isinstance(node, SequenceNode) else self._text(node)
        )

    def _text(self, node: Node) -> str:
        def fill(match: re.Match[str]) -> str:
            if match[1] is None:
                return "${"
            if (value := os.environ.get(match[1]) or match[2]) is None:
                raise UsageError(f"{self._place(node)}: the environment variable {match[1]} is not set.")
            return value

        if not isinstance(node, ScalarNode):
            raise UsageError(f"{self._place(node)}: expected a single value here.")
        return _PLACEHOLDER.sub(fill, node.value.strip())

    def _beside(self, text: str) -> str:
        """A relative path starts at the file's folder."""
        if "://" in text or text == "-" or text.isdecimal():
            return text
        return os.path.join(self._folder, os.path.expanduser(text))  # noqa: PTH111, PTH118 (text, to the letter)

    def _place(self, node: Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    @contextmanager
    def _at(self, node: Node, name: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self._place(node)}, {name}: {error}") from error


def _is_null(node: Node) -> bool:
    return node.tag.endswith(":null")


def _advice(name: str, valid: Collection[str]) -> str:
    if name in PER_STREAM or name in ("options", "source"):
        return "It belongs under a stream" + ("." if name == "source" else ", or under `defaults:`.")
    if name in _SETTINGS:
        return "It holds for the whole engine, so it belongs at the top of the file."
    if close := get_close_matches(name, valid, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"A method's options go under `options:`. The keys here: {', '.join(sorted(valid))}."
