"""States that earlier code stored still open. Never remake one: add a folder for each new format.

`python tests/engine/test_formats.py FOLDER` writes one, with `tests` on the import path.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import stream_engine as se
from commands import rows_of
from engines import TINY
from stream_engine.state.checkpoint import FORMAT
from support import tiny_net

STORED = Path(__file__).with_name("states")
RECIPES = {
    "taught": {"teach": True, "shadow": 0.5},
    "note": {"method": "note", "memory": 8, "update_every": 16},
}


def stream(name, folder, first, count):
    net = tiny_net()
    net.load_state_dict(load_file(folder / "weights.safetensors"))
    pixels = (np.arange(96 * 192).reshape(96, 8, 8, 3) ** 2 % 97 + np.arange(96)[:, None, None, None]).astype(
        "u1"
    )
    frames = [(image, "cap" if 8 <= index < 13 else None) for index, image in enumerate(pixels)]
    options = TINY | RECIPES[name] | {"model": net, "batch_size": 16, "state": folder / "state"}
    return rows_of(se.run({name: iter(frames[first : first + count])}, **options))


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
@pytest.mark.parametrize("name", RECIPES)
def test_it_goes_on_as_the_code_that_stored_it_did(number, name, tmp_path):
    folder = Path(shutil.copytree(STORED / str(number), tmp_path / "copy"))
    expected = json.loads((folder / "next.json").read_text())[name]
    rows = stream(name, folder, 64, 16)
    assert [[row["frame"], row["model_version"], row["class_name"]] for row in rows] == [
        e[:3] for e in expected
    ]
    assert [row["confidence"] for row in rows] == pytest.approx([e[3] for e in expected], abs=1e-3)


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir(parents=True)
    save_file(tiny_net().state_dict(), target / "weights.safetensors")
    for recipe in RECIPES:
        stream(recipe, target, 0, 64)
    newest = max((target / "state").glob("*.zip"))
    data, following = newest.read_bytes(), {}
    for recipe in RECIPES:
        keys = ("frame", "model_version", "class_name", "confidence")
        following[recipe] = [[row[key] for key in keys] for row in stream(recipe, target, 64, 16)]
    for path in (target / "state").iterdir():
        path.unlink()
    newest.write_bytes(data)
    (target / "next.json").write_text(json.dumps(following) + "\n")
