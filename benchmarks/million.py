"""Start-up time and peak memory for a folder and a Parquet file of 100,000 and of 1,000,000 small images.

    python benchmarks/million.py DATA

The data is made in a temporary folder, of hard links and repeated rows, and removed. It needs about 1 GB.
Each figure comes from a fresh process, with the files in the page cache.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stream_sources import open_source
from stream_sources.feed import FeedOptions, Position
from stream_sources.host import SourceHost
from stream_sources.images import Fit
from stream_sources.labels import Classes

COUNTS, DISTINCT, COMMAND_FRAMES = (100_000, 1_000_000), 1000, 2048


def make(folder: Path, count: int) -> None:
    """One flat folder, and a file that holds each row's bytes anew in row groups of pyarrow's usual size."""
    pixels = np.random.default_rng(0).integers(0, 256, (DISTINCT, 4, 4, 3), np.uint8)
    images = [cv2.imencode(".jpg", cv2.resize(image, (32, 32)))[1].tobytes() for image in pixels]
    (files := folder / "files").mkdir()
    for number in range(count):
        if number < DISTINCT:
            (files / f"frame{number}.jpg").write_bytes(images[number])
        else:
            os.link(f"{files}/frame{number % DISTINCT}.jpg", f"{files}/frame{number}.jpg")
    table = pa.table({"image": pa.chunked_array([pa.array(images)] * (count // DISTINCT))})
    pq.write_table(table, folder / "table.parquet", use_dictionary=False)


def read(source: str, start: int) -> None:
    """Print a line at the first batch, and the count at the end."""
    options = FeedOptions(Fit((32, 32)), Classes(["a", "b"]), 64, start=Position(start))
    host, frames = SourceHost({"s": (open_source(source), options)}), 0
    while True:
        batch, _ = host.take("s")
        if batch.rows and not frames:
            print("first", flush=True)
        frames += len(batch.rows)
        if batch.last:
            print(frames)
            return


def measure(*arguments: object) -> tuple[float, float, list[str]]:
    """Seconds from starting Python to its first line, its peak resident megabytes, and its lines."""
    started = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
        lines = [child.stdout.readline()]
        seconds = time.perf_counter() - started
        lines += child.stdout
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"This failed: {' '.join(command)}")
    return seconds, usage.ru_maxrss / 1024, lines


def main(data: Path) -> None:
    model = ["--model", "cifar-resnet20", "--weights", data / "models" / "cifar10-resnet20.safetensors"]
    print(
        "| Source | Images | First batch | Peak, all read | Resumed at 99% | `run`: first row | `run`: peak |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            measure(__file__, "make", folder, count)  # elsewhere: a child's peak includes its parent's size
            for kind, source in (("Folder", f"{folder}/files"), ("Parquet", f"{folder}/table.parquet")):
                first, peak, lines = measure(__file__, "read", source, 0)
                resumed, _, rest = measure(__file__, "read", source, count * 99 // 100)
                flags = ["--no-ray", "--max-frames", COMMAND_FRAMES, *model]
                row, whole, rows = measure("-m", "stream_engine", "run", source, *flags)
                assert (int(lines[-1]), int(rest[-1]), len(rows)) == (count, count // 100, COMMAND_FRAMES)
                figures = f"{first:.1f} s | {peak:.0f} MB | {resumed:.1f} s | {row:.1f} s | {whole:.0f} MB"
                print(f"| {kind} | {count:,} | {figures} |", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["make", folder, count]:
            make(Path(folder), int(count))
        case ["read", source, start]:
            read(source, int(start))
        case [data]:
            main(Path(data))
        case _:
            sys.exit(__doc__)
