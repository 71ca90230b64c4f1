"""The streams and models that `auto.py` measures."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from torch import nn

from stream_adapters import adapt, load_model
from stream_sources.shifts import build_order, corrupt, parse_domain, read_order

Array = NDArray[Any]
PHOTO_MODELS = {
    "resnet18": "resnet18.a1_in1k",
    "mobilenet": "mobilenetv3_small_100.lamb_in1k",
    "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}


@dataclass(frozen=True)
class Stream:
    """Frames [N, H, W, 3] in order. The error is averaged within each `group`, then over groups from 0 up."""

    images: Array
    labels: Array
    group: Array

    @classmethod
    def plain(cls, images: Array, labels: Array) -> Stream:
        return cls(images, labels, np.zeros(len(labels), int))

    @classmethod
    def joined(cls, parts: Sequence[Stream]) -> Stream:
        """One after the other, each as one group."""
        images, labels = np.concatenate([p.images for p in parts]), np.concatenate([p.labels for p in parts])
        return cls(images, labels, np.arange(len(parts)).repeat([len(part.labels) for part in parts]))

    def batches(self, size: int) -> Iterator[torch.Tensor]:
        yield from torch.from_numpy(self.images).permute(0, 3, 1, 2).split(size)

    def errors(self, classes: Array) -> list[float]:
        wrong = classes != self.labels
        return [100 * float(wrong[self.group == g].mean()) for g in np.unique(self.group[self.group >= 0])]


@cache
def read(path: Path) -> tuple[Array, Array]:
    table = pq.read_table(path)
    encoded = (np.frombuffer(cell["bytes"], np.uint8) for cell in table["image"].to_pylist())
    return np.array([cv2.imdecode(data, cv2.IMREAD_COLOR_RGB) for data in encoded]), np.array(table["label"])


def corrupted(images: Array, domain: str, seed: int = 0) -> Array:
    rng = np.random.default_rng(seed)
    return np.stack([corrupt(image, *parse_domain(domain), rng) for image in images])


def resnet20(shared: Path) -> nn.Module:
    return load_model("cifar-resnet20", weights=shared / "data/models/cifar10-resnet20.safetensors")


def reference(shared: Path, name: str) -> Stream:
    order = read_order(shared / f"reference/streams/{name}.parquet")
    images, labels = np.empty((len(order.row), 32, 32, 3), np.uint8), np.empty(len(order.row), int)
    for domain in np.unique(order.domain):
        here = order.domain == domain
        images[here], labels[here] = (
            column[order.row[here]] for column in read(shared / f"data/cifar10-c/{domain}.parquet")
        )
    if name.endswith("events"):
        return Stream(images, labels, np.where(order.event, 0, -1))
    return Stream(images, labels, labels) if name.endswith("rare") else Stream.plain(images, labels)


def generated(shared: Path, domains: Sequence[str], label_order: str, frames: int, seed: int) -> Stream:
    """Clean test images under each corruption in turn, grouped by visit."""
    images, labels = read(shared / "data/cifar10-c/clean.parquet")
    orders = [
        build_order(
            {domain: labels},
            domain_order="continual",
            label_order=label_order,
            frames_per_domain=frames,
            seed=1000 * seed + visit,
        ).row
        for visit, domain in enumerate(domains)
    ]
    shown = [corrupted(images[rows], domain, seed) for domain, rows in zip(domains, orders, strict=True)]
    return Stream(
        np.concatenate(shown), labels[np.concatenate(orders)], np.arange(len(domains)).repeat(frames)
    )


def inspection(
    shared: Path, good: int, defect: int, domains: Sequence[str], frames: int, seed: int = 0
) -> tuple[nn.Module, Stream]:
    """ResNet-20 cut down to one logit, defect against good, and a line on which 5% are single defects."""
    model = copy.deepcopy(resnet20(shared))
    old, new = model.get_submodule("linear"), nn.Linear(64, 1)
    new.load_state_dict({key: (v[defect] - v[good])[None] for key, v in old.state_dict().items()})
    model.set_submodule("linear", new)
    images, classes = read(shared / "data/cifar10-c/clean.parquet")
    rng = np.random.default_rng(seed)
    labels = np.zeros(frames * len(domains), int)
    labels[2 * rng.choice(len(labels) // 2, len(labels) // 20, replace=False)] = 1
    rows = np.empty_like(labels)
    for label, name in enumerate((good, defect)):
        rows[labels == label] = np.resize(
            rng.permutation(np.flatnonzero(classes == name)), (labels == label).sum()
        )
    shown = [
        corrupted(images[part], d, seed) for d, part in zip(domains, rows.reshape(-1, frames), strict=True)
    ]
    return model, Stream(np.concatenate(shown), labels, labels)


def in_turn(images: Array, labels: Array, domains: Sequence[str]) -> Stream:
    shown = np.concatenate([corrupted(images, domain) for domain in domains])
    return Stream(shown, np.tile(labels, len(domains)), np.arange(len(domains)).repeat(len(labels)))


def pans(photos: Array, labels: Array, size: int, steps: int) -> tuple[Array, Array]:
    """A window that slides over each photograph by a pixel a frame."""
    grown = [cv2.resize(photo, (size + steps,) * 2, interpolation=cv2.INTER_AREA) for photo in photos]
    top = steps // 2
    views = [photo[top : top + size, left : left + size] for photo in grown for left in range(steps)]
    return np.stack(views), labels.repeat(steps)


def turntable(shared: Path, backbone: str) -> tuple[nn.Module, Array, Array]:
    """A head fitted to every ninth view of the COIL objects, and the other views in turning order."""
    path = shared / "data/coil17.parquet"
    images, objects = read(path)
    labels = np.unique(objects, return_inverse=True)[1]
    order = np.lexsort((np.array(pq.read_table(path)["angle"]), labels))
    fitting = np.arange(len(order)) % 9 == 0
    model: Any = load_model(PHOTO_MODELS[backbone], size=128)
    source = adapt(model, "frozen").source
    with torch.no_grad(), source.features() as found:
        source(torch.from_numpy(images[order[fitting]]).permute(0, 3, 1, 2))
    model.reset_classifier(int(labels.max()) + 1)
    head, targets = model.get_classifier(), torch.from_numpy(labels[order[fitting]])
    nn.init.zeros_(head.weight), nn.init.zeros_(head.bias)
    optimizer = torch.optim.Adam(head.parameters(), lr=0.01, weight_decay=1e-3)
    with torch.enable_grad():
        for _ in range(200):
            optimizer.zero_grad()
            nn.functional.cross_entropy(head(found[0]), targets).backward()
            optimizer.step()
    return model, images[order[~fitting]], labels[order[~fitting]]


def trained(images: Array, labels: Array, norm: Callable[[int], nn.Module], epochs: int = 12) -> nn.Module:
    """A small network, trained here. It takes pixels with mean and std 0.5."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for before, after, stride in ((3, 16, 1), (16, 32, 2), (32, 64, 2), (64, 64, 2)):
        layers += [nn.Conv2d(before, after, 3, stride, 1), norm(after), nn.ReLU()]
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    pixels, classes = torch.from_numpy(images), torch.from_numpy(labels)
    inputs = pixels.permute(0, 3, 1, 2) / 127.5 - 1
    optimizer = torch.optim.AdamW(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=epochs * 100)
    with torch.enable_grad():
        for _ in range(epochs):
            for rows in torch.randperm(len(inputs)).chunk(100):
                optimizer.zero_grad()
                nn.functional.cross_entropy(net(inputs[rows]), classes[rows]).backward()
                optimizer.step()
                schedule.step()
    return net.eval()
