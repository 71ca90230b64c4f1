"""Live cameras: local devices, and RTSP or HTTP streams."""

import math
import random
import sys
import time
from collections.abc import Generator, Hashable, Iterator
from pathlib import Path

import cv2

from stream_sources.errors import SourceError
from stream_sources.readers.capture import TIMEOUT_SECONDS, capture, grabbed
from stream_sources.readers.diagnosis import PORTS, UNDECODABLE, diagnose
from stream_sources.readers.urls import Address
from stream_sources.source import Frame, Reading, Source

SCHEMES = tuple(PORTS)
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.25, 5.0
_TRIES_PER_DIAGNOSIS = 8
_CATCH_UP_SECONDS = 1.0
_PIXELS_FOR_ONE_THREAD = 1920 * 1088


class Camera(Source):
    """Reconnects for ever, with back-off. A handle that has failed never recovers, so each try is new."""

    live = video = True

    def __init__(
        self,
        target: Address | str | int,
        timeout: float = TIMEOUT_SECONDS,
        longest_retry: float = LONGEST_RETRY_SECONDS,
    ) -> None:
        self._target, self._timeout, self._longest_retry = target, timeout, longest_retry
        # When a read times out, the decoder hands over what it still held, as if it were new.
        self._stall = 0.95 * timeout
        self.patience = 1.5 * timeout
        self._threads = 1  # more would hold frames back, and twenty cameras would start hundreds
        if isinstance(target, Address):
            self._shown, self.name = target.shown, target.shown.partition("://")[2]
            return
        device = Path(f"/dev/video{target}" if isinstance(target, int) else target)
        self._shown, self.name = str(device), f"camera{target}" if isinstance(target, int) else device.name
        if sys.platform == "linux" and not device.exists():
            raise SourceError(f"There is no camera at {device}. List the cameras with: ls /dev/video*")

    @property
    def identity(self) -> str:
        return self._shown

    @property
    def address(self) -> Hashable:
        return self._target if isinstance(self._target, Address) else Path(self._shown).resolve()

    def frames(self, reading: Reading) -> Iterator[Frame]:
        delay, failures, verdict = FIRST_RETRY_SECONDS, 0, ""
        targets = self._targets()
        while not reading.stopped.is_set():
            if (yield from self._connection(targets[0], reading)):
                delay, failures, verdict = FIRST_RETRY_SECONDS, 0, ""
            elif not reading.stopped.is_set():
                failures += 1
                if failures % _TRIES_PER_DIAGNOSIS == len(targets):
                    before, verdict = verdict, self._diagnosis()
                    if verdict.startswith(UNDECODABLE) and verdict != before:
                        failures -= len(targets)  # or it has come up since the attempt: another one tells
                    else:
                        reading.lost(verdict)
                targets.reverse()
            reading.stopped.wait(min(delay, self._longest_retry) * random.uniform(0.75, 1))
            delay = min(2 * delay, self._longest_retry)

    def _targets(self) -> list[str | int]:
        if isinstance(self._target, Address):
            return [meaning.escaped for meaning in self._target.meanings]
        return [self._target]

    def _connection(self, target: str | int, reading: Reading) -> Generator[Frame, None, bool]:
        """The frames of one connection. Returns whether the camera worked at all."""
        count = 0
        with capture(target, self._timeout, self._threads) as opened:
            pixels = opened.get(cv2.CAP_PROP_FRAME_WIDTH) * opened.get(cv2.CAP_PROP_FRAME_HEIGHT)
            if pixels > _PIXELS_FOR_ONE_THREAD and self._threads == 1 and isinstance(self._target, Address):
                self._threads = 4
                return True
            waited = self._catch_up(opened) if self._shown.startswith("rtsp") else self._grab(opened)
            while waited is not None and waited < self._stall and not reading.stopped.is_set():
                count += 1
                yield Frame(grabbed(opened), time=time.time())
                waited = self._grab(opened)
            if count and waited is not None:
                reading.lost(f"The camera has sent nothing for {self._timeout:g} s.")
            elif count > (1 if self._shown.startswith("http") else 0):  # a snapshot is one picture a request
                reading.lost("The camera was lost.")
        return count > 0

    def _grab(self, opened: cv2.VideoCapture) -> float | None:
        """The seconds that the next frame took, or None if the connection has ended."""
        asked, found = time.monotonic(), opened.grab()
        waited = time.monotonic() - asked
        return waited if found or waited >= self._stall else None

    def _catch_up(self, opened: cv2.VideoCapture) -> float | None:
        """As `_grab`, but past the frames that piled up while connecting: they are old, and need no wait."""
        position, deadline = -math.inf, time.monotonic() + _CATCH_UP_SECONDS
        while (waited := self._grab(opened)) is not None and time.monotonic() < deadline:
            before, position = position, opened.get(cv2.CAP_PROP_POS_MSEC) / 1000
            if waited >= (position - before) / 2:
                break
        return waited

    def _diagnosis(self) -> str:
        if isinstance(self._target, Address):
            return diagnose(self._target, self._timeout)
        return f"Unreachable: {self._shown} is unplugged, in use by another program, or not yours to read."
