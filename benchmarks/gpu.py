"""Check every learner on a GPU against the CPU, and time it. It needs no Ray and no download.

    python benchmarks/gpu.py [METHOD...] [--weights FILE] [--stream FILE] [--only check|time|fast]

check  eager float32 on the GPU against the CPU
time   its cost in F, which is one eager float32 forward pass of the unmodified model
fast   bfloat16 and compiling against eager float32: the speed, the waits for the GPU, and the answers

Without weights, ResNet-20 is random, as ResNet-50 always is. The images are the demo's photographs, or for
comparing errors those of a labelled Parquet `--stream` of CIFAR-10.
"""

import argparse
import io
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow.parquet as pq
import timm
import torch
from torch import Tensor, nn

import stream_adapters as sa
from stream_adapters.device import pick_device, wait_for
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
MOST_POINTS = 0.5  # by which the fast path may change the error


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
        make = partial(sa.adapt, net, name, size=32, guard=guard, **NORMALISED, **CHECKED.get(name, {}))
        cpu, gpu, moved, resumed = (make(device=where) for where in ("cpu", device, device, device))
        first, second = images[:256].chunk(2) if batch > 1 else images[:72].split(66)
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


def seconds(step: Callable[[Tensor], object], batches: list[Tensor], device: torch.device) -> float:
    """Per batch: the median of three rounds, after one that warms up. A round holds whole updates."""
    rounds, done = [], 0
    for _ in range(4):
        wait_for(device)
        start, first = time.perf_counter(), done
        while time.perf_counter() - start < 0.15 or (done * len(batches[0])) % 64:
            step(batches[done % len(batches)])
            done += 1
        wait_for(device)
        rounds.append((time.perf_counter() - start) / (done - first))
    return statistics.median(rounds[1:])


def whole(images: Tensor, batch: int) -> list[Tensor]:
    return list(images.split(batch))[: len(images) // batch]


def timings(names: list[str], net: nn.Module, images: Tensor, batch: int, device: torch.device) -> None:
    """F's time, then each method's cost. Methods get their frames from the host; F's are on the device."""
    batches = whole(images, batch)
    plain = torch.no_grad()(net.to(device))
    unit = seconds(plain, [(part.to(device) / 64 - 2).contiguous() for part in batches], device)
    print(f"F is {unit * 1000:.2f} ms")
    for name in names:
        learner = sa.adapt(net, name, size=images.shape[2], **NORMALISED, **TIMED.get(name, {}))
        step = partial(learner.step, labels=[index % 7 for index in range(batch)])
        print(f"{name:14}{seconds(step, batches, device) / unit:7.1f} F", flush=True)


def waits(step: Callable[[Tensor], object], images: Tensor, device: torch.device) -> int:
    """How often a step makes the host wait for the GPU."""
    if device.type != "cuda":
        return 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        step(images)
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(each.message) for each in caught)


def compare(
    name: str, net: nn.Module, images: Tensor, labels: Tensor | None, batch: int, device: torch.device
) -> bool:
    """Print a row on the fast path, and return whether its error is near enough, if that can be known."""
    torch.compiler.reset()
    size, batches, classes, times = images.shape[2], whole(images, batch), [], []
    for fast in ({}, {"precision": "bfloat16", "compile": sa.find_method(name).compiles}):
        learner = sa.adapt(net, name, size=size, device=device, **NORMALISED, **TIMED.get(name, {}), **fast)
        step = partial(learner.step, labels=[index % 7 for index in range(batch)])
        classes.append(torch.cat([step(part).classes for part in batches]).cpu())
        times.append(1000 * seconds(step, batches, device))
    cells = [
        f"{times[0]:.2f}",
        f"{times[1]:.2f}",
        f"{times[0] / times[1]:.1f}",
        waits(step, batches[0], device),
    ]
    cells.append(f"{(classes[0] != classes[1]).float().mean():.1%}")
    known = labels is not None and not learner.uses_labels
    errors = [100 * float((each != labels[: len(each)]).float().mean()) for each in classes] if known else []
    print(
        f"| {name} | {' | '.join(map(str, cells))} | {', '.join(f'{each:.1f}' for each in errors)} |",
        flush=True,
    )
    return not errors or abs(errors[0] - errors[1]) <= MOST_POINTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("methods", nargs="*", default=sa.method_names())
    parser.add_argument("--weights", type=Path, help="ResNet-20's")
    parser.add_argument("--stream", type=Path)
    parser.add_argument("--models", nargs="+", choices=["ResNet-20", "ResNet-50"], help="for time and fast")
    parser.add_argument("--only", choices=["check", "time", "fast"])
    parser.add_argument("--batch-size", type=int, choices=[1, 16, 64], default=64, help="for the timings")
    parser.add_argument("--device", type=pick_device, default="cuda")
    args = parser.parse_args()
    torch.manual_seed(0)
    small, device, failed = photographs(32), args.device, []
    net = sa.load_model("cifar-resnet20", args.weights) if args.weights else settled(CifarResNet(), small)
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", "torch", torch.__version__)

    if args.only in (None, "check"):
        print("\n| method | error | error from a CPU state | resumes exactly |\n|---|---|---|---|")
        for name in args.methods:
            try:
                error, moved, exact = check(name, net, small, device)
            except Exception:
                traceback.print_exc(-4)
                error, moved, exact = np.nan, np.nan, False
            print(f"| {name} | {error:.1e} | {moved:.1e} | {'yes' if exact else 'no'} |", flush=True)
            if not (error < TOLERANCE and moved < TOLERANCE and exact):
                failed.append(name)

    for title in () if args.only == "check" else args.models or ("ResNet-20", "ResNet-50"):
        model, images, labels = net, small, None
        if title == "ResNet-50":
            images = photographs(224)
            model = settled(timm.create_model("resnet50", zero_init_last=False), images)
        elif args.stream:
            table = pq.read_table(args.stream)
            images, labels = decoded(table["image"]), torch.tensor(table["label"].to_pylist())
        print(f"\n{title}, batch {args.batch_size}")
        if args.only != "fast":
            timings(args.methods, model, images, args.batch_size, device)
        if args.only != "time":
            print("| method | eager ms | fast ms | times | waits | answers changed | errors |")
            for name in args.methods:
                try:
                    near = compare(name, model, images, labels, args.batch_size, device)
                except Exception:
                    traceback.print_exc(-4)
                    near = False
                failed += [] if near else [f"{name} (fast, {title})"]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
