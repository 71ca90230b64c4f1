"""Folders and patterns, and mistakes in naming a source."""

import os
import unicodedata

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from media import fill, pictures, read, write_video
from stream_sources import SourceError, open_source, open_sources
from stream_sources.readers.listing import Names


def test_a_folder_is_read_in_natural_order_whatever_its_names(tmp_path):
    folder = tmp_path / "day [1]"
    images = fill(folder, ["é 1.png", "f2.PNG", "f10.png", os.fsdecode(b"g\xff.png")][::-1])[::-1]
    fill(folder, ["._f2.PNG", ".thumbnails/a.png", "Thumbs.db", "__MACOSX/f2.PNG", "@eaDir/f2.PNG/THUMB.png"])
    fill(folder, ["$RECYCLE.BIN/old.png", "desktop.ini", ".DS_Store"])
    (folder / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe.png")
    found = read(folder)
    assert [path.rpartition("/")[2] for path in found.path] == ["é 1.png", "f2.PNG", "f10.png", "g\\xff.png"]
    assert np.array_equal(found.images, images) and found.label == [-1] * 4 and not found.warnings


def test_a_pattern_leaves_stray_files_out(tmp_path):
    fill(tmp_path, ["a/1.png", "__MACOSX/a/1.png", "a/@eaDir/1.png/THUMB.png", "a/._1.png"])
    assert read(f"{tmp_path}/**/*.png").path == [f"{tmp_path}/a/1.png"]


@settings(max_examples=200, derandomize=True, database=None)
@given(
    st.lists(
        st.lists(
            st.tuples(st.text("aBé _", min_size=1, max_size=2), st.integers(0, 10**12)),
            min_size=1,
            max_size=3,
        )
    )
)
def test_names_sort_by_their_words_and_the_values_of_their_numbers(names):
    def text(name):
        return "".join(f"{word}{number:03}" for word, number in name)

    def key(name):
        return [(unicodedata.normalize("NFD", word).lower(), number) for word, number in name], text(name)

    assert list(Names(map(text, names), sort=True)) == list(map(text, sorted(names, key=key)))


def test_subfolders_are_labels_when_they_name_classes(tmp_path):
    fill(tmp_path, ["Dog/1.png", "cat/1.png", "unsorted/1.png"])
    assert read(tmp_path).label == read(f"{tmp_path}/*/*.png").label == [0, 1, -1]
    assert read(tmp_path / "cat").label == [-1]
    by_chance = read(tmp_path, names=["cat", "horse"])
    assert by_chance.label == [-1] * 3 and "not the model's classes" in by_chance.warnings


def test_images_listed_by_a_shell_make_one_stream(tmp_path):
    fill(tmp_path, ["shots/1.png", "shots/2.png"])
    sources = open_sources([*sorted(tmp_path.glob("shots/*")), write_video(tmp_path / "line.avi")])
    assert {source.name: source.total for source in sources} == {"shots": 2, "line": 20}


def test_a_damaged_image_is_skipped_counted_and_named(tmp_path):
    fill(tmp_path, ["1.png", "4.png"])
    whole = cv2.imencode(".jpg", pictures(1, (64, 64))[0])[1].tobytes()
    (tmp_path / "2.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "3.png").touch()
    found = read(tmp_path)
    assert found.frame == [0, 3] and found.dropped("unreadable") == 2 and found.error is None
    assert "2.jpg" in found.warnings and "3.png" in found.warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("absent.mp4", "absent.mp4 does not exist"),
        ("empty", "no images in empty"),
        ("*.png", "no images in"),
        ("notes.mp4", "Cannot open notes.mp4"),
        ("none.avi", "none.avi"),
        ("notes.parquet", "not Arrow data"),
        ("me:pw@127.0.0.1/x", "^A source looks like an address without a scheme"),
        ("97", "no camera at /dev/video97"),
        ("ftp://me:pw@127.0.0.1/x", "Cannot read ftp://127.0.0.1/x. An address must start with rtsp"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    write_video(tmp_path / "none.avi", count=0)
    for name in ("notes.mp4", "notes.parquet"):
        (tmp_path / name).write_text("some notes")
    with pytest.raises(SourceError, match=message):
        open_source(text)
