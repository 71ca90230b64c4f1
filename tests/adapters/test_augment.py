"""The fused augmentation against torchvision's separate steps."""

import random

import pytest
import torch
import torchvision.transforms.functional as T

from stream_adapters.parts import augment as ours
from support import frames

IMAGES = frames(6, size=(20, 32)) / 255


@pytest.mark.parametrize(
    ("change", "reference", "factors"),
    [
        (ours.brightness, T.adjust_brightness, (0.6, 1.4)),
        (ours.contrast, T.adjust_contrast, (0.7, 1.3)),
        (ours.saturation, T.adjust_saturation, (0.5, 1.5)),
        (ours.hue, T.adjust_hue, (-0.06, 0.0, 0.06)),
        (ours.gamma, T.adjust_gamma, (0.7, 1.3)),
    ],
)
def test_colour_changes(change, reference, factors):
    corners = torch.cartesian_prod(*[torch.tensor([0, 0.5, 1])] * 3).T.reshape(1, 3, 3, 9)
    for images in (IMAGES, corners):
        for factor in factors:
            found = change(images.clone(), factor).clamp(0, 1)
            torch.testing.assert_close(found, reference(images, factor), atol=1e-4, rtol=0)


@pytest.mark.parametrize("mirror", [False, True])
def test_one_warp_equals_pad_affine_crop_flip(mirror):
    padded = T.pad(IMAGES, [16, 16], padding_mode="edge")
    expected = T.center_crop(
        T.affine(padded, 12, [3, -2], 0.93, [0, 0], T.InterpolationMode.BILINEAR), [20, 32]
    )
    placement = ours.placement(20, 32, degrees=12, scale=0.93, shift=(3, -2), mirror=mirror)
    found = ours.warp(IMAGES.contiguous()[None], torch.tensor([placement]), "border")[0]
    torch.testing.assert_close(found, expected.flip(3) if mirror else expected, atol=1e-4, rtol=0)


def test_blur():
    expected = T.gaussian_blur(T.pad(IMAGES, [2], padding_mode="edge"), [5, 5], [0.5])[..., 2:-2, 2:-2]
    found = ours.blur(IMAGES.clone(), torch.tensor(ours.side_tap(0.5)))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_views_are_seeded_in_range_and_leave_the_input():
    images = IMAGES.clone()
    a, b, c = (ours.augment(images, "strong", random.Random(seed)) for seed in (0, 0, 1))
    assert torch.equal(a, b) and not torch.equal(a, c) and torch.equal(images, IMAGES)
    assert a.shape == images.shape and 0 <= a.min() < a.max() <= 1


@pytest.mark.parametrize("kind", ["strong", "flip", "none"])
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(("images", "count"), [(1, 2), (6, 3), (5, 32), (20, 2)])
def test_views_together_equal_views_in_turn(kind, plain, images, count):
    batch, together, in_turn = frames(images, size=(20, 32)) / 255, random.Random(0), random.Random(0)
    expected = torch.cat([ours.augment(batch, kind, in_turn, plain=plain) for _ in range(count)])
    found = ours.views(batch, kind, together, count, plain=plain)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert together.getstate() == in_turn.getstate()
