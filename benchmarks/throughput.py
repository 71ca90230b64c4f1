"""Frames a second through each interface: a bare learner, `se.run` in one process, the command with Ray.

    python benchmarks/throughput.py DATA [METHOD]

Rates are taken from the first answer to the last, so starting up is shown apart.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import pyarrow.parquet as pq
import torch

import stream_engine as se


def timed(counts: Iterable[int], skip: int) -> tuple[float, float]:
    """Seconds to the first answer, and frames a second after the first `skip`."""
    started, frames, marks = time.perf_counter(), 0, []
    for count in counts:
        frames += count
        marks.append((time.perf_counter(), frames))
    (since, before), (until, _) = next(mark for mark in marks if mark[1] >= skip), marks[-1]
    return marks[0][0] - started, (frames - before) / (until - since)


def compare(
    title: str, source: Path, model: str, weights: Path | None, method: str, batch: int, frames: int
) -> None:
    learner = se.adapt(se.load_model(model, weights), method)
    images = torch.randint(0, 256, (batch, *learner.source.card.size, 3), dtype=torch.uint8).permute(
        0, 3, 1, 2
    )
    _, bare = timed((len(learner.step(images).classes) for _ in range(frames // batch)), batch)

    options = {
        "model": model,
        "weights": weights,
        "method": method,
        "batch_size": batch,
        "max_frames": frames,
    }
    _, local = timed((rows.num_rows for rows in se.run(source, ray=False, **options)), batch)

    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items() if value]
    command = [sys.executable, "-m", "stream_engine", "run", source, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as engine:
        first, ray = timed((1 for _ in engine.stdout), batch)
    print(
        f"{title:28}{batch:6}{bare:9,.0f}{local:9,.0f}{ray:9,.0f}{ray / bare:9.0%}{first:11.1f} s", flush=True
    )


def main() -> None:
    data, method = Path(sys.argv[1]), (*sys.argv[2:], "frozen")[0]
    small = (
        data / "cifar10-c/clean.parquet",
        "cifar-resnet20",
        data / "models/cifar10-resnet20.safetensors",
        method,
    )
    large = ("resnet18.a1_in1k", None, method)
    print(f"{method:28}{'batch':>6}{'step':>9}{'se.run':>9}{'Ray':>9}{'of step':>9}{'first row':>13}")
    compare("ResNet-20, WebP in Parquet", *small, 64, 6400)
    compare("ResNet-20, WebP in Parquet", *small, 1, 1000)
    with tempfile.TemporaryDirectory() as folder:
        for index, cell in enumerate(pq.read_table(data / "imagenet-val-20.parquet")["image"].to_pylist()):
            Path(folder, f"{index}.jpg").write_bytes(cell["bytes"])
        compare("ResNet-18, JPEG folder", Path(folder), *large, 32, 352)
    compare("ResNet-18, H.264 video", data / "videos/car-detection.mp4", *large, 32, 352)


if __name__ == "__main__":
    main()
