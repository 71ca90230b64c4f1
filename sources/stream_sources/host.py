"""Many feeds behind one object, which is what a source actor is."""

import os
import threading
import time
from collections.abc import Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from stream_sources.feed import Batch, Feed, FeedOptions
from stream_sources.images import Image, silence_decoders
from stream_sources.live import Connection, LiveFeed
from stream_sources.replayable import ReplayableFeed
from stream_sources.source import Source

POLL_SECONDS = 0.25
_JOIN_SECONDS, _SOON_SECONDS = 1.0, 0.1


class SourceHost:
    """Methods may be called for several streams at once; `take` for each by one caller at a time."""

    def __init__(self, streams: Mapping[str, tuple[Source, FeedOptions]]) -> None:
        silence_decoders()
        self._decoders = ThreadPoolExecutor(min(16, os.cpu_count() or 1), "decode")
        self._feeds: dict[str, Feed] = {}
        self._connections = WeakValueDictionary[Hashable, Connection]()
        self._lock = threading.Lock()
        for name, stream in streams.items():
            self.add(name, *stream)

    def add(self, name: str, source: Source, options: FeedOptions) -> None:
        """Replace any feed of that name. A camera that is already being read keeps its connection."""
        with self._lock:
            replaced = self._feeds.get(name)
            if source.live:
                self._feeds[name] = feed = LiveFeed(source, options, self._connections.get(source.address))
                self._connections[source.address] = feed.connection
            else:
                self._feeds[name] = ReplayableFeed(source, options, self._decoders)
        if replaced is not None:
            replaced.stop()

    def remove(self, name: str) -> None:
        """Stop and forget the feed of that name, if there is one."""
        with self._lock:
            removed = self._feeds.pop(name, None)
        if removed is not None:
            removed.stop()

    def take(self, stream: str, stop: bool = False) -> tuple[Batch, Image]:
        """The stream's next batch. With `stop`, nothing more is read, and what is ready is handed over."""
        feed = self._feeds[stream]
        if stop:
            feed.stop()
        return feed.take(POLL_SECONDS)

    def take_several(self, stream: str, stop: bool, most: int) -> tuple[list[Batch], list[Image]]:
        """The next batch and any more that come soon after, then the pixels of those that have rows."""
        taken, deadline = [self.take(stream, stop)], time.monotonic() + _SOON_SECONDS
        while len(taken) < most and taken[-1][0].rows and not taken[-1][0].last:
            taken.append(self._feeds[stream].take(max(0, deadline - time.monotonic())))
        return [batch for batch, _ in taken], [pixels for batch, pixels in taken if batch.rows]

    def close(self) -> None:
        """Stop every feed, and wait briefly for its thread: one blocked on a silent camera is left."""
        feeds = list(self._feeds.values())
        for feed in feeds:
            feed.stop()
        deadline = time.monotonic() + _JOIN_SECONDS
        for feed in feeds:
            feed.join(max(0, deadline - time.monotonic()))
        self._decoders.shutdown(cancel_futures=True)
