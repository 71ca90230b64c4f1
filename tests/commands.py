"""Running the command line as a user does, in the `project` folder."""

import json
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import psutil
from prometheus_client.parser import text_string_to_metric_families

COMMAND = str(Path(sys.executable).with_name("stream-engine"))
MODEL = {"model": "nets/model.py:make", "size": 16, "mean": 0.5, "std": 0.25, "class_names": ["good", "bad"]}
MODEL_FLAGS = [
    "--model",
    MODEL["model"],
    "--size",
    "16",
    "--mean",
    "0.5",
    "--std",
    "0.25",
    "--classes",
    "good,bad",
]


def command(*arguments, status=0, prefix=(), **options):
    done = subprocess.run(
        [*prefix, COMMAND, *map(str, arguments)], capture_output=True, timeout=300, **options
    )
    out, err = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status and "Traceback" not in err, err
    return out, err


def in_process(capsys, monkeypatch, *arguments, status=0):
    """The same without a new interpreter, which saves importing torch."""
    from stream_engine.cli import main

    monkeypatch.setattr(sys, "argv", ["stream-engine", *map(str, arguments)])
    code = None
    try:
        main()
    except SystemExit as stop:
        code = stop.code
    out, err = capsys.readouterr()
    assert code == status, err
    return out, err


def in_order(rows):
    return sorted(rows, key=lambda row: row["stream"])  # stable: each stream's own order shows


def rows_of(batches):
    return in_order(row for batch in batches for row in batch.to_pylist())


def json_rows(text):
    return in_order(map(json.loads, text.splitlines()))


def scrape(port):
    """The text, and each sample by its name and label values."""
    with urlopen(f"http://127.0.0.1:{port}/metrics", timeout=10) as response:
        text = response.read().decode()
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return text, {(s.name.removeprefix("stream_engine_"), *s.labels.values()): s.value for s in samples}


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def actors(kind, parent=None):
    """The running Ray actors whose class matches, among the descendants of a process, or of this one."""
    found = []
    for child in (parent or psutil.Process()).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if (
                re.match(f"ray::{kind}", " ".join(child.cmdline()))
                and child.status() != psutil.STATUS_STOPPED
            ):
                found.append(child)
    return found
