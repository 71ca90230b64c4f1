"""The actor that reads sources. It has a module of its own, so that its process never imports torch."""

from stream_engine.runtime.line import Reachable
from stream_sources.host import SourceHost


class SourceActor(SourceHost, Reachable):
    pass
