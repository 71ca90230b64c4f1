"""Kills parts of a running engine at random, and compares its output with that of an undisturbed run.

PYTHONPATH=tests python benchmarks/kills.py DATA [--kills 100]
"""

import argparse
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from commands import COMMAND, actors, scrape
from engines import read_output
from media import free_port
from stream_engine.output.files import OutputFile
from stream_engine.output.formats import FORMATS

FAULTS = {"source actor": 46, "adapter actor": 32, "engine": 11, "Ray node": 4, "frozen actor": 7}
DURING_RECOVERY = 0.2  # the share of kills that do not wait for the engine to be answering again


def answered(port: int) -> float:
    with suppress(OSError):
        return sum(value for key, value in scrape(port)[1].items() if key[0] == "frames_total")
    return 0


def strike(fault: str, engine: psutil.Process, rng: random.Random) -> bool:
    """Whether there was something to strike."""
    with suppress(psutil.NoSuchProcess):
        targets = {
            "source actor": actors("SourceActor", engine),
            "adapter actor": actors("AdapterActor", engine),
            "engine": [engine],
            "Ray node": [child for child in engine.children() if child.name() == "raylet"],
            "frozen actor": actors("(SourceActor|AdapterActor)", engine),
        }[fault]
        if targets:
            rng.choice(targets).send_signal(signal.SIGSTOP if fault == "frozen actor" else signal.SIGKILL)
            return True
    return False


def disturbed_run(command: list[str], log: Path, most: int, rng: random.Random) -> Counter[str]:
    """Run the same command again whenever it has died, as a service manager does, until it succeeds."""
    struck = Counter[str]()
    while True:
        port, doomed, reached = free_port(), False, 0.0
        with log.open("a") as said:
            engine = psutil.Popen([*command, "--metrics-port", str(port)], stderr=said)
        while engine.poll() is None:
            time.sleep(0.1)
            if not doomed and struck.total() < most and answered(port) > reached:
                while not doomed and struck.total() < most:
                    time.sleep(rng.uniform(0, 0.6))
                    (fault,) = rng.choices(list(FAULTS), list(FAULTS.values()))
                    if engine.poll() is None and strike(fault, engine, rng):
                        struck[fault] += 1
                        doomed = fault in ("engine", "Ray node")
                    if rng.random() > DURING_RECOVERY:
                        break
                    time.sleep(rng.uniform(0, 3))
                time.sleep(0.5)
                reached = answered(port)
        if engine.returncode == 0:
            return struck
        if not doomed:
            raise SystemExit(f"The engine failed by itself:\n{log.read_text()[-3000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with cifar10-c/, videos/ and models/")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    data, rng, struck, wrong = args.data.absolute(), random.Random(args.seed), Counter[str](), 0
    sources = [
        data / "cifar10-c/clean.parquet",
        data / "cifar10-c/fog.parquet",
        min(data.glob("videos/*.mp4")),
    ]
    model = ["--model", "cifar-resnet20", "--weights", str(data / "models/cifar10-resnet20.safetensors")]
    run = [COMMAND, "run", *map(str, sources), *model, "--method", "note", "--max-frames", "3000"]
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([*run, "--no-ray", "-o", folder / "reference.parquet"], check=True)
        (reference,) = pq.read_table(folder / "reference.parquet").combine_chunks().to_batches()
        for number, suffix in enumerate(cycle(FORMATS)):
            if struck.total() >= args.kills:
                break
            whole = OutputFile(folder / f"whole{number}-{suffix}", reference.schema, None, None)
            whole.add(reference)
            whole.close()
            output = folder / f"round{number}-{suffix}"
            durable = ["--state", f"{folder}/state{number}", "--checkpoint-every", "0.5", "--deadline", "5"]
            command = [*run, *durable, "-o", str(output), *["--rotate", "200kB"] * (number % 3 == 1)]
            struck += (
                here := disturbed_run(command, folder / "log", min(25, args.kills - struck.total()), rng)
            )
            wrong += not (equal := (rows := read_output(output)) == read_output(whole.path))
            print(
                f"{suffix:9}{here.total():3} kills {len(rows):7,} rows  {'equal' if equal else 'DIFFERENT'}",
                flush=True,
            )
    print(f"{struck.total()} kills: {', '.join(f'{fault} {count}' for fault, count in struck.most_common())}")
    raise SystemExit(wrong)


if __name__ == "__main__":
    main()
