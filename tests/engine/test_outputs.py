"""Where rows go: files that survive a crash, rotation, the webhook and saved frames."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stream_engine as se
from commands import rows_of
from engines import TINY, Tap, read_output, running
from media import pictures, wait_for
from stream_engine.output import webhook
from stream_engine.output.files import OutputFile
from stream_engine.output.formats import FORMATS
from stream_engine.settings import Period
from support import tiny_net

SCHEMA = pa.schema({"stream": pa.string(), "frame": pa.int64(), "probs": pa.list_(pa.float32())})
names = st.one_of(st.text("ab,\"\n\r='é ", min_size=1), st.just("=1+1"))


def batch_of(rows):
    return pa.RecordBatch.from_pylist(rows, SCHEMA)


@pytest.mark.parametrize("suffix", FORMATS)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    groups=st.lists(st.lists(names, min_size=1, max_size=4), min_size=1, max_size=6),
    saved_after=st.integers(0, 6),
    torn=st.floats(0, 1),
    rotate=st.sampled_from([None, Period(bytes=150), Period(bytes=900)]),
)
def test_a_file_cut_anywhere_after_its_checkpoint_is_completed(
    tmp_path_factory, suffix, groups, saved_after, torn, rotate
):
    rows = [{"stream": s, "frame": n, "probs": [0.5, n]} for n, s in enumerate(s for g in groups for s in g)]
    folder = tmp_path_factory.mktemp("out")
    whole = OutputFile(folder / f"whole{suffix}", SCHEMA, None, None)
    whole.add(batch_of(rows))
    whole.close()

    crashed = OutputFile(folder / f"out{suffix}", SCHEMA, rotate, None)
    position, done, safe_bytes = crashed.position, 0, 0
    for index, (start, stop) in enumerate(pairwise(np.cumsum([0, *map(len, groups)]))):
        crashed.add(batch_of(rows[start:stop]))
        crashed.flush(force=True)
        if index < saved_after:
            position, done = crashed.position, stop
            safe_bytes = crashed.growing.stat().st_size if crashed.growing.exists() else 0
    if crashed.growing.exists():
        data, safe_bytes = crashed.growing.read_bytes(), safe_bytes * (position.part == crashed.position.part)
        crashed.growing.write_bytes(data[: safe_bytes + round(torn * (len(data) - safe_bytes))])

    resumed = OutputFile(folder / f"out{suffix}", SCHEMA, rotate, None)
    found = list(resumed.resume(position))
    assert found == rows[done : done + len(found)]
    if rest := rows[done + len(found) :]:
        resumed.add(batch_of(rest))
    resumed.close()
    assert read_output(resumed.path) == read_output(whole.path)
    assert not list(folder.glob("*.partial")) + list(folder.glob(".*"))


RUN = TINY | {"model": tiny_net(), "method": "frozen", "batch_size": 10}


@pytest.mark.parametrize("suffix", FORMATS)
def test_rotation_closes_parts_and_retention_drops_the_oldest(tmp_path, suffix):
    output = tmp_path / f"out{suffix}"
    with running({"tap": Tap()}, output=output, rotate="0.1kB", keep_parts=2, method="frozen") as run:
        for part in range(1, 5):
            run.feed("tap", pictures(10))
            wait_for(output.with_stem(f"out.{part:06}").exists)
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"out.00000{n}{suffix}" for n in (3, 4)]
    assert [int(row["frame"]) for row in read_output(output)] == list(range(20, 40))
    with pytest.raises(se.UsageError, match=r"out\.000003.* exists"):
        list(se.run(pictures(1), **RUN, output=output, rotate="1h"))


def test_an_idle_stream_still_gets_its_part_closed_on_time(tmp_path):
    with running({"tap": Tap()}, output=tmp_path / "out.parquet", rotate="0.3s") as run:
        run.feed("tap", pictures(5))
        wait_for((tmp_path / "out.000001.parquet").exists)
        assert len(read_output(tmp_path / "out.parquet")) == 5


def test_a_state_does_not_entitle_a_run_to_someone_elses_file(tmp_path):
    output, options = tmp_path / "out.jsonl", RUN | {"state": tmp_path / "state"}
    output.write_text("precious\n")
    with pytest.raises(se.UsageError, match="--overwrite"):
        list(se.run(pictures(30), **options, output=output))
    for frames in (10, 20):  # the same command resumes, although it says overwrite
        list(se.run(pictures(30), **options, output=output, overwrite=True, max_frames=frames))
    assert [row["frame"] for row in read_output(output)] == list(range(20))
    with pytest.raises(se.UsageError, match="other columns"):
        list(se.run(pictures(30), **options, output=output, probs=True))
    output.write_text("precious")
    with pytest.raises(se.UsageError, match="not as this state left it"):
        list(se.run(pictures(30), **options, output=output))
    assert output.read_text() == "precious"


@contextmanager
def receiver():
    """A webhook that answers `server.status`, and keeps the rows that it has accepted."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            rows, status = (
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))["rows"],
                server.status,
            )
            server.rows += rows if status == 200 else []
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.rows, server.status = [], 200
        server.url = f"http://user:s3cret@127.0.0.1:{server.server_port}/hook/s3cret"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def commonest(images):
    names = [row["class_name"] for row in rows_of(se.run(images, **RUN))]
    chosen = max(set(names), key=names.count)
    return chosen, [frame for frame, name in enumerate(names) if name == chosen]


def varied(count):
    return pictures(count) // 4 + np.random.default_rng(1).integers(0, 190, (count, 1, 1, 3), np.uint8)


def test_the_webhook_gets_flagged_rows_across_an_outage_and_a_restart(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(webhook, "FIRST_RETRY_SECONDS", 0.01)
    name, frames = commonest(images := varied(60))
    assert 0 < len(frames) < 60
    with receiver() as server:
        options = {"method": "frozen", "flag": [name.upper()], "webhook": server.url, "state": tmp_path}
        with running({"tap": Tap()}, **options) as run:
            run.feed("tap", images[:30])
            wait_for(lambda: len(server.rows) == sum(frame < 30 for frame in frames))
            server.status = 500
            run.feed("tap", images[30:])
            wait_for(lambda: run.metrics()["delivery_failing", "tap", "webhook"])
            said = run.get("api/status").text + run.get("metrics").text
        server.status = 200
        with running({"tap": Tap()}, **options):
            wait_for(lambda: [row["frame"] for row in server.rows] == frames)
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert "answers 500" in caplog.text and "s3cret" not in caplog.text + said and b"s3cret" not in stored


def test_flagged_frames_are_saved_as_the_model_saw_them_and_only_the_newest_stay(tmp_path):
    name, frames = commonest(images := varied(40))
    (folder := tmp_path / "flagged").mkdir()
    (folder / "mine.png").write_text("precious")
    list(se.run({"../up": images}, **RUN, flag=name, save_flagged=folder, keep_frames=3))
    saved = sorted(folder.glob("*@*"))
    assert [path.name for path in saved] == [f"..%2Fup@{frame:09}@{name}.png" for frame in frames[-3:]]
    assert (cv2.imread(str(saved[-1]))[..., ::-1] == images[frames[-1]]).all() and (
        folder / "mine.png"
    ).exists()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"webhook": "http://127.0.0.1:1/"}, "--flag"),
        ({"webhook": "ftp://user:s3cret@x", "flag": "a"}, "must be an http"),
        ({"flag": "z"}, "no class 'z'"),
        ({"rotate": "1h"}, "Only a file"),
        ({"rotate": "10m", "output": "x.csv"}, "s, min, h"),
    ],
)
def test_mistakes_are_named(keywords, message):
    with pytest.raises(se.UsageError, match=message) as caught:
        se.run(pictures(1), **RUN | keywords)
    assert "s3cret" not in str(caught.value) and not Path("x.csv").exists()
