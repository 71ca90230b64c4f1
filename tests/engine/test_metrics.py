"""What Prometheus sees."""

import threading

import psutil
import pytest

import stream_engine as se
from commands import rows_of, scrape
from media import free_port, pictures, wait_for
from support import PLAIN, tiny_net


@pytest.fixture(scope="module")
def engine():
    """A run that has answered 1,280 frames of each of two streams, and waits for more."""
    port, finish, batches = free_port(), threading.Event(), []

    def source(labelled):
        for index, image in enumerate(pictures(1280)):
            yield (image, index % 5 if index < 280 else 2) if labelled else image
        finish.wait()

    sources = {'say "hi"\n': source(True), "plain": source(False)}
    run = se.run(sources, model=tiny_net(), size=8, ray=False, metrics_port=port, **PLAIN)
    thread = threading.Thread(target=lambda: [batches.append(batch) for batch in run])
    thread.start()
    try:
        wait_for(
            lambda: (
                len(batches) == 40
                and sum(v for k, v in scrape(port)[1].items() if k[0] == "updates_total") == 40
            )
        )
        yield port, rows_of(batches)
    finally:
        finish.set()
        thread.join()


def test_the_figures_are_those_of_the_rows(engine):
    port, rows = engine
    name, samples = 'say "hi"\n', scrape(port)[1]
    own = [row for row in rows if row["stream"] == name]
    hits = [row["class_id"] == row["label"] for row in own]
    assert samples["frames_total", name] == 1280 and samples["updates_total", name] == 20
    assert samples["accuracy_ratio", name] == pytest.approx(sum(hits) / 1280)
    assert samples["window_accuracy_ratio", name] == pytest.approx(sum(hits[-1000:]) / 1000)
    assert samples["confidence_ratio", name] == pytest.approx(
        sum(r["confidence"] for r in own[-1000:]) / 1000
    )
    assert samples["throughput_frames_per_second", name] > 0 and samples["running", name] == 1
    assert samples["guard_fallen_back", name] == samples["guard_events_total", "collapse", name] == 0
    assert samples["guard_skipped_frames_total", "blank", name] == 0
    assert samples["frames_dropped_total", "behind", name] == 0
    assert samples["latency_seconds_count", name] == 20
    assert all(samples["stage_seconds_total", stage, name] > 0 for stage in ("decode", "infer", "learn"))


def test_accuracy_is_absent_without_labels(engine):
    names = {key[0] for key in scrape(engine[0])[1] if "plain" in key}
    assert "frames_total" in names and not {"accuracy_ratio", "window_accuracy_ratio"} & names


def test_it_listens_on_loopback(engine):
    listening = [
        c.laddr.ip
        for c in psutil.Process().net_connections()
        if c.status == "LISTEN" and c.laddr.port == engine[0]
    ]
    assert listening == ["127.0.0.1"]
