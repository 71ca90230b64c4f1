"""The streams that `monitor.py` measures."""

from collections.abc import Iterator
from pathlib import Path

import auto_streams as streams
import cv2
import numpy as np
import pyarrow.parquet as pq
from auto_streams import Array, Stream

from stream_sources.shifts import CORRUPTIONS, HELD_OUT, build_order, read_order

# Corruptions that no fixed stream has, and milder forms of some that they do.
SHIFTS = (*HELD_OUT, "fog:4", "glass_blur:4", "snow:3", "contrast:4", "jpeg_compression:3", "pixelate:4")
DEVELOPMENT = {
    "shuffled": (SHIFTS, "continual", "shuffled"),
    "correlated": (SHIFTS[::-1], "continual", "dirichlet"),
    "runs": (SHIFTS[::3], "continual", "runs:8"),
    "dominant": (SHIFTS[1::3], "continual", "dominant:0.85"),
    "mixed": (SHIFTS, "mixed", "shuffled"),
    "clean shuffled": (["clean"], "recurring:2", "shuffled"),
    "clean correlated": (["clean"], "recurring:2", "dirichlet"),
    "clean dominant": (["clean"], "recurring:2", "dominant:0.85"),
}
CAMERA_FAULTS = ("gaussian_noise", "defocus_blur", "fog", "contrast", "brightness", "jpeg_compression")
Changing = tuple[str, Array, list[int]]  # a row of the table, frames, and the frames at which they change


def development(shared: Path) -> Iterator[tuple[str, Stream]]:
    """Streams of the test images that no clean fixed stream shows, grouped by corruption."""
    images, labels = streams.read(shared / "data/cifar10-c/clean.parquet")
    spare = labels.copy()
    for path in (shared / "reference/streams").glob("clean-*.parquet"):
        spare[read_order(path).row] = -1
    for seed, (name, (domains, domain_order, label_order)) in enumerate(DEVELOPMENT.items()):
        order = build_order(
            dict.fromkeys(domains, spare),
            domain_order=domain_order,
            label_order=label_order,
            frames_per_domain=2000 // len(domains) + 1 if domain_order == "mixed" else 1000,
            seed=seed,
        )
        shown = images[order.row]
        for domain in domains:
            shown[order.domain == domain] = streams.corrupted(shown[order.domain == domain], domain, seed)
        yield name, Stream(shown, labels[order.row], np.unique(order.domain, return_inverse=True)[1])


def fixed(shared: Path) -> Iterator[tuple[str, Stream]]:
    for path in sorted((shared / "reference/streams").glob("*.parquet")):
        yield path.stem, streams.reference(shared, path.stem)


def changing(shared: Path) -> Iterator[Changing]:
    """Streams with known changes, or with none."""
    for name, stream in fixed(shared):
        domains = read_order(shared / f"reference/streams/{name}.parquet").domain
        changes = [] if name == "shift-mixed" else np.flatnonzero(domains[1:] != domains[:-1]) + 1
        yield name, stream.images, list(changes)
    for seed, order in enumerate(["dirichlet", "sorted"] * 5):
        yield f"clean CIFAR-10, {order}", _reordered(shared, "clean", order, 10_000, seed), []
    for seed, domain in enumerate(CORRUPTIONS):
        parts = [_reordered(shared, name, "dirichlet", 1000, seed) for name in ("clean", domain)]
        yield f"clean, then a corruption/{domain}", np.concatenate(parts), [1000]
    yield "ImageNet, sorted", streams.read(shared / "data/imagenet-val-20.parquet")[0], []
    for name, frames in _videos(shared):
        yield name, frames, []
        for fault in CAMERA_FAULTS:
            spoiled = streams.corrupted(frames[700:1200], f"{fault}:3")
            yield f"{name}, then a fault/{fault}", np.concatenate([frames[:700], spoiled]), [700]


def _reordered(shared: Path, domain: str, label_order: str, frames: int, seed: int) -> Array:
    images, labels = streams.read(shared / f"data/cifar10-c/{domain}.parquet")
    order = build_order(
        {domain: labels},
        domain_order="continual",
        label_order=label_order,
        frames_per_domain=frames,
        seed=seed,
    )
    return images[order.row]


def _videos(shared: Path) -> Iterator[tuple[str, Array]]:
    """At 128 pixels. The objects come round in five orders, and the clips play back and forth."""
    path = shared / "data/coil17.parquet"
    images, objects = streams.read(path)
    turns = images[np.lexsort((np.array(pq.read_table(path)["angle"]), objects))].reshape(17, -1, 128, 128, 3)
    rng = np.random.default_rng(0)
    yield "COIL turntable", np.concatenate([turn for _ in range(5) for turn in rng.permutation(turns)])
    for path in sorted((shared / "data/videos").glob("*.mp4")):
        capture, frames = cv2.VideoCapture(str(path)), []
        while (frame := capture.read()[1]) is not None:
            frames.append(cv2.resize(frame, (128, 128), interpolation=cv2.INTER_AREA)[..., ::-1])
        yield path.stem, np.resize(np.stack(frames + frames[::-1]), (6000, 128, 128, 3))
