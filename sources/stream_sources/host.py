"""Many feeds behind one object, which is what a source actor is."""

import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from stream_sources.feed import Batch, Feed, FeedOptions
from stream_sources.images import Image, silence_opencv
from stream_sources.source import Source

POLL_SECONDS = 0.25
_JOIN_SECONDS = 1.0


class SourceHost:
    """`take` may be called for several streams at once, and for each by one caller at a time."""

    def __init__(self, streams: Mapping[str, tuple[Source, FeedOptions]]) -> None:
        silence_opencv()
        self._decoders = ThreadPoolExecutor(min(16, os.cpu_count() or 1), "decode")
        self._feeds = {name: Feed(*stream, self._decoders) for name, stream in streams.items()}

    def take(self, stream: str, stop: bool = False) -> tuple[Batch, Image]:
        """The stream's next batch; its last one if `stop` is set."""
        if stop:
            self._feeds[stream].stop()
        return self._feeds[stream].take(POLL_SECONDS)

    def close(self) -> None:
        """Stop every feed, and wait briefly for its thread: one blocked on a silent camera is left."""
        for feed in self._feeds.values():
            feed.stop()
        deadline = time.monotonic() + _JOIN_SECONDS
        for feed in self._feeds.values():
            feed.join(max(0, deadline - time.monotonic()))
        self._decoders.shutdown(cancel_futures=True)
