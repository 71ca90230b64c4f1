"""Label-free signals on how a stream and its learner are doing. See docs/signals.md."""

from stream_adapters.monitor.monitor import DEFAULT_SHADOW, Monitor, Signals

__all__ = ["DEFAULT_SHADOW", "Monitor", "Signals"]
