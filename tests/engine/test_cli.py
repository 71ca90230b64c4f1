"""The commands, their outputs and their messages."""

import csv
import json
import socket
import subprocess
import sys
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file

from commands import MODEL_FLAGS, in_process, json_rows
from stream_adapters import method_names
from stream_engine.settings import names

RUN = ["run", "parts.parquet", *MODEL_FLAGS, "--method", "tent", "--no-guard"]


@pytest.fixture
def cli(project, capsys, monkeypatch):
    return partial(in_process, capsys, monkeypatch)


def test_every_format_holds_the_same_rows(cli, project):
    out, err = cli(*RUN, "--no-ray", "--top-k", 2)
    expected = json_rows(out)  # and so nothing else was printed there
    assert len(expected) == 150 and "a model that prints" in err and "accuracy" in err
    for suffix in ("jsonl", "csv", "parquet", "arrow"):
        assert cli(*RUN, "--no-ray", "--top-k", 2, "--output", f"out.{suffix}")[0] == ""
    assert json_rows((project / "out.jsonl").read_text()) == expected
    table = pq.read_table("out.parquet")
    assert table.to_pylist() == pa.ipc.open_file("out.arrow").read_all().to_pylist()
    assert table["confidence"].to_pylist() == pytest.approx([row["confidence"] for row in expected], rel=1e-6)
    assert table["label"].to_pylist() == [row["label"] for row in expected]
    cells = list(csv.DictReader((project / "out.csv").read_text().splitlines()))
    assert [json.loads(row["top_probs"]) for row in cells] == [row["top_probs"] for row in expected]
    assert [row["label"] for row in cells[:3]] == ["0", "1", ""]


def test_names_stay_text_in_spreadsheets_and_on_the_terminal(cli, project):
    (project / "parts.parquet").rename("[bold]x.parquet")
    _, err = cli("run", "[bold]x.parquet", *RUN[2:], "--no-ray", "--classes", "=1+1,@a", "-o", "out.csv")
    assert "[bold]x" in err
    assert {row["class_name"] for row in csv.DictReader((project / "out.csv").read_text().splitlines())} <= {
        "'=1+1",
        "'@a",
    }


@pytest.mark.parametrize("content", [b"good\nbad", b"\xef\xbb\xbfgood \r\n\r\nbad\r\n\r\n", b"good, bad\n"])
def test_class_files_as_people_save_them(tmp_path, content):
    (tmp_path / "classes.txt").write_bytes(content)
    assert names(str(tmp_path / "classes.txt")) == ["good", "bad"]


def test_class_files_from_a_spreadsheet(tmp_path):
    (file := tmp_path / "classes.csv").write_text('"good",\n,\n"bad, very",\n')
    assert names(str(file)) == ["good", "bad, very"]
    file.write_text("0,good\n1,bad\n")
    with pytest.raises(ValueError, match="several columns"):
        names(str(file))


def test_an_output_is_replaced_only_on_request_and_never_by_nothing(cli, project):
    (project / "out.csv").write_text("precious")
    assert "--overwrite" in cli(*RUN, "-o", "out.csv", status=2)[1]
    (project / "torn.png").touch()
    _, err = cli("run", "torn.png", *RUN[2:], "--no-ray", "-o", "out.csv", "--overwrite", status=2)
    assert "no readable frames" in err and (project / "out.csv").read_text() == "precious"
    cli(*RUN, "--no-ray", "-o", "out.csv", "--overwrite")
    assert (project / "out.csv").read_text().startswith("stream,frame,time")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.mp4"], "absent.mp4 does not exist"),
        (["--model", "resnet81"], "Unknown model"),
        (["--method", "tnet"], "Did you mean 'tent'"),
        (["--set", "lrr=1"], "Did you mean 'lr'"),
        (["--set", "lr"], "KEY=VALUE"),
        (["--weights", "line.avi"], "damaged"),
        (["--size", "2"], "does not take RGB images of 2x2"),
        (["--size", "big"], "is not HxW"),
        (["--classes", "absent.txt"], "UTF-8 file"),
        (["--device", "tpu"], "Use auto, cpu, cuda"),
        (["-o", "out.xlsx"], "must end in"),
        (["-o", "absent/out.csv"], "folder that exists"),
        (["-o", "parts.parquet", "--overwrite"], "also a source"),
        (["--ray", "127.0.0.1:1"], "No Ray cluster answers"),
        (["--ray", "auto", "--no-ray"], "contradict"),
        (["a=line.avi", "a=line.avi"], "Two streams are named 'a'"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2_before_ray_starts(cli, monkeypatch, arguments, message):
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    out, err = cli(*RUN, *arguments, status=2)
    assert message in err and err.count("Error") == 1 and not out


def test_a_busy_metrics_port_is_a_mistake_too(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot serve metrics" in cli(*RUN, "--metrics-port", taken.getsockname()[1], status=2)[1]


def test_methods_lists_and_describes(cli):
    listing = cli("methods")[0]
    assert all(name in listing for name in method_names())
    assert all(word in cli("methods", "cotta")[0] for word in ("CVPR", "teacher_momentum", "0.72"))
    assert "Did you mean" in cli("methods", "nite", status=2)[1]


def test_export_writes_what_was_learned(cli):
    assert "3 updates on 150 frames" in cli("export", *RUN[1:], "-o", "adapted.safetensors")[1]
    assert (load_file("adapted.safetensors")["body.1.weight"] != 1).any()
    assert ".pt2" in cli("export", *RUN[1:], "--method", "note", "-o", "note.safetensors", status=2)[1]
    assert "nothing to export" in cli("export", *RUN[1:], "--method", "auto", "-o", "a.pt2", status=2)[1]
    again = ["--model", "nets/model.py:make", "--weights", "adapted.safetensors", "--method", "frozen"]
    assert json_rows(cli("run", "line.avi", *again, "--no-ray")[0])[0]["class_name"] in ("good", "bad")


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("stream_sources", "torch ray stream_adapters stream_engine"),
        ("stream_adapters", "ray prometheus_client stream_sources stream_engine pyarrow cv2"),
    ],
)
def test_imports_go_one_way(package, forbidden):
    script = f"""
import importlib, pkgutil, sys, {package}
for module in pkgutil.walk_packages({package}.__path__, "{package}."):
    importlib.import_module(module.name)
print(*sys.modules)
"""
    assert not set(forbidden.split()) & set(
        subprocess.check_output([sys.executable, "-c", script], text=True).split()
    )


def test_help_imports_nothing_heavy():
    script = "import sys, stream_engine.cli; print(*sys.modules)"
    assert not {"torch", "ray", "pyarrow", "cv2"} & set(
        subprocess.check_output([sys.executable, "-c", script], text=True).split()
    )
