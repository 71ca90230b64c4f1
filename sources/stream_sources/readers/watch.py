"""A folder that other programs keep putting images into."""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from stream_sources.errors import SourceError
from stream_sources.images import Image, Stored, load
from stream_sources.readers.files import Folder, folder_labels
from stream_sources.readers.listing import entries, natural_key, printable
from stream_sources.source import Frame, Reading

POLL_SECONDS, GIVE_UP_SECONDS = 0.2, 30.0
_REST_PER_SCAN, _REST_PER_SWEEP = 4, 50
"""Multiples of the time that looking took, which bound its share of a core however large the folder is."""
_COARSEST_CLOCK_SECONDS = 2.5


class _Stamp(NamedTuple):
    arrived: int
    """The change time, which a rename sets and which, unlike the modification time, a copy cannot fake."""
    content: int


class _Progress(NamedTuple):
    """Which files of one folder have been read, in a few bytes however many they are.

    A cut covers the files that had arrived by its time: all, or those up to a name. `held` are exceptions.
    """

    cuts: tuple[tuple[int, str | None], ...] = ()
    held: tuple[str, ...] = ()

    def covers(self, name: str, arrived: int) -> bool:
        return any(
            arrived <= until and (last is None or natural_key(name) <= natural_key(last))
            for until, last in self.cuts
        )


@dataclass
class _Waiting:
    stamp: _Stamp
    since: float = field(default_factory=time.monotonic)
    steady: bool = False
    undecodable: bool = False


class _Directory:
    """One folder's files: those that have been read, exactly, and those that wait to be."""

    def __init__(self, path: Path, progress: _Progress) -> None:
        self.path, self.progress = path, progress
        self.subfolders: list[str] = []
        self.always_empty = True
        """Until something is found, only `progress` knows what was read: a share may not be mounted yet."""
        self._read: dict[str, int] = {}
        self.waiting: dict[str, _Waiting] = {}
        self._modified: int | None = None
        self._modified_seen = self._listed = 0.0

    def scan(self, sweep: bool) -> None:
        """Only a sweep looks at files that have been read, for those that were overwritten in place."""
        now, modified = time.monotonic(), self.path.stat().st_mtime_ns
        seen = self._modified_seen if modified == self._modified else now
        if not (sweep or self.waiting or self._listed - seen <= _COARSEST_CLOCK_SECONDS):
            return
        read, waiting, subfolders = {}, {}, []
        for name, is_folder in entries(str(self.path)):
            if is_folder:
                subfolders.append(name)
            elif name in self._read and not sweep:
                read[name] = self._read[name]
            elif (stamp := self._stamp(name)) is None:
                continue
            elif self._read.get(name) == stamp.content or (
                self.always_empty and self._read_before(name, stamp)
            ):
                read[name] = stamp.content
            elif (known := self.waiting.get(name)) and known.stamp == stamp:
                waiting[name], known.steady = known, True
            else:
                waiting[name] = _Waiting(stamp)
        self._read, self.waiting, self.subfolders = read, waiting, subfolders
        self._modified, self._modified_seen, self._listed = modified, seen, now
        self.always_empty &= not (read or waiting or subfolders)

    def images(self, give_up: float) -> Iterator[tuple[str, Image | Stored]]:
        """The files that are complete, in natural order. `progress` includes each as it is yielded."""
        overdue = time.monotonic() - give_up
        due = {
            name: file
            for name, file in self.waiting.items()
            if file.steady and (not file.undecodable or file.since < overdue)
        }
        if not due:
            return
        before, names = self.progress, sorted(due, key=natural_key)
        until = max(*(file.stamp.arrived for file in due.values()), *(cut[0] for cut in before.cuts), 0)
        held = {
            name
            for name, file in self.waiting.items()
            if (before.covers(name, file.stamp.arrived) if name in due else file.stamp.arrived <= until)
        }
        for name in names:
            if (image := self._load(name, due[name], overdue)) is None:
                held.add(name)
                continue
            held.discard(name)
            self._read[name] = self.waiting.pop(name).stamp.content
            cuts = ((until, None),) if name == names[-1] else (*before.cuts, (until, name))
            self.progress = _Progress(cuts, tuple(sorted(held)))
            yield name, image
        self.progress = _Progress(((until, None),), tuple(sorted(held)))

    def _load(self, name: str, file: _Waiting, overdue: float) -> Image | Stored | None:
        """Decoding is the one test of completeness that holds for every format and every writer."""
        image: Image | Stored | None
        try:
            image = load(self.path / name)
        except SourceError:
            file.undecodable = True
            image = self.path / name if file.since < overdue else None  # the feed counts and names it
        return image if self._stamp(name) == file.stamp else None

    def _read_before(self, name: str, stamp: _Stamp) -> bool:
        return self.progress.covers(name, stamp.arrived) and name not in self.progress.held

    def _stamp(self, name: str) -> _Stamp | None:
        path = f"{self.path}{os.sep}{name}"
        try:
            status, link = os.stat(path), os.lstat(path)  # noqa: PTH116
        except FileNotFoundError:
            return None
        return _Stamp(link.st_ctime_ns, hash((status.st_size, status.st_mtime_ns)))


class WatchedFolder(Folder):
    """Looks by listing, since notifications do not cross network shares and can overflow."""

    def __init__(self, root: str, poll: float = POLL_SECONDS, give_up: float = GIVE_UP_SECONDS) -> None:
        super().__init__(root)
        self._poll, self._give_up, self._mounted = poll, give_up, os.path.ismount(self.root)

    @property
    def endless(self) -> bool:
        return True

    @property
    def identity(self) -> str:
        return f"{printable(os.path.normpath(self.root))} (watched)"

    def cursor(self, frame: Frame) -> str:
        return json.dumps(frame.mark, separators=(",", ":"))

    def frames(self, reading: Reading) -> Iterator[Frame]:
        return self.resume(reading, 0, None)

    def resume(self, reading: Reading, count: int, cursor: str | None) -> Iterator[Frame]:
        folders = {
            name: _Directory(self.root / name, _Progress(tuple(map(tuple, cuts)), tuple(held)))
            for name, (cuts, held) in json.loads(cursor or "{}").items()
        }
        next_sweep, problems = 0.0, set[str]()
        while not reading.stopped.is_set():
            started = time.monotonic()
            folders, found = self._scan(folders, sweep := started >= next_sweep)
            spent = time.monotonic() - started
            if sweep:
                next_sweep = started + spent * _REST_PER_SWEEP
            for problem in sorted(found - problems):
                reading.warn(problem)
            problems = found
            yield from _flushed(self._new_frames(folders, reading))
            reading.stopped.wait(max(self._poll, 0 if sweep else spent * _REST_PER_SCAN))

    def _scan(self, known: dict[str, _Directory], sweep: bool) -> tuple[dict[str, _Directory], set[str]]:
        """The folders that exist now. What is known of one that cannot be listed is kept for its return."""
        if self._mounted and not os.path.ismount(self.root):
            return known, {f"{self._shown('')} is no longer mounted. Waiting for it."}
        folders, problems, names = {}, set(), [""]
        for name in names:
            folders[name] = folder = known.get(name) or _Directory(self.root / name, _Progress())
            below = name and name + os.sep
            try:
                folder.scan(sweep)
                names += [below + subfolder for subfolder in folder.subfolders]
            except OSError as error:
                folders |= {other: kept for other, kept in known.items() if other.startswith(below)}
                if not (name and isinstance(error, FileNotFoundError)):
                    problems.add(f"Cannot list {self._shown(name)}: {error.strerror}. Waiting for it.")
        return known | folders if folders[""].always_empty else folders, problems

    def _new_frames(self, folders: dict[str, _Directory], reading: Reading) -> Iterator[Frame]:
        busy = sorted((name for name, folder in folders.items() if folder.waiting), key=natural_key)
        if not busy:
            return
        leaves = (name for name, folder in folders.items() if folder.progress.cuts or not folder.subfolders)
        labels = folder_labels({*leaves, *busy}, reading.classes)
        marks = {name: folder.progress for name, folder in folders.items() if folder.progress.cuts}
        for name in busy:
            for file, image in folders[name].images(self._give_up):
                marks = marks | {name: folders[name].progress}
                yield Frame(
                    image, label_name=labels.get(name), path=self._shown(str(Path(name, file))), mark=marks
                )


def _flushed(frames: Iterator[Frame]) -> Iterator[Frame]:
    frame = next(frames, None)
    while frame is not None:
        following = next(frames, None)
        frame.flush = following is None
        yield frame
        frame = following
