"""A first look at each stream of a job, through the same feeds that a run reads."""

import os
import re
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path

import PIL.Image
import torch

from stream_adapters import AdapterError
from stream_adapters.methods.frozen import Frozen
from stream_adapters.options import Options
from stream_engine.errors import UsageError
from stream_engine.output.disk import replacing
from stream_engine.output.webhook import check_address
from stream_engine.runtime.job import Job, Stream
from stream_engine.runtime.request import Request
from stream_engine.settings import RunSettings
from stream_sources import SourceError
from stream_sources.feed import Row
from stream_sources.host import SourceHost
from stream_sources.images import Image
from stream_sources.labels import UNLABELLED
from stream_sources.live import RETRYING
from stream_sources.opening import grouped
from stream_sources.readers.listing import printable
from stream_sources.readers.urls import Address

SAMPLE_SECONDS = 2.0
"""How long a camera is watched to measure its rate, and a watched folder for its first image."""


@dataclass
class Finding:
    name: str
    opened: bool = True
    """False if the stream was refused as it was given, before anything was read."""
    facts: list[tuple[str, str]] = field(default_factory=list)
    picture: Image | None = None
    problem: str | None = None


def check_streams(
    requests: Sequence[Request], settings: RunSettings, options: Mapping[str, object], wait: float
) -> Iterator[Finding]:
    """One stream's failure hides no other. They are read at once, so that silent cameras cost one wait."""
    streams, refused = _open_each(requests, settings, options)
    yield from refused
    feeds = {name: (stream.source, replace(stream.feed, max_frames=None)) for name, stream in streams.items()}
    with ThreadPoolExecutor(len(streams) or 1) as threads, closing(SourceHost(feeds)) as host:
        for finding in threads.map(lambda name: _sample(host, name, streams[name], wait), streams):
            if finding.picture is not None:
                finding.facts.append(("answer", _answer(streams[finding.name], finding.picture)))
            yield finding


def save_picture(
    picture: Image, folder: Path, stream: str, overwrite: bool, just_saved: Container[Path]
) -> Path:
    """Under the stream's name, with a number added if that is taken."""
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[^\w.-]+", "_", stream).strip("._")[:60] or "stream"
    paths = (folder / f"{name}.png" for name in _numbered(stem))
    path = next(path for path in paths if path not in just_saved and (overwrite or not os.path.lexists(path)))
    with replacing(path) as temporary:
        PIL.Image.fromarray(picture).save(temporary, "PNG")
    return path


def _numbered(name: str) -> Iterator[str]:
    return chain([name], (f"{name}-{number}" for number in count(2)))


def _open_each(
    requests: Sequence[Request], settings: RunSettings, options: Mapping[str, object]
) -> tuple[dict[str, Stream], list[Finding]]:
    if settings.webhook:
        check_address(settings.webhook)
    settings = replace(settings, webhook=None, save_flagged=None)  # these concern all the requests together
    unnamed = [request for request in requests if request.name is None]
    together = [replace(unnamed[0], source=item) for item in grouped([each.source for each in unnamed])]
    job, streams, refused = None, dict[str, Stream](), []
    for request in [*(request for request in requests if request.name is not None), *together]:
        try:
            opened = job.prepare([request]) if job else (job := Job([request], settings, options)).streams
            if request.name is not None and (twice := opened.keys() & streams.keys()):
                raise UsageError(f"Two streams are named {min(twice)!r}. Give each its own name.")
        except (UsageError, AdapterError, SourceError) as error:
            refused.append(Finding(request.name or _shown(request.source), opened=False, problem=str(error)))
            continue
        for name, stream in opened.items():
            streams[next(free for free in _numbered(name) if free not in streams)] = stream
    return streams, refused


def _shown(source: object) -> str:
    text = printable(getattr(source, "name", None) or str(source))
    with suppress(SourceError):
        return Address.parse(text).shown if "://" in text else text.rpartition("@")[2]
    return "an address"


def _sample(host: SourceHost, name: str, stream: Stream, wait: float) -> Finding:
    source, finding, rows, warnings = stream.source, Finding(name), list[Row](), list[str]()
    waits_for_files = source.endless and not source.live
    deadline = time.monotonic() + (min(wait, SAMPLE_SECONDS) if waits_for_files else wait)
    while time.monotonic() < deadline:
        batch, pixels = host.take(name)
        if batch.rows and not rows:
            finding.picture, deadline = pixels[0], time.monotonic() + source.live * SAMPLE_SECONDS
        rows += batch.rows
        warnings += [warning.removesuffix(RETRYING) for warning in batch.warnings]
        finding.problem = warnings.pop() if batch.warnings and not batch.connected else batch.error
        if finding.problem or batch.last:
            break
    if not (rows or finding.problem or waits_for_files):
        finding.problem = "It has no readable frames." if batch.last else f"No frame came in {wait:g} s."
    kind = "live" if source.live else "no image yet" if not rows and waits_for_files else None
    extent = kind or (source.total is not None and _frames(source.total))
    finding.facts = [("source", source.identity + (f", {extent}" if extent else ""))]
    finding.facts += _describe(rows, stream) if rows else []
    finding.facts += [("warning", warning) for warning in warnings[:5]]
    return finding


def _describe(rows: list[Row], stream: Stream) -> list[tuple[str, str]]:
    first, last, feed = rows[0], rows[-1], stream.feed
    steps = ["{}x{}".format(*first.size)]
    steps += [f"region {feed.region}"] if feed.region else []
    steps += [("centre crop" if feed.fit.crop else "whole") + " at {1}x{0}".format(*feed.fit.size)]
    facts = [("size", ", ".join(steps))]
    if first.time is not None and last.time is not None and last.time > first.time:
        rate = (last.frame - first.frame) / (last.time - first.time)
        facts.append(
            ("rate", f"{rate:.3g} frames a second" + (f", limited to {feed.fps:g}" if feed.fps else ""))
        )
    labelled = sum(row.label != UNLABELLED for row in rows)
    facts.append(("labels", f"{labelled or 'none'} in {_frames(len(rows))} sampled"))
    return facts


def _frames(number: int) -> str:
    return "1 frame" if number == 1 else f"{number:,} frames"


def _answer(stream: Stream, picture: Image) -> str:
    output = Frozen("frozen", stream.model, Options()).predict(torch.tensor(picture).permute(2, 0, 1)[None])
    confidence, found = output.probs[0].max(0)
    return f"{stream.model.class_names[int(found)]} ({confidence:.0%}) on the first frame, before adapting"
