"""Errors on the fixed reference streams, beside those of the methods' published code.

    python benchmarks/reference.py SHARED RESULTS [options of stream-engine bench]

SHARED holds data/ and reference/. Finished runs in RESULTS are not repeated.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

EVERYWHERE = "norm,tent,roid,lame,note,unmix"
NAMES = {"unmix-tns": "unmix"}
ALLOWED_POINTS = 2


def published(readme: str) -> dict[tuple[str, str], float]:
    """By stream and method, from the reference's table of errors and the sentence after it."""
    section = (
        readme.partition("## Error")[2].partition("## Cost")[0].replace("*", "").replace("`", "").lower()
    )
    headings, _, *rows = (re.split(r"\s*\|\s*", line)[1:-1] for line in section.splitlines() if "|" in line)
    figures = {}
    for stream, *cells, others in rows:
        named = [*zip(headings[1:], cells, strict=False), *re.findall(r"(\w+) ([\d.]+)", others)]
        figures |= {(stream, NAMES.get(method, method)): float(value) for method, value in named}
    for value, stream in re.findall(r"([\d.]+) on ([\w-]+)", section.partition("first 4,000")[2]):
        figures[f"{stream}, first 4,000", "cotta"] = float(value)
    return figures


def main() -> None:
    shared, results, *extra = sys.argv[1:]
    data, streams = Path(shared, "data"), Path(shared, "reference", "streams")

    def bench(methods: str, orders: list[Path], *options: str) -> list[dict]:
        model = ["--model", "cifar-resnet20", "--weights", data / "models" / "cifar10-resnet20.safetensors"]
        replayed = [word for order in orders for word in ("--order", order)]
        command = ["bench", data / "cifar10-c", *model, *replayed, "--method", methods, "-o", results]
        subprocess.run(
            [sys.executable, "-m", "stream_engine", *command, *options, *extra], stdout=sys.stderr, check=True
        )
        return json.loads(Path(results, "results.json").read_text())["runs"]

    correlated, shuffled = streams / "shift-correlated.parquet", streams / "shift-shuffled.parquet"
    first = bench("cotta", [correlated, shuffled], "--max-frames", "4000")
    runs = [run | {"stream": f"{run['stream']}, first 4,000"} for run in first]
    runs += bench("rotta,tribe,eata,sar", [correlated]) + bench(EVERYWHERE, [streams])

    score = {"shift-rare": "class_error", "clean-rare": "class_error", "clean-events": "event_error"}
    ours = {(run["stream"], run["method"]): run[score.get(run["stream"], "error")] for run in runs}
    theirs = published((streams.parent / "README.md").read_text())
    for (stream, method), error in sorted(ours.items()):
        other = theirs.get((stream, method))
        beside = "" if other is None else f"published {other:5.1f}  {error - other:+5.1f}"
        apart = other is not None and abs(error - other) > ALLOWED_POINTS
        print(f"{stream:30}{method:8}{error:5.1f}  {beside}{'  APART' * apart}")


if __name__ == "__main__":
    main()
