"""Cameras, files and Arrow data as batches of frames. Never imports torch or Ray."""

from stream_sources.errors import SourceError
from stream_sources.opening import open_source, open_sources
from stream_sources.region import Region
from stream_sources.source import Frame, Reading, Source

__all__ = ["Frame", "Reading", "Region", "Source", "SourceError", "open_source", "open_sources"]
