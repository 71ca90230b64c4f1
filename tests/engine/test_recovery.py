"""Real processes are killed and frozen, and the rows are those of a run without that."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import stream_engine as se
from commands import COMMAND, MODEL, MODEL_FLAGS, actors, alive, rows_of, scrape
from engines import TINY, mortal, read_output
from media import free_port, pictures, png, process, wait_for
from stream_engine.output.formats import FORMATS
from stream_engine.runtime import limit
from support import tiny_net

# A learner with a memory, an optimiser and random draws.
RUN = MODEL | {"method": "rotta", "batch_size": 4, "update_every": 8, "memory": 8, "probs": True}


@pytest.mark.parametrize("suffix", FORMATS)
def test_the_whole_engine_is_killed_again_and_again(project, suffix):
    sources, options = ("parts.parquet", "line.avi"), RUN | {"ray": False}
    list(se.run(*sources, **options, output=f"whole{suffix}"))
    options |= {"output": f"out{suffix}", "state": "state", "checkpoint_every": 0.15, "rotate": "8kB"}
    for _ in range(3):
        before = set(Path("state").glob("*.zip"))
        with mortal(*sources, **options) as engine:
            wait_for(lambda before=before: len(set(Path("state").glob("*.zip")) - before) >= 2)
        assert engine.exitcode == -signal.SIGKILL
    assert 0 < len(rows_of(se.run(*sources, **options))) < 220
    assert read_output(f"out{suffix}") == read_output(f"whole{suffix}")


def test_actors_are_killed_and_frozen(project, caplog):
    def sources():
        return "parts.parquet", "line.avi", {"pipe": iter(pictures(200, (16, 16)))}

    faults = {
        10: ("SourceActor", signal.SIGKILL),
        25: ("AdapterActor", signal.SIGKILL),
        45: ("SourceActor", signal.SIGSTOP),
        55: ("AdapterActor", signal.SIGSTOP),
    }
    batches, struck = [], []
    for batch in se.run(*sources(), **RUN, checkpoint_every=0.3, deadline=2, output="out.parquet"):
        batches.append(batch)
        if batch["stream"][0].as_py() == "parts" and faults and len(batches) >= min(faults):
            kind, number = faults.pop(min(faults))
            struck += [wait_for(lambda kind=kind: actors(kind))[0]]
            struck[-1].send_signal(number)
    assert (
        not faults and not alive(struck) and all(said in caplog.text for said in ("died", "gave no answer"))
    )
    expected, rows = rows_of(se.run(*sources(), **RUN, ray=False)), rows_of(batches)
    assert read_output("out.parquet") == rows
    assert [row for row in rows if row["stream"] != "pipe"] == [r for r in expected if r["stream"] != "pipe"]
    piped = [row for row in rows if row["stream"] == "pipe"]  # it cannot be read again, but loses no frame
    assert [row["frame"] for row in piped] == list(range(200))
    assert (versions := [row["model_version"] for row in piped]) == sorted(versions)


DEADLY = """
import os, torch
from torch import nn


class Deadly(nn.Sequential):
    def forward(self, x):
        if (x.flatten(1).amin(1) > 1.9).any():  # a white frame
            raise torch.AcceleratorError("an illegal memory access was encountered")
        return super().forward(x)


def make():
    return Deadly(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
"""


def test_a_stream_that_keeps_killing_its_actor_is_given_up_and_the_others_finish(project, monkeypatch):
    monkeypatch.setattr("stream_engine.runtime.lane.MOST_STRIKES", 2)
    Path("nets/deadly.py").write_text(DEADLY)
    images = pictures(12, (16, 16))
    images[9] = 255
    pq.write_table(pa.table({"image": list(map(png, images))}), "poison.parquet")
    options, batches = MODEL | {"model": "nets/deadly.py:make", "method": "frozen", "batch_size": 4}, []
    with pytest.raises(se.RunError, match=r"poison failed\. Its adapter actor died 2 times at frame 8"):
        for batch in se.run("poison.parquet", "parts.parquet", **options):
            batches.append(batch)
    assert [row["frame"] for row in rows_of(batches)] == [*range(150), *range(8)]


CLUSTER = """
import sys
from ray.cluster_utils import Cluster
from stream_engine.runtime.ray_session import private_settings

with private_settings():
    small = {"resources": {"TPU": 0}, "object_store_memory": 10**8, "num_cpus": 1}
    cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
    other = cluster.add_node(**small)
    print(cluster.address, other.all_processes["raylet"][0].process.pid, flush=True)
    sys.stdin.read()
    cluster.shutdown()
"""
FLEET = """
output: out.csv
adapters: 2
checkpoint_every: 0.5
defaults:
  {model: "nets/slow.py:make", size: 16, mean: 0.5, std: 0.25, classes: "good,bad",
   method: rotta, batch_size: 2}
streams:
  one: parts.parquet
  two: {source: parts.parquet, seed: 1}
"""
SLOW = """
import os, time
from model import Inspector, torch


class Slow(Inspector):
    def forward(self, x):
        time.sleep(0.3 * os.path.exists({flag!r}))
        return super().forward(x)


def make():
    torch.manual_seed(0)
    return Slow()
"""


def test_a_fleet_on_two_nodes_outlasts_the_loss_of_one(project):
    Path("fleet.yaml").write_text(FLEET)
    Path("nets/slow.py").write_text(SLOW.format(flag=str(flag := project / "slowly")))
    run = [COMMAND, "run", "--config", "fleet.yaml"]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        environment = os.environ | {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        environment |= {"OMP_NUM_THREADS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment}
        with process(sys.executable, "-c", CLUSTER, **pipes) as cluster:
            subprocess.run(
                [*run, "--no-ray", "-o", "whole.csv"], env=environment, check=True, capture_output=True
            )
            address, raylet = cluster.stdout.readline().decode().split()
            flag.touch()
            joined = [*run, "--ray", address, "--metrics-port", port := free_port()]
            with process(*joined, env=environment, stderr=subprocess.PIPE) as engine:
                wait_for(
                    lambda: min(scrape(port)[1].get(("frames_total", n), 0) for n in ("one", "two")) >= 8
                )
                node = [psutil.Process(int(raylet)), *psutil.Process(int(raylet)).children(recursive=True)]
                assert len(actors("AdapterActor", node[0])) == 1
                for member in node:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
                flag.unlink()
                said = engine.communicate(timeout=120)[1].decode()
            cluster.communicate(timeout=60)
    assert engine.returncode == 0 and "adapter actor" in said and "being replaced" in said, said
    assert len(rows := read_output("out.csv")) == 300 and rows == read_output("whole.csv")


def test_a_killed_engine_leaves_no_actor_and_the_next_clears_its_folder(project):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        run = [
            COMMAND,
            "run",
            "parts.parquet",
            *MODEL_FLAGS,
            "--batch-size",
            "1",
            "--state",
            "state",
            "-o",
            "o.jsonl",
        ]
        environment = os.environ | {"RAY_TMPDIR": folder}
        with process(*run, env=environment) as engine:
            wait_for(Path("o.jsonl").exists)
            family = psutil.Process(engine.pid).children(recursive=True)
            agents = actors(r"\w+Agent", psutil.Process(engine.pid))  # they take a minute to notice
        wait_for(lambda: not alive(set(family) - set(agents)))
        for agent in alive(agents):
            agent.kill()
        assert list(Path(folder).glob("ray-*"))
        subprocess.run(run, env=environment, check=True, capture_output=True)
        assert not list(Path(folder).glob("ray-*"))
    assert [row["frame"] for row in read_output("o.jsonl")] == list(range(150))


@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
def test_the_loss_of_the_private_ray_ends_the_engine_and_its_actors(name, project):
    Path("empty").mkdir()
    run = [COMMAND, "run", "empty", "--watch", *MODEL_FLAGS]
    with process(*run, stderr=subprocess.PIPE) as engine:
        assert any(b"Running in Ray" in line for line in engine.stderr)
        parent = psutil.Process(engine.pid)
        workers, agents = actors("(Source|Adapter)Actor", parent), actors(r"\w+Agent", parent)
        next(child for child in parent.children() if child.name() == name).kill()
        said = engine.communicate(timeout=120)[1].decode()
    wait_for(lambda: not alive(workers))
    for agent in alive(agents):
        agent.kill()
    assert engine.returncode == 1 and f"Ray's {name} ended" in said and "Traceback" not in said, said


class Cramped(torch.nn.Sequential):
    """Has the memory to answer 40 frames at once, and to learn from 20."""

    def forward(self, x):
        if len(x) > 40:
            raise torch.OutOfMemoryError
        logits = super().forward(x)
        if logits.requires_grad and len(x) > 20:
            logits.register_hook(self.overflow)
        return logits

    def overflow(self, _):
        raise torch.OutOfMemoryError


def test_running_out_of_memory_shrinks_the_batch(tmp_path, caplog, monkeypatch):
    images, options = pictures(448), TINY | {"method": "tent", "guard": False, "model": Cramped(*tiny_net())}
    rows = rows_of(se.run(images, **options, state=tmp_path, max_frames=128))
    rows += rows_of(se.run(images, **options, state=tmp_path))
    assert [row["frame"] for row in rows] == list(range(448)) and rows == rows_of(se.run(images, **options))
    assert (
        rows[-1]["model_version"] - rows[-64]["model_version"] == 3 and "16 frames at a time" in caplog.text
    )
    monkeypatch.setattr(limit, "REGROW_AFTER", 2)
    caplog.clear()
    list(se.run(images, **options))
    assert caplog.text.count("Memory ran out") > 1  # it tried the larger size again
