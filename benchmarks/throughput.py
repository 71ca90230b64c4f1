"""What each interface makes of a learner's speed.

    python benchmarks/throughput.py DATA [PART...] [--method frozen] [--models resnet20,vit] [--batches 1,64]

rates    frames a second through `step`, through `se.run` to Parquet, and from the command to JSON lines
latency  the median time from a camera's frame to its row, at batch 1, against the learner's own
streams  twenty files against one, and twenty cameras that send more than can be answered
cameras  how many 1080p H.264 cameras the machine can decode and answer; it needs ffmpeg
start    the time to `--help` and to the first row
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import stream_engine as se
from stream_sources import Frame, Reading, Source

MODELS = {
    "resnet20": "cifar-resnet20",
    "resnet18": "resnet18.a1_in1k",
    "mobilenet": "mobilenetv3_small_100.lamb_in1k",
    "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
COMMAND = [sys.executable, "-m", "stream_engine"]
CAMERA_FPS, ANSWERED_FPS = 25, 5


class Camera(Source):
    """Noise at a steady rate."""

    name, live = "camera", True

    def __init__(self, size: tuple[int, int], interval: float) -> None:
        self.size, self.interval = size, interval

    def frames(self, reading: Reading) -> Iterator[Frame]:
        for image in itertools.cycle(
            np.random.default_rng(0).integers(0, 256, (16, *self.size, 3), np.uint8)
        ):
            if reading.stopped.wait(self.interval):
                return
            yield Frame(image, time.time())


def rate(counts: Iterable[int], seconds: float) -> float:
    """Frames a second, after half as long to warm up. Rows come in bursts, so it times whole bursts."""
    bursts, frames, began, last = list[tuple[float, int]](), 0, None, 0.0
    for count in counts:
        now = time.perf_counter()
        began = began or now
        if now - last > 0.001 and now - began > seconds / 2:
            bursts.append((now, frames))
            if len(bursts) > 2 and now - bursts[0][0] > seconds:
                return (frames - bursts[0][1]) / (now - bursts[0][0])
        frames, last = frames + count, now
    raise SystemExit("The source ended too soon.")


@dataclass
class Bench:
    data: Path
    folder: Path
    args: argparse.Namespace

    def __post_init__(self) -> None:
        self.photos, self.tensors = self.folder / "photos", self.folder / "tensors.arrow"
        self.photos.mkdir()
        for index, cell in enumerate(
            pq.read_table(self.data / "imagenet-val-20.parquet")["image"].to_pylist()
        ):
            (first := self.photos / f"0-{index}.jpg").write_bytes(cell["bytes"])
            for copy in range(1, 30):
                first.with_name(f"{copy}-{index}.jpg").hardlink_to(first)
        cells = pq.read_table(self.data / "cifar10-c/clean.parquet")["image"].to_pylist()
        images = [
            cv2.imdecode(np.frombuffer(cell["bytes"], np.uint8), cv2.IMREAD_COLOR_RGB) for cell in cells
        ]
        table = pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(images))})
        with pa.ipc.new_file(self.tensors, table.schema) as file:
            file.write_table(pa.concat_tables([table] * 20), max_chunksize=256)

    def settings(self, model: str) -> dict[str, Any]:
        weights = (
            {"weights": self.data / "models/cifar10-resnet20.safetensors"} if model == "resnet20" else {}
        )
        return {"model": MODELS[model], **weights, "method": self.args.method, "device": self.args.device}

    def learner(self, model: str) -> se.Learner[Any]:
        given = self.settings(model)
        net = se.load_model(given["model"], given.get("weights"))
        return se.adapt(net, given["method"], device=given["device"])

    def run(self, model: str, *sources: object, **more: Any) -> closing[Any]:
        output = {"output": self.folder / "rows.parquet", "overwrite": True}
        return closing(se.run(*sources, **self.settings(model), **output, **more))

    def through_run(self, model: str, *sources: object, **more: Any) -> float:
        with self.run(model, *sources, **more) as batches:
            return rate((rows.num_rows for rows in batches), self.args.seconds)

    def through_command(self, model: str, source: Path, batch: int) -> float:
        flags = [f"--{key}={value}" for key, value in self.settings(model).items()]
        command = [*COMMAND, "run", source, *flags, f"--batch-size={batch}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            found = rate((chunk.count(b"\n") for chunk in iter(process.stdout.read1, b"")), self.args.seconds)
            process.terminate()
            process.stdout.read()
        return found

    def rates(self) -> None:
        print("| model | source | batch | step | one process | Ray | command | Ray, of step |")
        video = self.data / "videos/bottle-detection.mp4"
        for model in self.args.models:
            learner, source = self.learner(model), self.tensors if model == "resnet20" else self.photos
            cases = [(source, batch) for batch in self.args.batches] + [(video, 16)] * (model == "resnet18")
            for source, batch in cases:
                images = noise(learner, batch)
                steps = (len(learner.step(images).classes.cpu()) for _ in itertools.count())
                local = self.through_run(model, source, batch_size=batch, ray=False)
                bare, ray, share = self.in_turn(steps, model, source, batch)
                found = bare, local, ray, self.through_command(model, source, batch)
                cells = " | ".join(f"{each:,.0f}" for each in found)
                print(f"| {model} | {source.name} | {batch} | {cells} | {share:.0%} |")

    def in_turn(self, steps: Iterator[int], model: str, source: Path, batch: int) -> list[float]:
        """The median rates of `steps` and of a run with Ray, and their ratio. The machine's speed drifts."""
        rounds, seconds = [], self.args.seconds / 6
        with self.run(model, source, batch_size=batch) as batches:
            counts = (rows.num_rows for rows in batches)
            # In the pause the run finishes what it has begun. Both sides get it: a rested core is quicker.
            pause = max(0.5, 2 * batch / rate(counts, seconds))
            for _ in range(self.args.rounds):
                time.sleep(pause)
                ray = rate(counts, seconds)
                time.sleep(pause)
                rounds.append((bare := rate(steps, seconds), ray, ray / bare))
        return list(map(statistics.median, zip(*rounds, strict=True)))

    def latency(self) -> None:
        print("| model | the learner's own ms | with Ray | added | added in one process |")
        for model in self.args.models:
            (own, age, added), (*_, local) = (self.ages(model, ray) for ray in (True, False))
            print(f"| {model} | {own:.1f} | {age:.1f} | {added:.1f} | {local:.1f} |")

    def ages(self, model: str, ray: bool) -> list[float]:
        """Median ms of the bare learner, of a frame's way to its row, and between them. They take turns."""
        learner, rounds = self.learner(model), []
        images = noise(learner, 1)
        rest = max(1 / CAMERA_FPS, 2 / rate((len(learner.step(images).classes) for _ in range(9999)), 1))
        camera = Camera(learner.source.card.size, 3 * rest)
        with self.run(model, camera, batch_size=1, max_frames=100, ray=ray) as batches:
            for rows in batches:
                age = time.time() - rows["time"][0].as_py()
                time.sleep(max(0, 1.5 * rest - age))
                started = time.perf_counter()
                output, pending = learner.infer(images)
                output.classes.cpu()
                rounds.append((own := time.perf_counter() - started, age, age - own))
                learner.learn(pending)
        return [1000 * statistics.median(each) for each in zip(*rounds, strict=True)]

    def streams(self) -> None:
        for count in (1, 20):
            with self.run("resnet20", [self.tensors] * count) as batches:
                counts = (rows.num_rows for rows in itertools.islice(batches, 2 * count, None))
                found, family = rate(counts, self.args.seconds), psutil.Process().children(recursive=True)
                held = sum(each.memory_info().rss for each in family if each.name().startswith("ray::"))
            print(f"{count} files: {found:,.0f} frames/s, and {held >> 20:,} MiB in Ray's Python processes")
        cameras = {str(index): Camera((32, 32), 1 / 60) for index in range(20)}
        print(f"20 cameras at batch 1: {self.through_run('resnet20', cameras, batch_size=1):,.0f} frames/s")

    def cameras(self) -> None:
        clip, original = self.folder / "1080p.mp4", self.data / "videos/car-detection.mp4"
        scaled = f"scale=1920:1080,setpts=N/{CAMERA_FPS}/TB"
        coding = ["-r", str(CAMERA_FPS), "-b:v", "4M", "-preset", "veryfast", "-bf", "0", "-g", "50"]
        subprocess.run(["ffmpeg", "-v", "error", "-i", original, "-vf", scaled, *coding, clip], check=True)
        looped = ["ffmpeg", "-v", "error", "-stream_loop", "20", "-i", clip, "-c", "copy"]
        subprocess.run([*looped, clip := clip.with_stem("long")], check=True)
        count, cores = self.args.cameras, len(os.sched_getaffinity(0))
        print(f"| model | cameras at {CAMERA_FPS} answers a second | at {ANSWERED_FPS} |")
        for model in self.args.models:
            found = (
                self.through_run(model, [clip] * count, batch_size=count, fps=fps) / fps
                for fps in (CAMERA_FPS, ANSWERED_FPS)
            )
            print(
                f"| {model} | {' | '.join(f'{each:.1f}, or {each / cores:.2f} a core' for each in found)} |"
            )

    def start(self) -> None:
        run = ["run", self.photos, "--model", MODELS["resnet18"], "--max-frames", 32]
        for name, arguments in (("--help", ["--help"]), ("The first row, with Ray", run)):
            print(f"{name}: {statistics.median(first_output(arguments) for _ in range(3)):.2f} s")


def noise(learner: se.Learner[Any], batch: int) -> torch.Tensor:
    return torch.randint(0, 256, (batch, *learner.source.card.size, 3), dtype=torch.uint8).permute(0, 3, 1, 2)


def first_output(arguments: list[object]) -> float:
    started, command = time.perf_counter(), [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()
        seconds = time.perf_counter() - started
        process.stdout.read()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=["rates", "latency", "streams", "cameras", "start"])
    parser.add_argument("--method", default="frozen")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", type=lambda text: text.split(","), default=list(MODELS))
    parser.add_argument("--batches", type=lambda text: list(map(int, text.split(","))), default=[1, 16, 64])
    parser.add_argument("--cameras", type=int, default=4, help="read at once, and the size of a batch")
    parser.add_argument("--seconds", type=float, default=4, help="for each rate")
    parser.add_argument("--rounds", type=int, default=15, help="of the comparison between Ray and `step`")
    args = parser.parse_intermixed_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.data, Path(folder), args)
        print(f"{args.method} on {args.device}, {torch.get_num_threads()} threads")
        for part in args.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
