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
from stream_sources.readers.diagnosis import PORTS, diagnose
from stream_sources.readers.urls import Address
from stream_sources.source import Frame, Reading, Source

SCHEMES = tuple(PORTS)
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.25, 5.0
_TRIES_PER_DIAGNOSIS = 8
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
        delay, failures = FIRST_RETRY_SECONDS, 0
        targets: list[str | int] = (
            [meaning.escaped for meaning in self._target.meanings]
            if isinstance(self._target, Address)
            else [self._target]
        )
        while not reading.stopped.is_set():
            if (yield from self._connection(targets[0], reading)):
                delay, failures = FIRST_RETRY_SECONDS, 0
            elif not reading.stopped.is_set():
                failures += 1
                if failures % _TRIES_PER_DIAGNOSIS == len(targets):
                    reading.lost(self._diagnosis())
                targets.reverse()
            reading.stopped.wait(min(delay, self._longest_retry) * random.uniform(0.75, 1))
            delay = min(2 * delay, self._longest_retry)

    def _connection(self, target: str | int, reading: Reading) -> Generator[Frame, None, bool]:
        """The frames of one connection. Returns whether the camera worked at all."""
        count, waited, too_long = 0, 0.0, 0.95 * self._timeout
        with capture(target, self._timeout, self._threads) as opened:
            pixels = opened.get(cv2.CAP_PROP_FRAME_WIDTH) * opened.get(cv2.CAP_PROP_FRAME_HEIGHT)
            if pixels > _PIXELS_FOR_ONE_THREAD and self._threads == 1 and isinstance(self._target, Address):
                self._threads = 4
                return True
            backlog, position = self._shown.startswith("rtsp"), -math.inf
            while not reading.stopped.is_set():
                asked, found = time.monotonic(), opened.grab()
                # When a read times out, the decoder hands over what it still held, as if it were new.
                if (waited := time.monotonic() - asked) >= too_long or not found:
                    break
                if backlog:  # frames that piled up while connecting are seconds old, and come without a wait
                    before, position = position, opened.get(cv2.CAP_PROP_POS_MSEC) / 1000
                    if backlog := waited < (position - before) / 2:
                        continue
                count += 1
                yield Frame(grabbed(opened), time=time.time())
            if count and waited >= too_long:
                reading.lost(f"The camera has sent nothing for {self._timeout:g} s.")
            elif count > (1 if self._shown.startswith("http") else 0):  # a snapshot is one picture a request
                reading.lost("The camera was lost.")
        return count > 0

    def _diagnosis(self) -> str:
        if isinstance(self._target, Address):
            return diagnose(self._target, self._timeout)
        return f"Unreachable: {self._shown} is unplugged, in use by another program, or not yours to read."
