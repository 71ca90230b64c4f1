from pathlib import Path

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.random import default_rng

from stream_sources.errors import SourceError
from stream_sources.shifts import CORRUPTIONS, HELD_OUT, corrupt, domain_name, parse_domain
from stream_sources.shifts.blur import _scatter
from stream_sources.shifts.pixels import Pixels

CIFAR = Path(__file__).parents[3] / "shared" / "data" / "cifar10-c"
ALL = CORRUPTIONS + HELD_OUT


def scene(height: int, width: int) -> Pixels:
    """A read-only picture with both broad shapes and fine texture."""
    rng = default_rng(0)
    shapes = cv2.resize(rng.integers(20, 200, (7, 7, 3), dtype=np.uint8), (width, height))
    image: Pixels = shapes + rng.integers(0, 20, shapes.shape, dtype=np.uint8)
    image.flags.writeable = False
    return image


def grey(side: int, value: int = 128) -> Pixels:
    return np.full((side, side, 3), value, np.uint8)


def test_the_standard_order() -> None:
    assert " ".join(CORRUPTIONS) == (
        "gaussian_noise shot_noise impulse_noise defocus_blur glass_blur motion_blur zoom_blur snow frost "
        "fog brightness contrast elastic_transform pixelate jpeg_compression"
    )
    assert HELD_OUT == ("speckle_noise", "gaussian_blur", "saturate")


@pytest.mark.parametrize("name", ALL)
def test_any_shape_gives_a_fresh_image_decided_by_the_seed(name: str) -> None:
    for shape in [(1, 1), (3, 600), (32, 32), (97, 61), (230, 260)]:
        image = scene(*shape)[:, ::-1]
        for severity in range(1, 6):
            result = corrupt(image, name, severity, default_rng(1))
            assert (result.shape, result.dtype) == (image.shape, image.dtype)
            assert not np.shares_memory(result, image)
        assert np.array_equal(result, corrupt(image, name, 5, default_rng(1)))
        assert np.array_equal(image, scene(*shape)[:, ::-1])


# Elastic severities trade a large affine warp for local distortion, so they do not move pixels ever further.
@pytest.mark.parametrize("name", [name for name in ALL if name != "elastic_transform"])
@pytest.mark.parametrize("side", [32, 96, 224])
def test_severity_five_does_more_damage_than_one(name: str, side: int) -> None:
    image = scene(side, side)
    mild, severe = (
        sum(cv2.norm(image, corrupt(image, name, severity, default_rng(seed))) for seed in range(3))
        for severity in (1, 5)
    )
    assert 0 < mild < severe


@pytest.mark.parametrize(("side", "sigma"), [(24, 0.04), (32, 0.04), (128, 0.06), (224, 0.08), (300, 0.08)])
def test_strength_is_blended_between_the_tables_and_held_outside(side: int, sigma: float) -> None:
    noisy = corrupt(grey(side), "gaussian_noise", 1, default_rng(0))
    assert noisy.std() / 255 == pytest.approx(sigma, rel=0.05)
    assert noisy.mean() == pytest.approx(128, abs=0.7)


@pytest.mark.parametrize(("side", "sigma"), [(32, 1), (128, 3.5), (224, 6), (448, 12)])
def test_lengths_keep_growing_with_the_image(side: int, sigma: float) -> None:
    edge = grey(side, 0)
    edge[:, side // 2 :] = 255
    spread = np.diff(corrupt(edge, "gaussian_blur", 5, default_rng(0))[0, :, 0] / 255)
    assert np.sqrt(spread @ (np.arange(1, side) - side // 2) ** 2) == pytest.approx(sigma, rel=0.05)


def test_shot_noise_is_poisson() -> None:
    noisy = corrupt(grey(224, 85), "shot_noise", 5, default_rng(0))  # One photon expected, three for white.
    values, counts = np.unique(noisy, return_counts=True)
    assert values.tolist() == [0, 85, 170, 255]
    assert counts[:3] / noisy.size == pytest.approx(np.array([1, 1, 0.5]) / np.e, abs=0.005)


def test_impulse_noise_is_half_salt_and_half_pepper() -> None:
    values, counts = np.unique(corrupt(grey(224), "impulse_noise", 5, default_rng(0)), return_counts=True)
    assert values.tolist() == [0, 128, 255]
    assert counts / counts.sum() == pytest.approx([0.135, 0.73, 0.135], abs=0.005)


@pytest.mark.parametrize(
    "name", [*(n for n in ALL if "blur" in n), "contrast", "elastic_transform", "pixelate"]
)
def test_rearranging_light_leaves_a_flat_picture_flat(name: str) -> None:
    assert np.array_equal(corrupt(grey(224), name, 5, default_rng(0)), grey(224))


def test_colour_changes_match_worked_values() -> None:
    image = np.array([[[100, 60, 20], [0, 0, 0]]], np.uint8)
    assert corrupt(image, "brightness", 4, default_rng(0)).tolist() == [[[151, 91, 30], [51, 51, 51]]]
    assert corrupt(image, "contrast", 2, default_rng(0)).tolist() == [[[75, 45, 15], [25, 15, 5]]]
    assert corrupt(image, "saturate", 2, default_rng(0)).tolist() == [[[100, 96, 92], [0, 0, 0]]]


def test_pixelate_averages_boxes() -> None:
    image = scene(224, 224)
    means = image.reshape(56, 4, 56, 4, 3).mean(axis=(1, 3)).repeat(4, axis=0).repeat(4, axis=1)
    assert np.abs(corrupt(image, "pixelate", 5, default_rng(0)) - means).max() <= 0.5


def test_glass_scatter_equals_copying_one_pixel_at_a_time() -> None:
    height, width, reach = 20, 26, 3
    draws = default_rng(0).integers(
        4 * reach**2, size=(height - 2 * reach, width - 2 * reach), dtype=np.uint32
    )
    expected = np.arange(height * width).reshape(height, width)
    for y in range(height - reach, reach, -1):
        for x in range(width - reach, reach, -1):
            down, right = divmod(int(draws[y - reach - 1, x - reach - 1]), 2 * reach)
            expected[y, x] = expected[y + down - reach, x + right - reach]
    assert np.array_equal(_scatter(height, width, reach, default_rng(0)), expected.ravel())


def cifar(name: str) -> list[Pixels]:
    column = next(pq.ParquetFile(CIFAR / f"{name}.parquet").iter_batches(300))["image"]
    encoded = [np.frombuffer(data, np.uint8) for data in column.field("bytes").to_pylist()]
    return [np.asarray(cv2.imdecode(data, cv2.IMREAD_COLOR_RGB)) for data in encoded]


@pytest.mark.skipif(not CIFAR.exists(), reason="needs the shared CIFAR-10-C files")
def test_statistics_resemble_an_independent_regeneration() -> None:
    def statistics(images: list[Pixels]) -> list[float]:
        stack = np.array(images, np.float32)
        return [stack.mean(), stack.std(axis=(1, 2)).mean(), np.abs(np.diff(stack, axis=2)).mean()]

    clean, rng = cifar("clean"), default_rng(0)
    for name in CORRUPTIONS:
        ours = statistics([corrupt(image, name, 5, rng) for image in clean])
        assert ours == pytest.approx(statistics(cifar(name)), rel=0.15), name


def test_domain_names_round_trip() -> None:
    for text, parts in {"fog": ("fog", 5), "saturate:3": ("saturate", 3), "clean": ("clean", 0)}.items():
        assert parse_domain(text) == parts
        assert domain_name(*parts) == text
    assert np.array_equal(corrupt(scene(8, 8), *parse_domain("clean"), default_rng(0)), scene(8, 8))


@pytest.mark.parametrize(
    ("text", "message"),
    [("fogg", "mean 'fog'"), ("fog:6", "1 to 5"), ("fog:", "1 to 5"), ("fog:x", "'x'"), ("clean:2", "none")],
)
def test_bad_domains_are_explained(text: str, message: str) -> None:
    with pytest.raises(SourceError, match=message):
        parse_domain(text)


def test_bad_arguments_are_explained() -> None:
    for image in (grey(8).astype(float), grey(8)[..., 0], grey(8).T, grey(0)):
        with pytest.raises(SourceError, match="uint8 RGB"):
            corrupt(image, "fog", 1, default_rng(0))
    with pytest.raises(SourceError, match="1 to 5"):
        corrupt(grey(8), "fog", 0, default_rng(0))
