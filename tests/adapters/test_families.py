"""Swapping layers must not change what a model computes."""

from functools import partial

import pytest
import timm
import torch
import torchvision
from torch import nn

from stream_adapters import AdapterError, adapt
from stream_adapters.parts.instance_aware import InstanceAware
from support import PLAIN, frames, normalised, tiny_net, unsettle

FAMILIES = {
    "resnet": partial(timm.create_model, "resnet18"),
    "efficientnet": partial(timm.create_model, "efficientnet_b0"),
    "mobilenetv3": partial(timm.create_model, "mobilenetv3_small_100"),
    "torchvision-mobilenetv3": torchvision.models.mobilenet_v3_small,
    "groupnorm-resnet": partial(timm.create_model, "resnet18", norm_layer="groupnorm"),
    "convnext": partial(timm.create_model, "convnext_atto"),
    "vit": partial(timm.create_model, "vit_tiny_patch16_224", img_size=(32, 48), depth=3),
}
WITHOUT_BATCH_NORM = ("groupnorm-resnet", "convnext", "vit")


@pytest.fixture(params=FAMILIES, scope="module")
def family(request):
    """A random network whose statistics are those of its input, so that its logits depend on the image."""
    torch.manual_seed(0)
    net = FAMILIES[request.param](num_classes=7)
    torch.optim.swa_utils.update_bn([normalised(frames(32, 1, (32, 48)))], net)
    return request.param, net.eval()


def test_with_adaptation_off_outputs_are_the_originals(family):
    name, net = family
    images = frames(6, size=(32, 48))
    with torch.no_grad():
        expected = net(normalised(images))
    assert (expected[0] - expected[1]).abs().max() > 0.005
    off = {"frozen": {}, "tent": {}, "cotta": {}}  # six frames are answered with the stored statistics
    if name not in WITHOUT_BATCH_NORM:
        off |= {"norm": {}, "note": {"kappa": 1e9}}
    for method, options in off.items():
        found = adapt(net, method, **PLAIN, **options).predict(images).logits
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3, msg=f"{method} changed {name}")


def test_every_method_learns_or_says_at_once_that_it_cannot(family):
    name, net = family
    quick = {"tent": {}, "cotta": {"views": 1}, "norm": {}, "note": {"update_every": 16}}
    for method, options in quick.items():
        if name in WITHOUT_BATCH_NORM and method in ("norm", "note"):
            with pytest.raises(AdapterError, match=f"'{method}' does not apply.*BatchNorm"):
                adapt(net, method, **PLAIN)
            continue
        learner = adapt(net, method, **PLAIN, **options)
        before = learner.predict(frames(2, size=(32, 48))).logits
        learner.step(frames(16, 5, (32, 48)))
        after = learner.predict(frames(2, size=(32, 48))).logits
        assert learner.version == 1 and after.isfinite().all() and not torch.equal(before, after)


def test_a_batch_norm_that_does_more_is_refused():
    class Doubling(nn.BatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    net = tiny_net()
    net[1] = Doubling(6).eval()
    with pytest.raises(AdapterError, match=r"layer 1 \(Doubling\) does more"):
        adapt(net, "norm", **PLAIN)


def test_batch_norm_without_scale_and_shift_is_swapped_too():
    net = tiny_net()
    net[1] = unsettle(nn.BatchNorm2d(6, affine=False)).eval()
    learner = adapt(net, "note", **PLAIN, kappa=1e9)
    assert isinstance(learner.model.net[1], InstanceAware)
    torch.testing.assert_close(
        learner.step(frames(64)).logits, net(normalised(frames(64))), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("size", [None, 12])
@pytest.mark.parametrize("method", ["frozen", "cotta", "note"])
def test_a_model_that_flattens_with_view_works(method, size):
    class Classic(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), nn.Linear(400, 3)

        def forward(self, x):
            return self.head(self.body(x).view(len(x), -1))

    learner = adapt(Classic(), method, **PLAIN, size=size)
    assert all(learner.step(frames(64, seed)).probs.shape == (64, 3) for seed in range(2))


def test_a_model_without_normalisation_cannot_be_tented():
    net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    with pytest.raises(AdapterError, match="'tent' does not apply"):
        adapt(net, "tent", **PLAIN)


def test_the_head_is_the_last_layer_to_run_not_the_last_declared():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body, self.unused = nn.Linear(7, 3), nn.Conv2d(3, 7, 3), nn.Linear(2, 9)

        def forward(self, x):
            return self.head(self.body(x).mean((2, 3)))

    out = adapt(HeadFirst(), "lame", **PLAIN, size=12).step(frames(4))
    assert (out.probs.shape, out.features.shape) == ((4, 3), (4, 7))
