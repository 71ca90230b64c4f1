"""Images as people really have them, regions, and resizing."""

import io
import struct
import subprocess
import zlib

import cv2
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from media import fill, needs, pictures, png, read, write_video
from stream_sources import Region, SourceError
from stream_sources.images import Fit, decode
from support import DATA, needs_shared

CLEAN = pictures(1, (12, 20))[0]
GREY = np.repeat(CLEAN[..., :1], 3, 2)
ALPHA = np.resize(np.array([0, 255, 128, 255], np.uint8), (12, 20))


def on_white(colour, alpha):
    return colour * (alpha[..., None] / 255) + (255 - alpha[..., None])


def saved(image, kind, **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file := io.BytesIO(), kind, **options
    )
    return file.getvalue()


def deep(samples, suffix=".png"):
    samples = samples.astype(np.uint16)
    return cv2.imencode(
        suffix, samples if samples.ndim == 2 else samples[..., [2, 1, 0, 3][: samples.shape[2]]]
    )[1].tobytes()


def turned():
    exif = Image.Exif()
    exif[274] = 6
    return exif


def palette():
    image = Image.fromarray(np.arange(240, dtype=np.uint8).reshape(12, 20))
    image.putpalette(CLEAN.tobytes())
    return image


RGBA, WIDE = np.dstack([CLEAN, ALPHA]), CLEAN.astype(np.uint16)
FORMS = {
    "grey": (lambda: saved(GREY[..., 0], "PNG"), GREY),
    "palette": (lambda: saved(palette(), "PNG"), CLEAN),
    "gif": (lambda: saved(palette(), "GIF"), CLEAN),
    "bmp": (lambda: saved(CLEAN, "BMP"), CLEAN),
    "cmyk tiff": (lambda: saved(Image.fromarray(CLEAN).convert("CMYK"), "TIFF"), CLEAN),
    "cmyk jpeg": (lambda: saved(Image.fromarray(CLEAN).convert("CMYK"), "JPEG", quality=100), CLEAN),
    "opaque alpha": (lambda: saved(Image.fromarray(CLEAN).convert("RGBA"), "PNG"), CLEAN),
    "16-bit png": (lambda: deep(WIDE * 257), CLEAN),
    "16-bit tiff": (lambda: deep(WIDE * 257, ".tif"), CLEAN),
    "dark 16-bit": (lambda: deep(WIDE // 20 * 257), CLEAN // 20),
    "12-bit png": (lambda: deep(WIDE * 16), CLEAN),
    "12-bit grey tiff": (lambda: deep(WIDE[..., 0] * 16, ".tif"), GREY),
    "12-bit pgm": (lambda: b"P5 20 12 4095 " + (WIDE[..., 0] * 16).astype(">u2").tobytes(), GREY),
    "12-bit array": (lambda: WIDE * 16, CLEAN),
    "12-bit pillow": (lambda: Image.fromarray(WIDE[..., 0] * 16), GREY),
    "12-bit tensor column": (
        lambda: pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(WIDE[None] * 16)}),
        CLEAN,
    ),
    "12-bit with alpha": (
        lambda: deep(np.dstack([WIDE * 16, ALPHA * np.uint16(257)])),
        on_white(CLEAN, ALPHA),
    ),
    "16-bit tiff with alpha": (lambda: deep(RGBA * np.uint16(257), ".tif"), on_white(CLEAN, ALPHA)),
    "grey with alpha": (lambda: saved(RGBA[..., [0, 3]], "PNG"), on_white(GREY, ALPHA)),
    "alpha array": (lambda: RGBA, on_white(CLEAN, ALPHA)),
    "alpha pillow": (lambda: Image.fromarray(RGBA), on_white(CLEAN, ALPHA)),
    "turned pillow": (lambda: Image.open(io.BytesIO(saved(np.rot90(CLEAN), "PNG", exif=turned()))), CLEAN),
}
for kind in ("PNG", "WEBP", "TIFF"):
    FORMS[f"turned {kind}"] = (
        lambda kind=kind: saved(np.rot90(CLEAN), kind, lossless=True, exif=turned()),
        CLEAN,
    )
    FORMS[f"turned {kind} with alpha"] = (
        lambda kind=kind: saved(np.rot90(RGBA), kind, lossless=True, exact=True, exif=turned()),
        on_white(CLEAN, ALPHA),
    )


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_picture(form):
    make, expected = FORMS[form]
    found = read([make()], size=(12, 20))
    assert not found.warnings and not found.error
    np.testing.assert_allclose(found.images[0], expected, atol=3 if "jpeg" in form else 1)


def test_mixed_sizes_come_to_one():
    found = read([png(np.full((*size, 3), 90, np.uint8)) for size in [(1, 1), (8, 8), (5, 300), (640, 9)]])
    assert found.images.shape == (4, 8, 8, 3) and (found.images == 90).all()


def test_twelve_bit_frames_share_one_scale_however_dark():
    found = read([deep(np.full((8, 8), level)) for level in (4095, 160, 1600, 16)])
    assert found.images[:, 0, 0, 0].tolist() == [255, 10, 100, 1] and not found.warnings


def test_a_sixteen_bit_stream_does_not_flare_up_at_dusk_even_after_resuming():
    dusk = [deep(np.full((8, 8), level)) for level in [51200] * 8 + [5000, 4000, 1000]]
    found = read(dusk)
    assert found.images[7:, 0, 0, 0].tolist() == [200, 19, 15, 3] and "read as 16-bit" in found.warnings
    assert np.array_equal(read(dusk, start=found.batches[0].position).images, found.images[4:])


def test_a_few_images_of_each_depth_are_each_read_as_they_are():
    found = read([deep(WIDE * 257), deep(WIDE * 16)], size=(12, 20))
    assert (found.images == CLEAN).all() and "read as 12-bit" in found.warnings


@pytest.mark.parametrize("side", [10_001, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(png(CLEAN))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    assert "more than 100,000,000 pixels" in read([bytes(data)]).warnings


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM"])
def test_no_part_of_an_image_passes_for_the_whole(kind):
    for image in [CLEAN, RGBA] if kind in ("PNG", "WEBP", "TIFF") else [CLEAN]:
        whole = saved(image, kind)
        parts = [whole[: len(whole) * tenths // 10] for tenths in range(10)]
        assert read(parts).dropped("unreadable") == 10


def by_ffmpeg(files, folder):
    """Each file as RGBA, from a decoder that shares no code with the product's."""
    inputs = [word for file in files for word in ("-i", file)]
    outputs = [
        word
        for index in range(len(files))
        for word in (
            "-map",
            f"{index}:v",
            "-f",
            "rawvideo",
            "-pix_fmt",
            "rgba",
            "-sws_dither",
            "none",
            folder / f"{index}",
        )
    ]
    subprocess.run(["ffmpeg", "-v", "error", *inputs, *outputs], check=True)
    return [np.fromfile(folder / f"{index}", np.uint8) for index in range(len(files))]


@needs_shared
@needs("ffmpeg")
def test_the_png_suite_reads_as_ffmpeg_reads_it(tmp_path):
    files = sorted((DATA / "pngsuite").glob("*.png"))
    errors = {}
    for file, values in zip(files, by_ffmpeg(files, tmp_path), strict=True):
        rgba = values.reshape(*(found := decode(file)).shape[:2], 4).copy()
        if file.stem == "tbbn0g04":  # ffmpeg ignores its tRNS chunk, which makes level 15 of 15 transparent
            rgba[rgba[..., 0] == 255, 3] = 0
        errors[file.stem] = np.abs(found - on_white(rgba[..., :3], rgba[..., 3])).max()
    assert len(errors) == 161 and not {name: error for name, error in errors.items() if error > 2}


@pytest.mark.parametrize("mode", ["L", "I;16", "RGB"])
def test_a_transparent_level_does_not_show(mode):
    levels = np.array([[10, 20]], np.uint8)
    image = (
        Image.fromarray(levels * np.uint16(257)) if mode == "I;16" else Image.fromarray(levels).convert(mode)
    )
    assert decode(saved(image, "PNG", transparency=image.getpixel((0, 0))))[0, :, 0].tolist() == [255, 20]


@needs_shared
def test_every_exif_orientation_is_upright():
    found = read(DATA / "exif-orientation", size=(24, 36)).images.astype(float)
    upright = Image.open(DATA / "exif-orientation" / "Landscape_1.jpg").resize((36, 24), Image.BOX)
    assert len(found) == 9 and np.abs(found - np.asarray(upright)).mean((1, 2, 3)).max() < 3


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


@pytest.mark.parametrize(
    "given", ["5,3,10,6", " 5, 3, 10, 6 ", [5, 3, 10, 6], ".25,.25,.5,.5", (0.25, "0.25", 0.5, 0.5)]
)
def test_a_region_in_pixels_or_fractions(given):
    assert np.array_equal(
        read([png(CLEAN)], size=(6, 10), region=Region.parse(given)).images[0], CLEAN[3:9, 5:15]
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("1,2,3", "X,Y,W,H"),
        ("a,b,c,d", "X,Y,W,H"),
        (7, "X,Y,W,H"),
        ("-1,0,5,5", "0 or more"),
        ("0,0,nan,5", "0 or more"),
        ("3,3,0,5", "above 0"),
        ("0.5,0,100,100", "mixes pixels and fractions"),
        ("0.5,0,0.6,1", "leaves the picture"),
    ],
)
def test_a_wrong_region_is_named(given, message):
    with pytest.raises(SourceError, match=message):
        Region.parse(given)


@settings(max_examples=100, derandomize=True, database=None)
@given(start=st.integers(0, 999), length=st.integers(1, 1000))
def test_a_region_in_fractions_survives_its_text_and_is_never_empty(start, length):
    region = Region(start / 1000, 0, min(length, 1000 - start) / 1000, 1)
    assert Region.parse(str(region)) == region and region(CLEAN).size


def test_a_region_outside_the_picture_ends_a_video_but_skips_one_still(tmp_path):
    region = Region.parse("0,0,12,12")
    assert "which is 48x32" in read(write_video(tmp_path / "v.avi"), region=Region.parse("40,0,12,12")).error
    fill(tmp_path, ["1.png"])
    (tmp_path / "2.png").write_bytes(png(CLEAN))
    found = read(tmp_path, region=region)
    assert found.frame == [1] and "1.png: the region 0,0,12,12 leaves the picture" in found.warnings
