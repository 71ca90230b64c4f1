"""The `/metrics` endpoint. A scrape reads the supervisor's figures and never waits on an actor."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from stream_engine.errors import UsageError
from stream_engine.monitoring.stats import BUCKETS, WINDOW_FRAMES, StreamStats

PREFIX = "stream_engine_"
_RECENT = f"the last {WINDOW_FRAMES}"

# A value of None leaves the series out: an unknown accuracy must not read as zero.
_Reader = Callable[[StreamStats], float | None]
_COUNTERS: dict[str, tuple[str, _Reader]] = {
    "frames": ("Frames answered.", lambda s: s.frames),
    "updates": ("Updates made to the model.", lambda s: s.updates),
    "labelled_frames": ("Frames answered that had a label.", lambda s: s.score[1]),
    "correct_frames": ("Frames whose answer was their label.", lambda s: s.score[0]),
}
_GAUGES: dict[str, tuple[str, _Reader]] = {
    "running": ("1 until the stream ends or fails.", lambda s: s.running),
    "guard_fallen_back": (
        "1 while the frozen model answers.",
        lambda s: s.guard.fallen_back if s.guard else None,
    ),
    "throughput_frames_per_second": ("Recent rate of answers.", lambda s: s.rate),
    "confidence_ratio": (f"Mean confidence of {_RECENT} frames.", lambda s: s.recent_confidence),
    "accuracy_ratio": ("Accuracy over all labelled frames.", lambda s: s.accuracy),
    "window_accuracy_ratio": (f"Accuracy over {_RECENT} labelled frames.", lambda s: s.recent_accuracy),
}
_BREAKDOWNS: dict[str, tuple[str, str, Callable[[StreamStats], Mapping[Any, int]]]] = {
    "frames_dropped": ("Frames read but not answered.", "reason", lambda s: s.dropped),
    "guard_events": ("Times that the guard stepped in.", "kind", lambda s: s.guard.counts if s.guard else {}),
    "guard_skipped_frames": (
        "Frames answered but kept from the learner.",
        "reason",
        lambda s: s.guard.skipped if s.guard else {},
    ),
}


class StreamCollector(Collector):
    def __init__(self, stats: Mapping[str, StreamStats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        return (family for family in self._families() if family.samples)

    def _families(self) -> Iterator[Metric]:
        for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, (help, read) in table.items():
                family = kind(PREFIX + name, help, labels=["stream"])
                for stream, stats in self._stats.items():
                    if (value := read(stats)) is not None:
                        family.add_metric([stream], value)
                yield family
        for name, (help, label, counts) in _BREAKDOWNS.items():
            family = CounterMetricFamily(PREFIX + name, help, labels=["stream", label])
            for stream, stats in self._stats.items():
                for key, count in counts(stats).items():
                    family.add_metric([stream, key], count)
            yield family
        latency = HistogramMetricFamily(
            f"{PREFIX}latency_seconds", "Time that a batch spends in a stage.", labels=["stream", "stage"]
        )
        for stream, stats in self._stats.items():
            for stage, seen in stats.latency.items():
                buckets = list(zip(map(floatToGoString, BUCKETS), accumulate(seen.counts), strict=True))
                latency.add_metric([stream, stage], buckets, seen.seconds)
        yield latency


@contextmanager
def serve_metrics(stats: Mapping[str, StreamStats], host: str, port: int) -> Iterator[str]:
    """Serve for the length of the block, and give the address. Port 0 takes any free one."""
    registry = CollectorRegistry()
    registry.register(StreamCollector(stats))
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise UsageError(
            f"Cannot serve metrics on {host}:{port}: {error.strerror}. Choose another."
        ) from error
    try:
        yield f"http://{host}:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()
