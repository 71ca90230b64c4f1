"""Small models and data that tests share."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
DATA = SHARED / "data"
RESNET20 = DATA / "models" / "cifar10-resnet20.safetensors"
needs_shared = pytest.mark.skipif(not DATA.is_dir(), reason="the shared data folder is absent")

PLAIN = {"mean": 0.5, "std": 0.25}
_SMALL = {"width": 16}
# Options that keep tests short, and let memories fill.
QUICKER = {
    "cotta": {"views": 2, "gate": 1},
    "vinil": _SMALL | {"memory": 96},
    "vinil-labels": {"memory": 96},
    "ssl-replay": _SMALL | {"memory": 96, "steps": 2},
    "lump": _SMALL,
    "cassle": _SMALL,
    "pfr": _SMALL | {"teacher": "average"},
}


def tiny_net(classes=5, seed=0):
    """A small BatchNorm network with uneven statistics and confident outputs."""
    torch.manual_seed(seed)
    net = nn.Sequential(
        *(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU()),
        *(nn.Conv2d(6, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.5), nn.Linear(8, classes)),
    )
    with torch.no_grad():
        net[-1].weight.mul_(40)
    return unsettle(net).eval()


def unsettle(net):
    """Give every BatchNorm statistics other than 0 and 1, so that a mistake with them shows."""
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 1.5)
    return net


def frames(count, seed=0, size=(12, 12)):
    """Noisy uint8 frames [N, 3, H, W], each of its own colour."""
    generator = torch.Generator().manual_seed(seed)
    colour = torch.randint(0, 160, (count, 3, 1, 1), generator=generator)
    return (colour + torch.randint(0, 96, (count, 3, *size), generator=generator)).byte()


def normalised(images):
    return (images / 255 - PLAIN["mean"]) / PLAIN["std"]


@cache
def cifar(domain, count):
    """The first images of a shared CIFAR-10 file, decoded without the product's sources."""
    table = pq.read_table(DATA / "cifar10-c" / f"{domain}.parquet").slice(0, count)
    encoded = (np.frombuffer(cell["bytes"], np.uint8) for cell in table["image"].to_pylist())
    images = np.stack([cv2.imdecode(data, cv2.IMREAD_COLOR_RGB) for data in encoded])
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def same(a, b):
    """Exact equality of nested tensors and plain values."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


def tensors_in(state):
    if isinstance(state, dict | list | tuple):
        values = state.values() if isinstance(state, dict) else state
        return [tensor for value in values for tensor in tensors_in(value)]
    return [state] if isinstance(state, torch.Tensor) else []
