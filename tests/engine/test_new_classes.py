"""`stream-engine bench --increments` and `stream-engine train`."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from commands import in_process
from media import png
from stream_adapters import adapt, load_model
from stream_engine.bench.classes.protocol import Scores

COLOURS = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200), "10": (200, 200, 0)}
COLOURS |= {"9": (0, 200, 200), "pink": (200, 0, 200)}
NET = """
from torch import manual_seed
from torch.nn import *

def make():
    manual_seed(0)
    return Sequential(Conv2d(3, 12, 3), ReLU(), AdaptiveAvgPool2d(1), Flatten(), Linear(12, 2))
"""
MODEL = ["--model", "net.py:make", "--size", 8, "--mean", 0.5, "--std", 0.25]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder := tmp_path / "things" / name).mkdir(parents=True)
        for index in range(8):
            (folder / f"{index}.png").write_bytes(
                png((rng.integers(0, 50, (8, 8, 3)) + colour).astype(np.uint8))
            )
    (tmp_path / "net.py").write_text(NET)
    monkeypatch.chdir(tmp_path)
    return partial(in_process, capsys, monkeypatch)


def results():
    return {row["method"]: row for row in json.loads(Path("bench-results/results.json").read_text())["runs"]}


def test_the_figures_of_a_matrix():
    figures = Scores([[90], [80, 50], [60, 70, 10]], [20, 10, 10], 0).figures()
    expected = {
        "last": 50,
        "average": 70,
        "forgetting": 15,
        "drop": 40,
        "base": 60,
        "new": 40,
        "harmonic": 48,
    }
    assert figures == pytest.approx(expected)


def test_methods_stand_beside_class_means_and_joint_training_and_resume(run):
    arguments = "bench", "things", *MODEL, "--increments", 3, "--labelled", 2, "--method", "slda,ssil,batch=4"
    out, _ = run(*arguments)
    rows = results()
    assert list(rows) == ["simplecil", "joint", "slda", "ssil batch=4"] and "harmonic %" in out
    assert rows["slda"]["matrix"] == [[100], [100] * 2, [100] * 3] and rows["slda"]["sizes"] == [8] * 3
    assert len(rows["joint"]["matrix"]) == 1 and rows["joint"]["forgetting"] is None
    assert "12 labelled images" in Path("bench-results/report.html").read_text()
    assert "4 of 4 runs are already" in run(*arguments)[1] and results() == rows


def test_the_few_shot_protocol_trains_a_base_stage(run):
    few = "--base-classes", 4, "--increments", 2, "--shots", 1, "--test", "things"
    _, err = run("bench", "things", *MODEL, *few, "--method", "fsll")
    rows = results()
    assert list(rows) == ["simplecil", "trained-means", "joint", "fsll"] and rows["fsll"]["sizes"] == [
        32,
        8,
        8,
    ]
    assert rows["fsll"]["harmonic"] == 100 and "34 labelled images" in " ".join(err.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--increments", 4, "--base-classes", 3], "too few for these tasks"),
        (["--increments", 2, "--shots", 1], "Add --base-classes"),
        (["--increments", 2, "--method", "lame"], "lame learns no new classes"),
        (["--increments", 2, "--tasks", 2], "--tasks does not apply"),
        (["--increments", 2, "--test", "things/red"], "have no test image"),
        (["--shots", 2], "without --increments"),
    ],
)
def test_bench_refuses(run, arguments, message):
    assert message in " ".join(run("bench", "things", *MODEL, *arguments, status=2)[1].split())


def test_a_trained_file_brings_its_classes_and_its_parts(run):
    arguments = "train", "things", "--model", "cifar-resnet20", "--size", 8, "-o", "base.safetensors"
    _, err = run(*arguments, "--method", "fact", "--epochs", 1, "--virtual", 3)
    assert "48 images of 6 classes" in err and "exists" in run(*arguments, status=2)[1]
    learner = adapt(load_model("cifar-resnet20", "base.safetensors"), "fact")
    assert learner.class_names == ["9", "10", "blue", "green", "pink", "red"] and learner.rows == 6
    assert learner.part("virtual").shape == (3, 64)
    assert learner.predict(torch.zeros(1, 3, 8, 8, dtype=torch.uint8)).probs.shape == (1, 6)


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("things", ["-o", "a.pt"], "must end in .safetensors"),
        ("things", ["-o", "a.safetensors", "--method", "tent"], "no training for 'tent'"),
        ("things/red", ["-o", "a.safetensors"], "give each class a folder"),
    ],
)
def test_train_refuses(run, source, arguments, message):
    assert message in " ".join(run("train", source, *MODEL, *arguments, status=2)[1].split())
