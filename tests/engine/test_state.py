"""`--state`: what is stored, what is refused, and resuming in one process."""

import io
import json
import pickletools
import subprocess
import sys
import zipfile
from contextlib import closing
from itertools import islice
from pathlib import Path

import pytest
import requests
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import stream_engine as se
from commands import MODEL, MODEL_FLAGS, in_process, rows_of
from engines import TINY, Tap, mortal, read_output, running
from media import free_port, pictures, png, process, wait_for
from stream_adapters import method_names
from stream_engine.state import lock
from stream_engine.state.encoding import decode, encode
from stream_engine.state.store import Damaged, Store, history
from support import same, tiny_net

QUICK = settings(max_examples=60, deadline=None, derandomize=True, database=None)
RUN = MODEL | {"ray": False, "method": "note", "batch_size": 16, "update_every": 16, "state": "state"}


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=4))
    kind = draw(st.sampled_from([torch.float32, torch.float64, torch.uint8, torch.int64, torch.bool]))
    values = torch.arange(torch.Size(shape).numel()).to(kind).view(shape)
    return values.permute(draw(st.permutations(range(len(shape)))))


keys = st.one_of(st.integers(), st.text(), st.sampled_from(["tensor", "dict", "tuple"]))
trees = st.recursive(
    st.one_of(st.none(), st.booleans(), st.floats(allow_nan=False), keys, tensors()),
    lambda inner: st.one_of(st.lists(inner), st.lists(inner).map(tuple), st.dictionaries(keys, inner)),
    max_leaves=12,
)


@QUICK
@given(trees)
def test_any_state_comes_back_with_its_types(tree):
    back = decode(encode(tree))
    assert same(back, tree) and repr(back) == repr(tree)


def test_shared_tensors_and_layouts_survive():
    weight = torch.rand(4, 3, 5, 5).to(memory_format=torch.channels_last)
    back = decode(encode([weight, weight, weight[1, :, 2]]))
    assert back[0].stride() == weight.stride() and same(back, [weight, weight, weight[1, :, 2]])


@pytest.mark.parametrize("method", method_names())
def test_every_learner_resumes_with_the_rows_of_an_uninterrupted_run(method, tmp_path):
    frames = [(image, index // 20 % 5) for index, image in enumerate(pictures(224))]
    options = TINY | {"model": tiny_net(), "method": method, "batch_size": 32, "probs": True, "shadow": 0.5}
    options |= {"views": 2} if method == "cotta" else {}
    first = rows_of(se.run(frames, max_frames=96, state=tmp_path, **options))
    rest = rows_of(se.run(frames, state=tmp_path, **options))
    assert len(first) == 96 and first + rest == rows_of(se.run(frames, **options))
    assert not list(se.run(frames, state=tmp_path, **options))


def test_a_generator_that_is_closed_early_resumes_after_its_last_batch(project):
    with closing(se.run("parts.parquet", "line.avi", **RUN)) as batches:
        first = list(islice(batches, 5))
    rows = rows_of([*first, *se.run("parts.parquet", "line.avi", **RUN)])
    assert rows == rows_of(se.run("parts.parquet", "line.avi", **RUN | {"state": None}))


def test_an_iterator_is_not_skipped_but_numbered_on_and_keeps_its_learner(project):
    images = pictures(96, (16, 16))
    rows = [row for part in (images[:48], images[48:]) for row in rows_of(se.run(iter(part), **RUN))]
    assert rows == rows_of(se.run(images, **RUN | {"state": None}))


def test_a_learner_goes_with_its_name_and_outlasts_its_absence(project):
    trained = rows_of(se.run({"line": "parts.parquet"}, **RUN, output="a.csv"))
    list(se.run({"other": "line.avi"}, **RUN, output="b.csv"))
    rows = rows_of(se.run({"line": "line.avi"}, **RUN, output="c.csv"))
    assert rows[0]["frame"] == 0 and rows[0]["model_version"] >= trained[-1]["model_version"] > 0
    with pytest.raises(se.UsageError, match="numbered from 0 again"):
        list(se.run({"line": "parts.parquet"}, **RUN, output="c.csv"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": tiny_net(2)}, "made with another model"),
        ({"mean": 0.4}, "made with another model"),
        ({"method": "rotta"}, "belongs to the method note, not rotta"),
        ({"guard": False}, "not note without the guard"),
    ],
)
def test_another_models_state_is_refused_and_left_alone(project, change, message):
    list(se.run("parts.parquet", **RUN, max_frames=32))
    before = {path: path.read_bytes() for path in Path("state").glob("*.zip")}
    with pytest.raises(se.UsageError, match=message):
        list(se.run("parts.parquet", **RUN | change))
    assert {path: path.read_bytes() for path in Path("state").glob("*.zip")} == before


def newest():
    return max(Path("state").glob("*.zip"), default=None)


def test_the_format_has_a_version_and_no_pickle(project):
    list(se.run("parts.parquet", **RUN))
    with zipfile.ZipFile(newest()) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert sorted(members) == ["0/ledger.npy", "0/state.safetensors", "manifest.json"]
    for data in members.values():
        with pytest.raises((ValueError, IndexError)):
            pickletools.dis(data, io.StringIO())
    manifest = json.loads(members["manifest.json"])
    assert manifest["format"] == 1
    with zipfile.ZipFile(newest(), "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest | {"format": 2}))
    with pytest.raises(se.UsageError, match="has format 2"):
        list(se.run("parts.parquet", **RUN))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(project, caplog, suffix):
    list(se.run("parts.parquet", **RUN | {"state": None}, output=f"whole.{suffix}"))
    for frames in (32, 96):
        list(se.run("parts.parquet", **RUN, output=f"out.{suffix}", max_frames=frames))
    newest().write_bytes(newest().read_bytes()[:-40])
    list(se.run("parts.parquet", **RUN, output=f"out.{suffix}"))
    assert "is damaged" in caplog.text and read_output(f"out.{suffix}") == read_output(f"whole.{suffix}")
    for path in Path("state").glob("*.zip"):
        path.write_bytes(b"")
    with pytest.raises(se.UsageError, match="Every checkpoint"):
        list(se.run("parts.parquet", **RUN))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    list(se.run(pictures(20), model=tiny_net(), method="norm", guard=False, state=folder, **TINY))
    return Store(folder), (path := max(folder.glob("*.zip"))), path.read_bytes()


@settings(QUICK, max_examples=300)
@given(place=st.floats(0, 1, exclude_max=True), flip=st.integers(1, 255))
def test_a_changed_byte_is_noticed_or_does_not_matter(written, place, flip):
    store, path, whole = written
    path.write_bytes(whole)
    expected, data = store.read(2), bytearray(whole)
    data[int(place * len(data))] ^= flip
    path.write_bytes(data)
    try:
        assert store.read(2) == expected
    except Damaged:
        assert store.latest(lambda _: None) == store.read(1)


def test_the_history_is_bounded_and_reaches_far_back():
    kept = set()
    for number in range(1, 3000):
        kept = (kept | {number}) & history(number)
        assert len(kept) <= 9 and {number, max(1, number - 1)} <= kept
    assert 2999 - min(kept) >= 512


def test_checkpoints_come_by_the_clock_and_old_ones_go(tmp_path):
    with running({"tap": Tap()}, state=tmp_path, checkpoint_every=0.01):
        wait_for(lambda: Store(tmp_path).numbers()[0] >= 12)
    assert (
        Store(tmp_path).numbers() == sorted(history(Store(tmp_path).numbers()[0]) & set(range(1, 99)))[::-1]
    )


def test_a_second_engine_is_refused_until_the_first_is_killed(project):
    with mortal("parts.parquet", **RUN | {"batch_size": 1}):
        wait_for(newest)
        with pytest.raises(se.UsageError, match="Another engine is using state"):
            list(se.run("line.avi", **RUN))
    assert len(rows_of(se.run("line.avi", **RUN))) == 70


def test_export_takes_the_checkpointed_learner(project, capsys, monkeypatch):
    list(se.run("parts.parquet", "line.avi", **MODEL, ray=False, method="tent", guard=False, state="state"))
    export = [capsys, monkeypatch, "export", *MODEL_FLAGS, "--state", "state", "-o", "a.safetensors"]
    assert "parts, line" in in_process(*export, status=2)[1]
    assert "3 updates on 150 frames" in in_process(*export, "--stream", "parts")[1]
    assert (load_file("a.safetensors")["body.1.weight"] != 1).any()


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("this user may not mount a small file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "ballast").write_bytes(bytes(4 << 20))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_full_disk_raises_an_alarm_holds_the_streams_and_corrupts_nothing(small_disk, caplog, suffix):
    output, images = small_disk / f"out.{suffix}", pictures(192)
    with running({"tap": Tap()}, method="note", state=small_disk / "state", output=output) as run:
        run.feed("tap", images[:64])
        run.post("checkpoint")
        fill(small_disk)
        assert "No space left" in run.post("checkpoint", 503)["detail"]
        run.feed("tap", images[64:128])
        wait_for(lambda: run.metrics()["delivery_failing", "tap", "output"])
        assert run.metrics()["delivery_failing", "tap", "state"] == 1 and "Alarm" in caplog.text
        assert "output cannot be written" in run.get("readyz", 503).text
        assert Store(small_disk / "state").latest(pytest.fail).streams["tap"].delivered.frame == 64
        (small_disk / "ballast").unlink()
        run.feed("tap", images[128:])
        run.post("checkpoint")
        assert not any(value for key, value in run.metrics().items() if key[0] == "delivery_failing")
    assert [row["frame"] for row in read_output(output)] == list(range(192))


def test_a_job_with_an_end_fails_on_a_full_disk_and_resumes(project, small_disk):
    list(se.run("parts.parquet", **RUN | {"state": None}, output="whole.csv"))
    with pytest.raises(se.RunError, match="No space left"):
        for batch in se.run("parts.parquet", **RUN, output=small_disk / "out.csv"):
            if batch["frame"][0].as_py() == 32:
                fill(small_disk)
    (small_disk / "ballast").unlink()
    list(se.run("parts.parquet", **RUN, output=small_disk / "out.csv"))
    assert read_output(small_disk / "out.csv") == read_output("whole.csv")


def test_state_in_an_object_store(project, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.3)
    port = free_port()
    url = f"s3://key:s3cret@bucket/line?scheme=http&endpoint_override=127.0.0.1:{port}&region=us-east-1"
    with process(sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", port):
        wait_for(lambda: requests.put(f"http://127.0.0.1:{port}/bucket").ok)
        with closing(se.run("parts.parquet", **RUN | {"state": url})) as batches:
            first = list(islice(batches, 3))
            with pytest.raises(se.UsageError, match=r"^Another engine is using s3://bucket/line\. "):
                list(se.run("parts.parquet", **RUN | {"state": url}))
        with Store(url).files.open_output_stream("bucket/line/lease") as file:
            file.write(b"as a killed engine leaves it")
        rows = rows_of([*first, *se.run("parts.parquet", **RUN | {"state": url})])
        assert Store(url).numbers() == [4, 3, 2]
    assert rows == rows_of(se.run("parts.parquet", **RUN | {"state": None}))


def test_a_watched_folder_loses_and_doubles_nothing_across_kills(project):
    (inbox := project / "inbox").mkdir()
    options = RUN | {"watch": True, "output": "out.jsonl", "batch_size": 4}
    names = [f"{index}.png" for index in range(45)]
    for start in range(0, 45, 15):
        for name, image in zip(names[start : start + 15], pictures(15, seed=start), strict=True):
            (inbox / name).write_bytes(png(image))
        with mortal("inbox", **options):
            wait_for(lambda start=start: Path("out.jsonl").read_text().count("\n") >= start + 15)
        (inbox / names[start + 1]).unlink()  # as a consumer does, which shifts the numbers of a replay
    rows = read_output("out.jsonl")
    assert sorted(Path(row["path"]).name for row in rows) == sorted(names)
    assert [row["frame"] for row in rows] == sorted({row["frame"] for row in rows})
