"""Images, folders, patterns and video files."""

import io
import os

import cv2
import numpy as np
import pytest
from PIL import Image

from media import pictures, png, read, write_video
from stream_sources import SourceError, open_source, open_sources
from stream_sources.images import Fit, decode
from support import DATA, needs_shared


def fill(folder, names):
    images = pictures(len(names))
    for name, image in zip(names, images, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(png(image))
    return images


def test_a_folder_is_read_in_natural_order_whatever_its_names(tmp_path):
    folder = tmp_path / "day [1]"
    images = fill(folder, ["é 1.png", "f2.PNG", "f10.png", os.fsdecode(b"g\xff.png")][::-1])[::-1]
    fill(folder, ["._f2.PNG", ".thumbnails/a.png", "Thumbs.db"])
    found = read(folder)
    assert [path.rpartition("/")[2] for path in found.path] == ["é 1.png", "f2.PNG", "f10.png", "g\\xff.png"]
    assert np.array_equal(found.images, images) and found.label == [-1] * 4 and not found.warnings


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


@pytest.mark.parametrize(("stored", "level"), [(4000, 250), (64000, 250)])
def test_twelve_and_sixteen_bit_images_keep_their_brightness(stored, level):
    data = cv2.imencode(".png", np.full((4, 4), stored, np.uint16))[1].tobytes()
    assert (decode(data) == level).all()


@needs_shared
def test_every_png_type_and_exif_rotation_reads():
    suite = read(DATA / "pngsuite")
    assert len(suite.frame) == 161 and not suite.warnings
    upright = read(DATA / "exif-orientation", size=(24, 36)).images.astype(float)
    assert len(upright) == 9 and np.abs(upright - upright[1]).mean((1, 2, 3)).max() < 3


@needs_shared
def test_stills_are_prepared_as_torchvision_prepares_them():
    from torchvision import transforms

    file = DATA / "exif-orientation" / "Landscape_1.jpg"
    expected = transforms.CenterCrop(224)(transforms.Resize(256)(Image.open(io.BytesIO(file.read_bytes()))))
    assert np.abs(Fit((224, 224), 0.875)(decode(file)).astype(float) - np.asarray(expected)).mean() < 4


def test_shrinking_does_not_alias_even_while_the_other_side_grows():
    stripes = np.zeros((10, 999, 3), np.uint8)
    stripes[:, ::2] = 255
    assert np.abs(Fit((32, 32))(stripes).astype(int) - 128).max() < 8


def test_video_is_rgb_whole_and_timed_by_position(tmp_path):
    found = read(write_video(tmp_path / "clip.avi"), size=(12, 12))
    assert found.frame == list(range(20)) and not found.warnings
    np.testing.assert_allclose(found.time, np.arange(20) / 10)
    np.testing.assert_allclose(found.images[:, 6, 8, 0], np.arange(20) * 10, atol=3)
    np.testing.assert_allclose(found.images[5, 6, 0], (255, 0, 0), atol=25)


def test_a_video_cut_short_is_reported(tmp_path):
    path = write_video(tmp_path / "clip.avi", count=100)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "cut short" in read(path).error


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
