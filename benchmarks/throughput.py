"""Frames a second through each interface: a bare learner, and the engine in one process and with Ray.

    python benchmarks/throughput.py DATA [--method frozen] [CASE...]

The engine writes Parquet. Rates run from the first answer of every stream to the last, so starting up is
shown apart.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import stream_engine as se

MOBILE, VIT = "mobilenetv3_small_100.lamb_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
# case: (model, source, batch, frames in all, streams)
CASES = {
    "arrow-64": ("cifar-resnet20", "arrow", 64, 9600, 1),
    "arrow-16": ("cifar-resnet20", "arrow", 16, 4800, 1),
    "arrow-1": ("cifar-resnet20", "arrow", 1, 1000, 1),
    "twenty": ("cifar-resnet20", "arrow", 64, 12800, 20),
    "jpeg": ("resnet18.a1_in1k", "jpeg", 16, 320, 1),
    "video": ("resnet18.a1_in1k", "video", 16, 320, 1),
    "jpeg-1": ("resnet18.a1_in1k", "jpeg", 1, 120, 1),
    "mobilenet": (MOBILE, "jpeg", 64, 960, 1),
    "vit": (VIT, "jpeg", 16, 320, 1),
}


def timed(counts: Iterable[int], skip: int) -> tuple[float, float]:
    """Frames a second after the first `skip` batches, and the median milliseconds from one to the next."""
    marks = [(time.perf_counter(), count) for count in counts][skip - 1 :]
    steps = [later - earlier for (earlier, _), (later, _) in pairwise(marks)]
    return sum(count for _, count in marks[1:]) / sum(steps), 1000 * statistics.median(steps)


def make_sources(data: Path, folder: Path) -> dict[str, Path]:
    (photos := folder / "photos").mkdir()
    for index, cell in enumerate(pq.read_table(data / "imagenet-val-20.parquet")["image"].to_pylist()):
        (photos / f"{index}.jpg").write_bytes(cell["bytes"])
    cells = pq.read_table(data / "cifar10-c/clean.parquet")["image"].to_pylist()
    pixels = np.stack(
        [cv2.imdecode(np.frombuffer(c["bytes"], np.uint8), cv2.IMREAD_COLOR_RGB) for c in cells]
    )
    table = pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(pixels)})
    with pa.ipc.new_file(folder / "tensors.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=256)
    return {"jpeg": photos, "arrow": folder / "tensors.arrow", "video": data / "videos/car-detection.mp4"}


def compare(case: str, sources: dict[str, Path], weights: Path, method: str) -> None:
    model, source, batch, frames, streams = CASES[case]
    given = {"model": model, "weights": weights if model == "cifar-resnet20" else None}
    learner = se.adapt(se.load_model(*given.values()), method)
    images = torch.randint(0, 256, (batch, *learner.source.card.size, 3), dtype=torch.uint8).permute(
        0, 3, 1, 2
    )
    results = [timed((len(learner.step(images).classes) for _ in range(frames // batch // 2)), 1)]
    given |= {"method": method, "batch_size": batch, "max_frames": frames // streams, "overwrite": True}
    held = []

    def counts(ray: bool) -> Iterable[int]:
        output = sources["arrow"].with_name("rows.parquet")
        for index, rows in enumerate(se.run([sources[source]] * streams, ray=ray, output=output, **given)):
            if ray and index == 4 * streams:
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                held.append(sum(each.memory_info().rss for each in family if each.name().startswith("ray::")))
            yield rows.num_rows

    results += [timed(counts(ray), streams) for ray in (False, True)]
    (bare, own_ms), (local, _), (ray, ray_ms) = results
    added = f"{ray_ms - own_ms:9.1f}" if batch == 1 else " " * 9
    print(
        f"{case:10}{bare:8,.0f}{local:9,.0f}{ray:8,.0f}{ray / bare:9.0%}{added}{held[0] >> 20:12,}",
        flush=True,
    )


def first_output(*arguments: object) -> float:
    started, command = time.perf_counter(), [sys.executable, "-m", "stream_engine", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()
        seconds = time.perf_counter() - started
        process.stdout.read()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=[*CASES, "start"], help=", ".join([*CASES, "start"]))
    parser.add_argument("--method", default="frozen")
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        sources = make_sources(args.data, Path(folder))
        print(f"{args.method}, {torch.get_num_threads()} threads on {os.cpu_count()} cores")
        print(f"{'':10}{'step':>8}{'no Ray':>9}{'Ray':>8}{'of step':>9}{'added ms':>9}{'actors MiB':>12}")
        for case in (case for case in args.cases if case in CASES):
            compare(case, sources, args.data / "models/cifar10-resnet20.safetensors", args.method)
        if "start" in args.cases:
            first = first_output("run", sources["jpeg"], "--model", "resnet18.a1_in1k", "--max-frames", 32)
            print(f"--help: {first_output('--help'):.2f} s. The first row, with Ray: {first:.1f} s")


if __name__ == "__main__":
    main()
