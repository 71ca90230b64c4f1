"""A watched folder, written to as other programs write."""

import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from media import fill, host, pictures, png, take_until
from stream_sources import SourceError, open_source
from stream_sources.feed import Position
from stream_sources.readers import watch

IMAGES = pictures(6, (64, 64))


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr("stream_sources.host.POLL_SECONDS", 0.02)


def watching(folder, give_up=30, **options):
    return host(watch.WatchedFolder(str(folder), poll=0.005, give_up=give_up), **options)


def names(found, folder):
    return [os.path.relpath(path, folder) for path in found.path]


def until(sources, name):
    return take_until(sources, lambda found: any(path.endswith(name) for path in found.path), seconds=20)


def test_what_is_there_comes_in_natural_order_and_a_partial_batch_does_not_wait(tmp_path):
    source = open_source(tmp_path, watch=True)
    assert source.endless and source.seekable and not source.live
    images = fill(tmp_path, ["dog/f10.png", "dog/f2.PNG", "cat/1.png", "dog/._f2.PNG", "dog/f3.png.part"])
    with host(source, batch_size=64) as sources:
        found = until(sources, "f10.png")
    assert names(found, tmp_path) == ["cat/1.png", "dog/f2.PNG", "dog/f10.png"] and found.label == [0, 1, 1]
    assert np.array_equal(found.images, images[2::-1]) and not found.batches[-1].last


def test_half_written_renamed_and_vanishing_files(tmp_path):
    whole = png(IMAGES[0])
    with watching(tmp_path, size=(64, 64)) as sources:
        for name in ("slow.png", "gone.png", "moved.tmp"):
            (tmp_path / name).write_bytes(whole if name == "moved.tmp" else whole[:5000])
        fill(tmp_path, ["y.png"])
        first = until(sources, "y.png")
        (tmp_path / "gone.png").unlink()
        (tmp_path / "y.png").chmod(0o600)
        with (tmp_path / "slow.png").open("ab") as file:
            file.write(whole[5000:])
        os.utime(tmp_path / "moved.tmp", (0, 0))
        (tmp_path / "moved.tmp").rename(tmp_path / "z.png")
        second = until(sources, "z.png")
    assert names(first, tmp_path) == ["y.png"] and names(second, tmp_path) == ["slow.png", "z.png"]
    assert (second.images == IMAGES[0]).all() and second.frame == [1, 2]
    assert not first.warnings + second.warnings and not first.dropped("unreadable") + second.dropped(
        "unreadable"
    )


def test_a_file_that_is_never_finished_is_counted_once_even_across_a_restart(tmp_path):
    (tmp_path / "a.png").write_bytes(png(IMAGES[0])[:5000])
    fill(tmp_path, ["b.png"])
    with watching(tmp_path) as sources:
        position = until(sources, "b.png").position
    with watching(tmp_path, give_up=0.05, start=position) as sources:
        found = take_until(sources, lambda found: found.dropped("unreadable"))
    fill(tmp_path, ["c.png"])
    with watching(tmp_path, give_up=0, start=found.position) as sources:
        after = until(sources, "c.png")
    assert "a.png" in found.warnings and not found.frame and after.frame == [2] and not after.warnings


def test_a_file_written_anew_under_its_old_name_is_a_new_frame(tmp_path):
    with watching(tmp_path, size=(64, 64)) as sources:
        for image in IMAGES[:3]:
            (tmp_path / "latest.png").write_bytes(png(image))
            assert np.array_equal(until(sources, "latest.png").images, [image])


def test_a_folder_that_goes_away_and_returns_is_not_read_again(tmp_path):
    fill(folder := tmp_path / "in", ["day/1.png"])
    with watching(folder) as sources:
        until(sources, "1.png")
        folder.rename(tmp_path / "away")
        take_until(sources, lambda found: "Cannot list" in found.warnings)
        fill(tmp_path / "away", ["day/2.png"])
        (tmp_path / "away").rename(folder)
        assert names(until(sources, "2.png"), folder) == ["day/2.png"]


def test_a_restart_before_the_share_is_mounted_doubles_nothing(tmp_path):
    fill(tmp_path, ["share/1.png", "share/day/2.png"])
    (tmp_path / "empty").mkdir()
    (folder := tmp_path / "in").symlink_to("share")
    with watching(folder) as sources:
        position = take_until(sources, lambda found: len(found.frame) == 2).position
    folder.unlink()
    folder.symlink_to("empty")
    with watching(folder, start=position) as sources:
        take_until(sources, lambda found: len(found.batches) > 3)
        fill(tmp_path, ["share/day/3.png"])
        folder.unlink()
        folder.symlink_to("share")
        assert names(until(sources, "3.png"), folder) == ["day/3.png"]


def test_an_old_folder_moved_in_while_stopped_is_read(tmp_path):
    fill(tmp_path, ["old/1.png"])
    fill(folder := tmp_path / "in", ["2.png"])
    with watching(folder) as sources:
        position = until(sources, "2.png").position
    (tmp_path / "old").rename(folder / "old")
    with watching(folder, start=position) as sources:
        assert names(until(sources, "1.png"), folder) == ["old/1.png"]


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    order=st.permutations([f"{folder}{number}.png" for folder in ("", "a/") for number in range(8)]),
    steps=st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6), st.booleans()), max_size=5),
)
def test_nothing_is_lost_or_doubled_whenever_it_stops_and_whatever_arrives_meanwhile(order, steps):
    with tempfile.TemporaryDirectory() as name:
        folder, position, seen, written = Path(name), Position(), [], 0
        for arrive, wanted, tidy in [*steps, (16, 16, False)]:
            time.sleep(0.012)  # a restart takes longer than a tick of the file system's clock
            fill(folder, order[written : written + arrive])
            written = min(16, written + arrive)
            with watching(folder, start=position, max_frames=min(written, len(seen) + wanted)) as sources:
                found = take_until(sources, lambda _: False, seconds=20)
            position, seen = found.position, seen + names(found, folder)
            for done in seen if tidy else ():
                (folder / done).unlink(missing_ok=True)
        assert sorted(seen) == sorted(order) and position.frame == 16


def test_a_busy_writer_and_a_cleaner_leave_the_cursor_small(tmp_path):
    def write():
        for number in range(300):
            (tmp_path / f"day{number // 50}").mkdir(exist_ok=True)
            with (tmp_path / f"day{number // 50}" / f"{number}.png").open("wb", buffering=0) as file:
                file.write((data := png(IMAGES[number % 6]))[:999])
                time.sleep(0.001)
                file.write(data[999:])

    with watching(tmp_path, batch_size=16, size=(64, 64)) as sources:
        (writer := threading.Thread(target=write)).start()
        found = take_until(sources, lambda found: len(found.frame) >= 300)
        writer.join()
        for day in tmp_path.iterdir():
            shutil.rmtree(day)
        fill(tmp_path, ["last.png"])
        last = until(sources, "last.png")
    numbers = [int(Path(path).stem) for path in found.path]
    assert sorted(numbers) == list(range(300)) and np.array_equal(found.images, IMAGES[np.array(numbers) % 6])
    assert last.frame == [300] and len(last.position.cursor) < 80


def test_a_pattern_cannot_be_watched(tmp_path):
    with pytest.raises(SourceError, match="Name its folder"):
        open_source(f"{tmp_path}/*.png", watch=True)
