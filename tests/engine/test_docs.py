"""The guides' examples run, and the reference is current."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from make_reference import reference

from stream_adapters import AdapterError, adapt, method_names
from stream_sources import open_source
from support import PLAIN, ROOT, frames, tiny_net


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)


def shell(script, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_reference_is_what_the_code_says():
    assert (ROOT / "docs" / "reference.md").read_text() == reference(), "run python docs/make_reference.py"


def test_the_python_guide(tmp_path):
    (tmp_path / "guide.py").write_text("\n".join(blocks("python.md", "python")))
    assert "frames answered: 40" in shell("python guide.py", tmp_path)
    assert (tmp_path / "adapted.safetensors").exists()


def test_the_guide_to_adding_a_method(tmp_path):
    (tmp_path / "pseudo_label.py").write_text(blocks("adding-a-method.md", "python")[0])
    out = shell(blocks("adding-a-method.md", "sh")[0], tmp_path)
    assert re.search(r"^PseudoLabel confidence=0.5 +\d", out, re.M) and re.search(r"^tent +\d", out, re.M)
    assert "PseudoLabel" in (tmp_path / "bench-results" / "report.html").read_text()


def install(folder, monkeypatch, entry_points):
    (folder / "plugin-1.dist-info").mkdir()
    (folder / "plugin-1.dist-info" / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (folder / "plugin-1.dist-info" / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(folder)


def test_methods_and_sources_register_through_entry_points(tmp_path, monkeypatch):
    (tmp_path / "pseudo_label.py").write_text(blocks("adding-a-method.md", "python")[0])
    (tmp_path / "acme_camera.py").write_text(blocks("sources.md", "python")[0])
    declared = "[stream_engine.methods]\npl = pseudo_label:PseudoLabel\n"
    declared += "[stream_engine.sources]\nacme = acme_camera:Acme\n"
    install(tmp_path, monkeypatch, declared)
    learner = adapt(tiny_net(), "pl", **PLAIN)
    learner.step(frames(32))
    assert "pl" in method_names() and learner.version == 1 and open_source("acme://left").name == "left"


def test_a_plugin_cannot_take_a_methods_name(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, "[stream_engine.methods]\ntent = other:Tent\n")
    with pytest.raises(AdapterError, match="Two methods are named 'tent'"):
        method_names()
