"""The engine in real Ray actors."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stream_engine as se
from commands import COMMAND, MODEL, MODEL_FLAGS, alive, command, json_rows, rows_of, scrape
from media import free_port, needs, pictures, process, rtsp_camera, wait_for
from stream_engine.runtime.placement import Placement, place


def test_ray_gives_the_same_rows_as_one_process_and_cleans_up(project):
    def sources():
        return "parts.parquet", "line.avi", {"python": iter(pictures(100, (20, 30)))}

    options = MODEL | {"method": "cotta", "views": 2, "batch_size": 32, "probs": True}
    environment, handler, children = (
        dict(os.environ),
        signal.getsignal(signal.SIGTERM),
        psutil.Process().children(),
    )
    batches = se.run(*sources(), **options)
    first = next(batches)
    family = set(psutil.Process().children(recursive=True)) - set(children)
    actors = {p.cmdline()[0].partition(".")[0]: p for p in alive(family) if p.cmdline()}
    assert "ray::AdapterActor" in actors
    assert not any("libtorch" in region.path for region in actors["ray::SourceActor"].memory_maps())
    rows = rows_of([first, *batches])
    assert len(rows) == 320 and rows == rows_of(se.run(*sources(), ray=False, **options))
    assert not alive(family) and signal.getsignal(signal.SIGTERM) == handler
    for name in ("RAY_AUTH_MODE", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
        assert os.environ.get(name) == environment.get(name)


@contextmanager
def started(*arguments):
    """The command, once it has answered frames, with all of its processes."""
    port = free_port()
    arguments = [
        "run",
        *arguments,
        *MODEL_FLAGS,
        "--method",
        "note",
        "-o",
        "out.parquet",
        "--metrics-port",
        port,
    ]
    with process(
        COMMAND, *arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
    ) as engine:
        table = pq.read_table("parts.parquet").slice(0, 64)  # few enough for the pipe to hold
        pa.ipc.new_stream(engine.stdin, table.schema).write_table(table)  # and the pipe stays open
        engine.stdin.flush()
        wait_for(lambda: any(v >= 20 for k, v in scrape(port)[1].items() if k[0] == "frames_total"))
        yield engine, psutil.Process(engine.pid).children(recursive=True)


@needs("mediamtx", "ffmpeg")
def test_ctrl_c_on_a_camera_closes_the_output_and_leaves_no_process(project):
    with rtsp_camera(project, free_port()) as url, started(f"gate={url}") as (engine, family):
        os.killpg(engine.pid, signal.SIGINT)  # as a terminal does
        assert engine.wait(60) == 0 and not alive(family)
        said = engine.stderr.read().decode()
    rows = pq.read_table("out.parquet").to_pylist()
    assert len(rows) >= 20 and f"Wrote {len(rows):,} rows" in said and "s3cret" not in said + str(rows)


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["process", "whole group"])
def test_sigterm_does_the_same_while_standard_input_is_silent(project, send):
    with started("-") as (engine, family):
        send(engine.pid, signal.SIGTERM)
        assert engine.wait(60) == 0, engine.stderr.read()
        assert not alive(family)
    assert pq.read_table("out.parquet")["frame"].to_pylist()[:64] == list(range(64))


CLUSTER = """
import sys
from ray.cluster_utils import Cluster
from stream_engine.runtime.ray_session import private_settings

with private_settings():
    small = {"resources": {"TPU": 0}, "object_store_memory": 10**8, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "num_gpus": 1, **small})
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
"""


def test_it_joins_a_cluster_and_shares_its_gpu(project):
    """The GPU is only declared, so the actors that Ray assigns it to find none and use the CPU."""
    with (project / "nets" / "layers.py").open("a") as layers:
        layers.write(
            "\nimport os\nopen(f'gpu-{os.getpid()}', 'w').write(os.getenv('CUDA_VISIBLE_DEVICES', ''))\n"
        )
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"} | {
            "RAY_TMPDIR": folder,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment}
        with process(sys.executable, "-c", CLUSTER, **pipes) as cluster:
            address = cluster.stdout.readline().decode().strip()
            arguments = [
                "run",
                "parts.parquet",
                "line.avi",
                *MODEL_FLAGS,
                "--method",
                "note",
                "--adapters",
                2,
            ]
            out, err = command(*arguments, "--ray", address, env=environment)
            assert cluster.poll() is None
            cluster.communicate(timeout=60)
    assert len(json_rows(out)) == 220 and "2 adapter actors" in err
    assert sorted(file.read_text() for file in project.glob("gpu-*")) == ["", "0", "0"]


@pytest.mark.parametrize(
    ("nodes", "arguments", "expected"),
    [
        ([{"CPU": 2}], (20, "auto"), Placement(1, 2, 0, "cpu")),
        ([{"CPU": 32}], (1, "auto"), Placement(1, 32, 0, "cpu")),
        ([{"CPU": 32}], (20, "auto"), Placement(4, 8, 0, "cpu")),
        ([{"CPU": 0}, {"CPU": 8}, {"CPU": 6}], (2, "auto"), Placement(2, 6, 0, "cpu")),
        ([{"CPU": 2}], (3, "auto", 3), Placement(3, 0, 0, "cpu")),
        ([{"CPU": 8, "GPU": 2}], (20, "auto"), Placement(2, 0, 1, "auto")),
        ([{"CPU": 8, "GPU": 1}], (20, "cuda", 3), Placement(3, 0, 0.3333, "cuda")),
        ([{"CPU": 8, "GPU": 1}], (1, "auto", None, 0.25), Placement(1, 0, 0.25, "auto")),
        ([{"CPU": 8, "GPU": 1}], (1, "cpu"), Placement(1, 8, 0, "cpu")),
    ],
)
def test_placement(nodes, arguments, expected):
    assert place(nodes, *arguments) == expected
