"""The actor that reads sources. It has a module of its own, so that its process never imports torch."""

from stream_engine.runtime.line import Reachable
from stream_engine.runtime.wire import Sealed
from stream_sources.feed import Batch
from stream_sources.host import SourceHost


class SourceActor(SourceHost, Reachable):
    def take_sealed(self, stream: str, stop: bool, most: int) -> tuple[list[Batch], Sealed | None]:
        batches, pixels = self.take_several(stream, stop, most)
        return batches, Sealed.of(pixels) if pixels else None
