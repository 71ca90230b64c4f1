"""`stream-engine search`."""

import json
import re
from functools import partial

import cv2
import numpy as np
import pytest
import torch

import stream_engine as se
from commands import MODEL, MODEL_FLAGS, in_process
from media import png
from support import ROOT

COLOURS = {"red $mug$": (200, 30, 30), "007": (30, 200, 30), "blå": (30, 30, 200)}


def picture(colour, seed):
    return (np.array(colour) + np.random.default_rng(seed).integers(0, 40, (16, 16, 3))).astype(np.uint8)


@pytest.fixture
def cli(project, capsys, monkeypatch):
    for name, colour in COLOURS.items():
        (project / "shelf" / name).mkdir(parents=True)
        for seed in range(2):
            (project / "shelf" / name / f"{seed}.png").write_bytes(png(picture(colour, seed)))
    (project / "shelf" / "grey one.png").write_bytes(png(picture((120, 120, 120), 0)))
    (project / "query.png").write_bytes(png(picture(COLOURS["007"], 5)))
    return partial(in_process, capsys, monkeypatch)


def hits(cli, *arguments):
    out, _ = cli("search", "query.png", *arguments, *MODEL_FLAGS, "--json", "--top", 99)
    return [json.loads(line) for line in out.splitlines()]


def test_lists_the_nearest_images_by_the_models_features(cli):
    found = hits(cli, "shelf")
    assert [hit["rank"] for hit in found] == [*range(1, 8)] and [hit["name"] for hit in found[:2]] == [
        "007"
    ] * 2
    assert {hit["name"] for hit in found} == {*COLOURS, "grey one"} and not found[-1]["known"]
    options = dict(MODEL)
    learner = se.adapt(se.load_model(options.pop("model"), **options), "frozen")
    images = np.stack([cv2.imread(path, cv2.IMREAD_COLOR_RGB) for path in ("query.png", found[-1]["path"])])
    query, last = learner.embed(images.transpose(0, 3, 1, 2))
    assert found[-1]["similarity"] == pytest.approx(torch.cosine_similarity(query, last, 0).item(), abs=1e-5)


def test_prints_a_table_and_draws_a_sheet_leaving_out_what_is_damaged(cli, project):
    (project / "shelf" / "007" / "cut.png").write_bytes(b"\x89PNG")
    out, err = cli("search", "shelf/*/0.png", "shelf", *MODEL_FLAGS, "--top", 2, "--sheet", "sheet.png")
    assert (
        all(f"shelf/{name}/0.png: {name}\n" in out for name in COLOURS) and "Leaving out shelf/007/cut" in err
    )
    sheet = cv2.imread("sheet.png", cv2.IMREAD_COLOR_RGB).astype(int)
    shares = [(abs(sheet - colour - 20).max(2) <= 20).mean() for colour in COLOURS.values()]
    assert min(shares) > 0.1  # three pictures of each, in nine
    assert "exists" in cli("search", "query.png", "shelf", *MODEL_FLAGS, "--sheet", "sheet.png", status=2)[1]


def test_an_export_and_a_state_give_the_same_learned_embedding(cli):
    learning = [
        "parts.parquet",
        *MODEL_FLAGS,
        "--method",
        "vinil",
        "--set",
        "lr=0.1",
        "--set",
        "whiten=false",
    ]
    cli("export", *learning, "-o", "learned.safetensors")
    cli("run", *learning, "--no-ray", "--state", "state", "--gallery", "shelf", "-o", "out.jsonl")
    frozen, exported, saved, enrolled = (
        [hit["similarity"] for hit in hits(cli, *arguments)]
        for arguments in (
            ["shelf"],
            ["shelf", "--weights", "learned.safetensors"],
            ["shelf", "--state", "state"],
            ["--state", "state"],
        )
    )
    assert exported == pytest.approx(saved, abs=1e-4) and enrolled == pytest.approx(saved, abs=1e-4)
    assert exported != pytest.approx(frozen, abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["query.png"], "Give a GALLERY"),
        (["absent.png", "shelf"], "does not exist"),
        (["query.png", "line.avi"], "is a video"),
        (["query.png", "parts.parquet"], "Row 2 of parts has no label"),
        (["query.png", "shelf", "--sheet", "sheet.txt"], "must end in one of"),
        (["query.png", "shelf", "--state", "nets"], "nets"),
    ],
)
def test_mistakes_are_named(cli, arguments, message):
    assert message in cli("search", *arguments, *MODEL_FLAGS, status=2)[1]


def test_the_guide_to_embeddings(capsys):
    (program,) = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/embedding.md").read_text(), re.M | re.S)
    exec(program, {})
    assert capsys.readouterr().out.startswith("red cup {'loss'")
