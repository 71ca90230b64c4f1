"""Live cameras: local devices, and RTSP or HTTP streams."""

import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from stream_sources.errors import SourceError
from stream_sources.readers.capture import capture, pictures
from stream_sources.readers.urls import without_secrets
from stream_sources.source import Frame, Reading, Source

SCHEMES = ("rtsp", "rtsps", "http", "https")
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.25, 8.0


class Camera(Source):
    """Reconnects for ever, with back-off. A handle that has failed never recovers, so each try is new."""

    live = video = True

    def __init__(self, target: str | int) -> None:
        self._target = target
        if isinstance(target, str) and "://" in target:
            self.name = without_secrets(target).partition("://")[2]
            return
        device = Path(f"/dev/video{target}" if isinstance(target, int) else target)
        self.name = f"camera{target}" if isinstance(target, int) else device.name
        if sys.platform == "linux" and not device.exists():
            raise SourceError(f"There is no camera at {device}. List the cameras with: ls /dev/video*")

    def frames(self, reading: Reading) -> Iterator[Frame]:
        delay, down_since = FIRST_RETRY_SECONDS, None
        while not reading.stopped.is_set():
            delivered = 0
            with capture(self._target) as opened:
                for image in pictures(opened):
                    if down_since is not None:
                        reading.warn(f"The camera is back after {time.monotonic() - down_since:.0f} s.")
                    delay, down_since, delivered = FIRST_RETRY_SECONDS, None, delivered + 1
                    yield Frame(image, time=time.time())
            if down_since is None and delivered != 1:  # a snapshot address gives one picture a connection
                down_since = time.monotonic()
                cause = "was lost" if delivered else "gives no picture (check its address and password)"
                reading.warn(f"The camera {cause}. Trying until it answers.")
            reading.stopped.wait(delay * random.uniform(0.75, 1.25))
            delay = min(2 * delay, LONGEST_RETRY_SECONDS)
