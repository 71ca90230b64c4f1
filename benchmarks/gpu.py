"""Check every learner on a GPU against the CPU, and time it. It needs no Ray and no download.

    python benchmarks/gpu.py [METHOD...] [--weights FILE] [--stream FILE...] [--only check|time] [--jobs N]

check  the GPU, with CUDA graphs, against the CPU
time   a plain eager float32 loop, then CUDA graphs with each of `--paths`: speed, waits and answers

Without weights, ResNet-20 is random, as ResNet-50 always is. The images are the demo's photographs, or for
comparing errors those of labelled Parquet streams of CIFAR-10.
"""

import argparse
import fcntl
import io
import multiprocessing
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import pyarrow.parquet as pq
import timm
import torch
from plain_loops import PLAIN_LOOPS, plain_loop
from torch import Tensor, nn

import stream_adapters as sa
from stream_adapters.device import pick_device, wait_for
from stream_adapters.graphs.cache import forget
from stream_adapters.models.cifar_resnet import CifarResNet
from stream_adapters.parts.memory import resized

PHOTOS = Path(__file__).parents[1] / "stream_engine/demo/photos.parquet"
NORMALISED = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
TOLERANCE = 0.02  # of the norm of the CPU's logits or features
# A GPU draws other noise from the same seed, so the check turns that off, as the reference traces do.
CHECKED: dict[str, dict[str, Any]] = {
    "cotta": {"augment": "flip", "restore": 0, "views": 2, "gate": 1},
    "rotta": {"augment": "flip"},
    "tribe": {"augment": "flip"},
    "ssl-replay": {"memory": 96, "steps": 2},
}
# Every batch pays for the anchor and the views.
TIMED: dict[str, dict[str, Any]] = {"cotta": {"gate": 0.9999}}
MOST_POINTS = 0.5  # by which a path may change the error
PATHS: dict[str, dict[str, Any]] = {
    "graphs": {},
    "bfloat16": {"precision": "bfloat16"},
    "compiled": {"compile": True},
    "both": {"precision": "bfloat16", "compile": True},
}
MODELS = ["ResNet-20", "ResNet-50"]
CHECK_COLUMNS = "| method | error | error from a CPU state | resumes exactly |"
TIME_COLUMNS = "| method | plain ms | ms | waits | answers changed | errors, plain first |"

Step = Callable[[Tensor], Tensor]


def decoded(cells: Any) -> Tensor:
    files = (np.frombuffer(cell["bytes"], np.uint8) for cell in cells.to_pylist())
    images = np.stack([cv2.imdecode(file, cv2.IMREAD_COLOR_RGB) for file in files])
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def photographs(side: int) -> Tensor:
    """192 photographs and their mirror images."""
    images = resized(decoded(pq.read_table(PHOTOS)["image"][:192]), (side, side))
    return torch.cat([images, images.flip(3)])


@torch.no_grad()
def settled(net: nn.Module, images: Tensor) -> nn.Module:
    """A random network whose BatchNorm statistics are those of the images."""
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    net.train()(images[:16] / 64 - 2)
    return net.eval()


def feed(learner: sa.Learner[Any], images: Tensor, batch: int) -> list[Tensor]:
    """The logits and features of a stream that has labels, and a boundary at its end."""
    outputs = [learner.step(part, part[:, 0, 0, 0] % 7) for part in images.split(batch)]
    learner.boundary()
    return [torch.cat([getattr(out, name) for out in outputs]).cpu() for name in ("logits", "features")]


def carried(state: dict[str, Any]) -> Any:
    """A state as a checkpoint brings it back: on the CPU."""
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


def check(name: str, net: nn.Module, images: Tensor, device: torch.device) -> tuple[float, float, bool]:
    """The largest error from the start and from a CPU's state, and whether resuming is exact."""
    errors: list[list[float]] = [[], []]
    exact = True
    for guard, batch in ((False, 64), (True, 64), (False, 1), (True, 1)):
        make = partial(
            sa.adapt, net, name, size=32, guard=guard, graphs=True, **NORMALISED, **CHECKED.get(name, {})
        )
        cpu, gpu, moved, resumed = (make(device=where) for where in ("cpu", device, device, device))
        first, second = images.split(256) if batch > 1 else images[:72].split(66)  # long enough to replay
        pairs = [(feed(gpu, first, batch), feed(cpu, first, batch))]
        moved.load_state_dict(cpu.state_dict())
        resumed.load_state_dict(carried(gpu.state_dict()))
        pairs.append((feed(moved, second, batch), feed(cpu, second, batch)))
        for found, (ours, expected) in zip(errors, pairs, strict=True):
            found += [float((a - b).norm() / b.norm()) for a, b in zip(ours, expected, strict=True)]
        exact &= all(map(torch.equal, feed(resumed, second, batch), feed(gpu, second, batch)))
        cpu.load_state_dict(gpu.state_dict())
        gallery = sa.Gallery(gpu)
        gallery.enrol(first[:8], list("abcdefgh"))
        assert gallery.match(gpu.embed(first[:8])).names == list("abcdefgh")
        assert all(map(np.isfinite, gpu.gauges().values()))
    return float(np.max(errors[0])), float(np.max(errors[1])), exact


def seconds(step: Step, batches: list[Tensor], device: torch.device) -> float:
    """Per batch: the median of three rounds, after a longer one that warms up. Each holds whole updates."""
    rounds, done = [], 0
    for length in (0.8, 0.2, 0.2, 0.2):
        wait_for(device)
        start, first = time.perf_counter(), done
        while time.perf_counter() - start < length or (done * len(batches[0])) % 64:
            step(batches[done % len(batches)])
            done += 1
        wait_for(device)
        rounds.append((time.perf_counter() - start) / (done - first))
    return statistics.median(rounds[1:])


def waits(step: Step, images: Tensor, device: torch.device) -> int:
    """How often a step makes the host wait for the GPU."""
    if device.type != "cuda":
        return 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        step(images)
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


class Subject(NamedTuple):
    net: nn.Module
    images: Tensor
    labels: Tensor | None = None


def subject(title: str, args: argparse.Namespace, streams: list[Path]) -> Subject:
    torch.manual_seed(0)
    if title == "ResNet-50":
        images = photographs(224)
        return Subject(settled(timm.create_model("resnet50", zero_init_last=False), images[:4]), images)
    small = photographs(32)
    net = sa.load_model("cifar-resnet20", args.weights) if args.weights else settled(CifarResNet(), small)
    if not streams:
        return Subject(net, small)
    table = pq.read_table(streams)
    return Subject(net, decoded(table["image"]), torch.tensor(table["label"].to_pylist()))


def stepper(name: str, net: nn.Module, size: int, device: torch.device, **path: Any) -> Step:
    learner = sa.adapt(net, name, size=size, device=device, **NORMALISED, **TIMED.get(name, {}), **path)
    return lambda images: learner.step(images, [index % 7 for index in range(len(images))]).classes


def checked(args: argparse.Namespace, name: str) -> tuple[str, bool]:
    net, images, _ = subject("ResNet-20", args, [])
    error, moved, exact = check(name, net, images, args.device)
    return (
        f"{error:.1e} | {moved:.1e} | {'yes' if exact else 'no'}",
        error < TOLERANCE and moved < TOLERANCE and exact,
    )


def timed(args: argparse.Namespace, title: str, turn: str, name: str) -> tuple[str, bool]:
    """A row, and whether each path's error is near enough. Jobs compile together and are timed alone."""
    (net, images, labels), method, device = (
        subject(title, args, args.stream),
        sa.find_method(name),
        args.device,
    )
    batches = list(images.split(args.batch_size))[: len(images) // args.batch_size]
    make = partial(stepper, name, net, images.shape[2], device)
    paths = [PATHS[each] for each in args.paths if method.compiles or "compile" not in PATHS[each]]

    def measured(step: Step) -> tuple[Tensor, float, int]:
        classes = torch.cat([step(part) for part in batches]).cpu()
        return classes, 1000 * seconds(step, batches, device), waits(step, batches[0], device)

    with Path(turn).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        for path in (each for each in paths if "compile" in each):
            list(map(make(**path, graphs=False), batches[:6]))
        torch.cuda.empty_cache()
        fcntl.flock(lock, fcntl.LOCK_EX)
        torch.set_num_threads(args.threads)
        plain = plain_loop(name, net, device, **NORMALISED) if name in PLAIN_LOOPS else make(graphs=False)
        rows = [measured(plain)]
        for path in paths:
            rows.append(measured(make(**path, graphs=True)))
            forget()
        torch.cuda.empty_cache()
    (expected, slow, _), others = rows[0], rows[1:]
    known = labels is not None and not method.uses_labels
    errors = (
        [100 * float((row[0] != labels[: len(expected)]).float().mean()) for row in rows] if known else []
    )  # type: ignore[index]
    cells = [
        f"{slow:.2f}",
        ", ".join(f"{ms:.2f} ({slow / ms:.1f}x)" for _, ms, _ in others),
        ", ".join(str(count) for _, _, count in others),
        ", ".join(f"{(classes != expected).float().mean():.1%}" for classes, _, _ in others),
        ", ".join(f"{error:.2f}" for error in errors),
    ]
    return " | ".join(cells), all(abs(error - errors[0]) <= MOST_POINTS for error in errors)


def row(measure: Callable[[str], tuple[str, bool]], name: str) -> bool:
    torch.compiler.reset()
    try:
        cells, passed = measure(name)
    except Exception:
        traceback.print_exc(-6)
        cells, passed = "failed", False
    print(f"| {name} | {cells} |", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("methods", nargs="*", default=sa.method_names())
    parser.add_argument("--weights", type=Path, help="ResNet-20's")
    parser.add_argument("--stream", type=Path, nargs="+", default=[])
    parser.add_argument("--only", choices=["check", "time"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="for the timings")
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=["graphs", "both"])
    parser.add_argument("--batch-size", type=int, choices=[1, 16, 64], default=64, help="for the timings")
    parser.add_argument("--jobs", type=int, default=1, help="methods to check or compile at a time")
    parser.add_argument("--device", type=pick_device, default="cuda")
    args = parser.parse_args()
    args.threads, device, failed = torch.get_num_threads(), args.device, []
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", "torch", torch.__version__)
    share = (max(1, args.threads // args.jobs),)
    with (
        multiprocessing.get_context("spawn").Pool(args.jobs, torch.set_num_threads, share) as pool,
        tempfile.NamedTemporaryFile() as turn,
    ):
        tables = {} if args.only == "time" else {CHECK_COLUMNS: partial(checked, args)}
        for title in () if args.only == "check" else args.models:
            heading = f"{title}, batch {args.batch_size}: {', '.join(args.paths)}\n{TIME_COLUMNS}"
            tables[heading] = partial(timed, args, title, turn.name)
        for heading, measure in tables.items():
            print(f"\n{heading}", flush=True)
            passed = pool.map(partial(row, measure), args.methods, chunksize=1)
            failed += [name for name, each in zip(args.methods, passed, strict=True) if not each]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
