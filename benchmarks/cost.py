"""Each learner's time per frame in F: one eager float32 forward pass of the unmodified model.

python benchmarks/cost.py DATA [METHOD...] [--compile] [--precision bfloat16]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import pyarrow.parquet as pq
import torch

import stream_adapters as sa


def seconds_per_batch(
    step: Callable[[torch.Tensor], object], batches: list[torch.Tensor], least: float
) -> float:
    start, done = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < least or (done * len(batches[0])) % 64:
        step(batches[done % len(batches)])
        done += 1
    return elapsed / done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with cifar10-c/ and models/")
    parser.add_argument("methods", nargs="*", default=sa.method_names())
    parser.add_argument("--model", default="cifar-resnet20")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--precision", default="float32")
    args = parser.parse_args()

    small = args.model == "cifar-resnet20"
    model = sa.load_model(args.model, args.data / "models/cifar10-resnet20.safetensors" if small else None)
    file = args.data / ("cifar10-c/gaussian_noise.parquet" if small else "photos-ccby.parquet")
    cells = pq.read_table(file)["image"][:512].to_pylist()
    images = np.stack(
        [cv2.imdecode(np.frombuffer(c["bytes"], np.uint8), cv2.IMREAD_COLOR_RGB) for c in cells]
    )
    batches = list(torch.from_numpy(images).permute(0, 3, 1, 2).split(args.batch_size))
    floats = [(batch / 127.5 - 1).contiguous() for batch in batches]

    # On CIFAR, CoTTA's gate is held open, so that every batch pays for the anchor and all 32 views.
    options = {"cotta": {"gate": 0.9999}} if small else {}
    steps = {
        name: sa.adapt(
            model, name, compile=args.compile, precision=args.precision, **options.get(name, {})
        ).step
        for name in args.methods
    }
    forward = torch.no_grad()(model)
    starts = {}
    for name, step in steps.items():
        started = time.perf_counter()
        for batch in batches[: max(3, 128 // args.batch_size)]:
            step(batch)
        starts[name] = time.perf_counter() - started
    costs: dict[str, list[float]] = {name: [] for name in steps}
    units = []
    for _ in range(args.rounds):
        for name, step in steps.items():
            units.append(seconds_per_batch(forward, floats, 0.4))
            costs[name].append(seconds_per_batch(step, batches, 0.8) / units[-1])

    rate = args.batch_size / statistics.median(units)
    print(
        f"{args.model}, batch {args.batch_size}, {torch.get_num_threads()} threads: F is {rate:,.0f} frames/s"
    )
    for name, rounds in costs.items():
        spread = f"({min(rounds):.2f} to {max(rounds):.2f})"
        print(f"{name:8}{statistics.median(rounds):7.2f} F   {spread}, after {starts[name]:.0f} s to start")


if __name__ == "__main__":
    main()
