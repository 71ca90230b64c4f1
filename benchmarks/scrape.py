"""The time of a scrape of /metrics while many labelled streams keep the engine busy.

PYTHONPATH=tests python benchmarks/scrape.py DATA [--streams 100]
"""

import argparse
import statistics
import time
from pathlib import Path
from urllib.request import urlopen

from commands import COMMAND, scrape
from media import free_port, process, wait_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with cifar10-c/ and models/")
    parser.add_argument("--streams", type=int, default=100)
    args, port, times = parser.parse_args(), free_port(), []
    sources = [f"s{number}={args.data}/cifar10-c/clean.parquet" for number in range(args.streams)]
    model = ["--model", "cifar-resnet20", "--weights", args.data / "models/cifar10-resnet20.safetensors"]
    with process(COMMAND, "run", *sources, *model, "--flag", "cat", "--metrics-port", port) as engine:
        wait_for(lambda: sum(key[0] == "agreement_ratio" for key in scrape(port)[1]) == args.streams, 600)
        for _ in range(100):
            time.sleep(0.2)
            started = time.perf_counter()
            text = urlopen(f"http://127.0.0.1:{port}/metrics").read()
            times.append(1000 * (time.perf_counter() - started))
        engine.terminate()
        engine.wait()
    series = sum(not line.startswith(b"#") for line in text.splitlines())
    print(f"{series:,} series: median {statistics.median(times):.0f} ms, slowest of 100 {max(times):.0f} ms")


if __name__ == "__main__":
    main()
