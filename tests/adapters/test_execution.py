"""Compiled passes and mixed precision, against eager float32."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stream_adapters import AdapterError, adapt, find_method, method_names
from stream_adapters.models import compiled
from support import PLAIN, QUICKER, ROOT, frames, same, tiny_net

COMPILED = [name for name in method_names() if find_method(name).compiles]


def make(method, net=None, **keywords):
    return adapt(net or tiny_net(), method, size=12, **PLAIN, **QUICKER.get(method, {}), **keywords)


def played(learner, batches=3):
    outputs = [learner.step(frames(64, seed), [seed] * 64) for seed in range(batches)]
    return [torch.cat([getattr(out, name) for out in outputs]) for name in ("logits", "features")]


@pytest.fixture
def graphs(monkeypatch):
    """Traces as ever, but generates no code."""
    made = []

    def backend(graph, _):
        made.append(graph)
        return graph

    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, fullgraph, **_: real(f, fullgraph=fullgraph, backend=backend)
    )
    monkeypatch.setattr(compiled, "_refused", set())
    compiled._compiled.cache_clear()
    yield made
    compiled._compiled.cache_clear()
    torch.compiler.reset()


@pytest.mark.parametrize("method", COMPILED)
def test_a_method_compiles_whole_and_once_for_all_streams(method, graphs):
    expected = played(make(method, guard=True))
    torch.testing.assert_close(played(make(method, guard=True, compile=True)), expected, atol=1e-3, rtol=1e-3)
    count = len(graphs)
    played(make(method, guard=True, compile=True))
    assert len(graphs) == count > 0 and not compiled._refused


def test_generated_code_learns_as_eager_code_does():
    torch.testing.assert_close(played(make("tent", compile=True)), played(make("tent")), atol=1e-3, rtol=1e-3)
    assert not compiled._refused


def test_a_network_that_cannot_be_compiled_whole_runs_eagerly_and_says_so_once(graphs, caplog):
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x if x.mean() > -9 else -x)

    net = Branching(*tiny_net())
    assert same(played(make("tent", net, compile=True)), played(make("tent", net)))
    assert caplog.text.count("Branching runs without compiling") == 1


def test_without_a_compiler_the_answers_are_the_eager_ones(tmp_path):
    script = """
from support import *
from stream_adapters import adapt
a, b = (adapt(tiny_net(), "norm", compile=flag, **PLAIN).step(frames(16)).logits for flag in (True, False))
assert torch.equal(a, b)
"""
    absent = {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=ROOT / "tests",
        env=os.environ | absent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "runs without compiling" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("method", method_names())
def test_bfloat16_stays_near_float32_and_leaves_none_of_itself_in_answers(method):
    found, expected = (played(make(method, precision=kind), 2) for kind in ("bfloat16", "float32"))
    for ours, exact in zip(found, expected, strict=True):
        shown = exact.isfinite()
        assert ours.dtype == torch.float32 and 0 < (ours - exact)[shown].norm() < 0.1 * exact[shown].norm()


def test_what_cannot_apply_is_refused_at_the_start():
    with pytest.raises(AdapterError, match="float32 or bfloat16, not 'half'"):
        make("tent", precision="half")
    with pytest.raises(AdapterError, match="'der' cannot be compiled"):
        make("der", compile=True)


class Waits(TorchFunctionMode):
    """Counts the calls at which a GPU's host would wait for it."""

    count = 0

    def __torch_function__(self, function, _, arguments=(), keywords=None):
        name = getattr(function, "__name__", "")
        masked = name == "__getitem__" and getattr(arguments[1], "dtype", None) == torch.bool
        reads = name in ("item", "tolist", "cpu", "nonzero", "new_tensor", "__bool__", "__float__", "__int__")
        self.count += masked or reads
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize(
    ("method", "most"),
    {
        "frozen": 0,
        "norm": 0,
        "tent": 0,
        "unmix": 0,
        "cotta": 0,
        "note": 1,
        "roid": 1,
        "tribe": 1,
        "rotta": 2,
    }.items(),
)
def test_a_step_reads_from_the_device_only_to_choose_frames(method, most):
    learner = make(method, **{"optimizer": "sgd"} if method not in ("frozen", "norm", "unmix") else {})
    learner.step(frames(64))  # Adam, unlike SGD, reads a counter of its own, which is on the host
    images = frames(64, 1)
    with Waits() as waits:
        learner.step(images)
    assert waits.count == most
