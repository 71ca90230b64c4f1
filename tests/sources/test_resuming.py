"""A source opened at a batch's position goes on as if nothing had happened, or says why it cannot."""

import pickle
import threading
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from media import feed, fill, host, pictures, png, read, save_table, take_until, write_video
from stream_sources import Frame, Source, open_source
from stream_sources.feed import Position
from stream_sources.host import SourceHost

IMAGES = pictures(14)
BROKEN = {0, 4, 5, 6, 7, 13}
ENCODED = [b"" if number in BROKEN else png(image) for number, image in enumerate(IMAGES)]
TABLE = pa.table({"image": ENCODED, "label": [0, 1] * 7})
KINDS = ["folder", "parquet", "file", "stream", "video", "list", "table", "array", "plugin"]


class Plugin(Source):
    name = "plugin"

    def frames(self, reading):
        return (Frame(image, time=number / 10) for number, image in enumerate(IMAGES))


def make(kind, folder):
    if kind == "folder":
        for number, data in enumerate(ENCODED):
            (folder / f"{number}.png").write_bytes(data)
        return folder
    if kind == "video":
        return write_video(folder / "clip.avi", count=14)
    in_memory = {"list": ENCODED, "table": TABLE, "array": IMAGES, "plugin": Plugin()}
    return in_memory[kind] if kind in in_memory else save_table(TABLE, folder / "data.arrow", kind)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {kind: make(kind, tmp_path_factory.mktemp(kind)) for kind in KINDS}


def substance(found):
    return [
        (batch.rows, +batch.dropped, batch.position) for batch in found.batches if batch.rows or batch.dropped
    ]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(
    batch_size=st.integers(1, 12),
    max_frames=st.none() | st.integers(1, 16),
    fps=st.sampled_from([None, 3, 4.5]),
)
def test_resuming_after_any_batch_gives_the_batches_that_remain(sources, kind, batch_size, max_frames, fps):
    options = {"batch_size": batch_size, "max_frames": max_frames, "fps": fps}
    whole = read(sources[kind], **options)
    batches, answered, counted = substance(whole), 0, 0
    for index, (rows, dropped, position) in enumerate(batches):
        answered, counted = answered + len(rows), counted + len(rows) + dropped.total()
        rest = read(sources[kind], start=position, **options)
        assert position.frame == counted and substance(rest) == batches[index + 1 :]
        assert np.array_equal(rest.images, whole.images[answered:])
        assert rest.position == whole.position and rest.error is None
    assert counted == min(14, max_frames or 14)


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: fill(folder, ["0.png"]),
        lambda folder: (folder / "1.png").unlink(),
        lambda folder: (folder / "1.png").rename(folder / "2a.png"),
        lambda folder: fill(folder, [f"{number}.png" for number in range(1, 9)], seed=1),
        lambda folder: [(folder / f"{number}.png").unlink() for number in range(3, 9)],
    ],
)
def test_a_folder_that_changed_before_the_position_is_refused(tmp_path, change):
    fill(tmp_path, [f"{number}.png" for number in range(1, 9)])
    position = read(tmp_path, max_frames=4).position
    change(tmp_path)
    found = read(tmp_path, start=position)
    assert not found.frame and f"{tmp_path} has changed since its first 4 frames" in found.error


def test_files_and_rows_added_after_the_position_are_read(tmp_path):
    fill(tmp_path, ["1.png", "2.png"])
    table = save_table(TABLE[:3], tmp_path / "data.arrow", "stream")
    positions = read(tmp_path).position, read(table).position
    fill(tmp_path, ["3.png"])
    save_table(TABLE[:4], table, "stream")
    assert read(tmp_path, start=positions[0]).frame == [2] and read(table, start=positions[1]).frame == [3]


@pytest.mark.parametrize("kind", ["parquet", "file", "stream", "video"])
def test_a_replaced_file_is_refused(tmp_path, kind):
    position = read(path := make(kind, tmp_path), max_frames=3).position
    if kind == "video":
        write_video(path, count=14, size=(48, 48))
    else:
        save_table(TABLE[1:], path, kind)
    found = read(path, start=position)
    assert not found.frame and "has changed" in found.error


def test_an_iterator_is_numbered_on_and_loses_nothing():
    found = read(iter(IMAGES), start=read(IMAGES).position, max_frames=5)
    assert found.frame == list(range(14, 19)) and np.array_equal(found.images, IMAGES[:5])


@pytest.mark.parametrize("kind", ["folder", "parquet", "video"])
def test_identity_is_the_same_from_any_directory_and_process(sources, kind, monkeypatch):
    monkeypatch.chdir(sources[kind].parent)
    source = open_source(sources[kind].name)
    monkeypatch.chdir("/")
    source = pickle.loads(pickle.dumps(source))
    assert source.identity == str(sources[kind]) and source.seekable and not source.endless
    assert read(source).position.frame == 14


def test_a_feed_is_rewound_and_removed_while_another_is_taken(sources):
    with host(sources["folder"], batch_size=1) as one, closing(SourceHost({})) as empty:
        whole, other = read(sources["parquet"]), []
        thread = threading.Thread(target=lambda: other.append(take_until(one, lambda _: False)))
        thread.start()
        for start in (Position(), whole.batches[0].position):
            one.add("t", open_source(sources["parquet"]), feed(start=start))
            found = take_until(one, lambda found: found.frame, stream="t")
            assert found.frame[0] == min(number for number in whole.frame if number >= start.frame)
        one.remove("t")
        empty.remove("t")
        thread.join()
        with pytest.raises(KeyError):
            one.take("t")
    assert other[0].frame == whole.frame
