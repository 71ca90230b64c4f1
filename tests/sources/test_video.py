"""Recorded video as people really have it."""

import os

import numpy as np
import pytest

from media import ffmpeg, h264_clip, needs, read, write_video
from stream_sources import SourceError, open_source


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return h264_clip(tmp_path_factory.mktemp("video") / "clip.mp4", rate=30, seconds=2)


def test_video_is_rgb_whole_and_timed_by_position(tmp_path):
    found = read(write_video(tmp_path / "clip.avi"), size=(12, 12))
    assert found.frame == list(range(20)) and not found.warnings
    np.testing.assert_allclose(found.time, np.arange(20) / 10)
    np.testing.assert_allclose(found.images[:, 6, 8, 0], np.arange(20) * 10, atol=3)
    np.testing.assert_allclose(found.images[5, 6, 0], (255, 0, 0), atol=25)


def test_a_name_that_is_not_utf8(tmp_path):
    clean = read(path := write_video(tmp_path / "clip.avi"))
    found = read(path.rename(tmp_path / os.fsdecode(b"caf\xe9 1.AVI")))
    assert np.array_equal(found.images, clean.images) and found.path[0].endswith("caf\\xe9 1.AVI")


@needs("ffmpeg")
def test_rotated_video_is_upright(tmp_path, clip):
    ffmpeg("-i", clip, "-vf", "transpose=clock", "-qp", "0", tmp_path / "sideways.mp4")
    data = (tmp_path / "sideways.mp4").read_bytes()
    at = data.rindex(b"tkhd") + 44  # the track's matrix, which is how a phone says that it was turned
    matrix = np.array([0, -1 << 16, 0, 1 << 16, 0], ">i4").tobytes()
    (tmp_path / "phone.mp4").write_bytes(data[:at] + matrix + data[at + len(matrix) :])
    found, clean = (read(path, size=(18, 32)).images for path in (tmp_path / "phone.mp4", clip))
    assert np.abs(found.astype(int) - clean).mean() < 2


@needs("ffmpeg")
@pytest.mark.parametrize("suffix", [".mkv", ".mp4"])
def test_variable_rate_video_gives_each_frame_once_at_its_time(tmp_path, clip, suffix):
    kept = [0, 1, 2, 10, 30, 31, 59]
    select = "select=" + "+".join(f"eq(n\\,{number})" for number in kept)
    ffmpeg("-i", clip, "-vf", select, "-fps_mode", "vfr", "-qp", "0", path := tmp_path / f"motion{suffix}")
    found = read(path)
    assert np.array_equal(found.images, read(clip).images[kept]) and not found.error and not found.warnings
    np.testing.assert_allclose(found.time, np.array(kept) / 30, atol=0.001)
    assert read(path, fps=2).frame == [0, 4, 6]


@needs("ffmpeg")
@pytest.mark.parametrize(("fps", "step"), [(10, 3), (30, 1), (100, 1), (1, 30)])
def test_a_rate_limit_goes_by_timestamps_however_they_are_rounded(tmp_path, clip, fps, step):
    ffmpeg("-i", clip, "-c", "copy", tmp_path / "clip.mkv")
    found = read(tmp_path / "clip.mkv", fps=fps)
    assert found.frame == list(range(0, 60, step)) and found.dropped("rate_limit") == 60 - 60 // step
    assert np.array_equal(found.images, read(clip).images[::step])


@needs("ffmpeg")
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("a.mp4", "-movflags faststart"),
        ("a.mp4", "-movflags frag_keyframe+empty_moov"),
        ("a.mkv", ""),
        ("a.mkv", "-live 1"),
        ("a.avi", ""),
        ("a.ts", ""),
    ],
)
def test_a_video_cut_short_is_an_error_after_its_good_frames(tmp_path, clip, name, flags):
    ffmpeg("-i", clip, "-c", "copy", *flags.split(), path := tmp_path / name)
    whole, data = read(path), path.read_bytes()
    assert len(whole.frame) == 60 and not whole.error and not whole.warnings
    for share in (0.5, 0.9):
        path.write_bytes(data[: int(len(data) * share)])
        found = read(path)
        assert f"{name} is cut short" in found.error and 10 < len(found.frame) < 60
        assert np.array_equal(found.images[:-1], whole.images[: len(found.frame) - 1])


@needs("ffmpeg")
def test_a_stream_without_timestamps_is_timed_by_its_rate(tmp_path):
    found = read(h264_clip(tmp_path / "raw.h264", seconds=1), fps=5)
    assert found.frame == [0, 5, 10, 15, 20] and found.time == pytest.approx([0, 0.2, 0.4, 0.6, 0.8])


@needs("ffmpeg")
def test_sound_that_outlasts_the_picture_is_no_error(tmp_path, clip):
    ffmpeg("-i", clip, "-f", "lavfi", "-i", "sine=duration=5", "-c:v", "copy", tmp_path / "a.mkv")
    found = read(tmp_path / "a.mkv")
    assert len(found.frame) == 60 and not found.error


@needs("ffmpeg")
def test_damage_in_the_middle_is_counted_and_the_rest_is_read(tmp_path, clip):
    data = bytearray(clip.read_bytes())
    data[len(data) // 3 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 3)
    (tmp_path / "a.mp4").write_bytes(data)
    found = read(tmp_path / "a.mp4")
    assert found.dropped("unreadable") and found.time[-1] == pytest.approx(59 / 30)
    assert np.array_equal(found.images[-10:], read(clip).images[-10:])


@needs("ffmpeg")
def test_a_video_that_opens_but_has_no_frames_is_named_with_the_likely_cause(tmp_path, clip):
    ffmpeg("-i", clip, "-c", "copy", "-movflags", "faststart", path := tmp_path / "empty.mp4")
    path.write_bytes(path.read_bytes()[: path.read_bytes().index(b"mdat") + 4])
    with pytest.raises(SourceError, match=r"empty\.mp4 opens but has no frames.*codec"):
        open_source(path)
