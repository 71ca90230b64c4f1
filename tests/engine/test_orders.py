"""Batches that travel together, in one stream's bundle or in several cameras' pass, are answered as alone."""

import itertools
import time

import numpy as np
import pytest
import torch

import stream_engine as se
from commands import rows_of
from engines import TINY, running
from media import pictures, png, wait_for
from stream_adapters.methods.frozen import Frozen
from stream_adapters.registry import Method
from stream_engine.errors import Relayed
from stream_engine.runtime.adapter import AdapterHost
from stream_engine.runtime.messages import Cue, Plan
from stream_engine.runtime.orders import MOST_IN_BUNDLE, Bundling
from stream_sources import Frame, Source
from support import PLAIN, tiny_net

FAILING = """
from stream_adapters.methods.frozen import Frozen

class Failing(Frozen):
    def answer(self, images):
        if self.frames == 200:
            raise OSError("enough")
        return super().answer(images)
"""


@pytest.fixture
def calls(monkeypatch):
    """For each call to the adapter, how many batches each stream had in it."""
    made, infer = [], AdapterHost.infer

    def counted(host, cues, *pixels):
        made.append([len(each) for each in cues.values()])
        return infer(host, cues, *pixels)

    monkeypatch.setattr(AdapterHost, "infer", counted)
    return made


def test_bundles_change_no_row_and_no_batch(tmp_path, calls, monkeypatch):
    for index, image in enumerate(pictures(300)):
        (tmp_path / f"{index:03}.png").write_bytes(png(image) if index % 7 else b"damaged")

    def batches(patience):
        monkeypatch.setattr("stream_engine.runtime.engine.BUNDLE_SECONDS", patience)
        calls.clear()
        return [each.to_pylist() for each in se.run(tmp_path, model=tiny_net(), batch_size=3, **TINY)]

    alone = batches(0)
    assert max(calls) == [1] and len(alone) == 100
    assert batches(1000) == alone and max(calls) > [1]


def test_a_failure_inside_a_bundle_keeps_the_rows_before_it(tmp_path, calls, monkeypatch):
    monkeypatch.setattr("stream_engine.runtime.engine.BUNDLE_SECONDS", 1000)
    (tmp_path / "failing.py").write_text(FAILING)
    method, rows = f"{tmp_path}/failing.py:Failing", []
    with pytest.raises(se.RunError, match=r"failed\. OSError: enough"):
        rows.extend(se.run(pictures(400), model=tiny_net(), method=method, batch_size=2, **TINY))
    assert [row["frame"] for row in rows_of(rows)] == list(range(200)) and max(calls) > [1]


def test_bundles_grow_by_steps_for_a_quick_learner_and_never_for_a_slow_one():
    quick, slow = Bundling(), Bundling()
    assert quick.next_size(0.2) == 1
    for _ in range(2):
        quick.count(0.001), slow.count(0.06)
    assert [quick.next_size(0.2) for _ in range(40)] == [*range(2, MOST_IN_BUNDLE), *[MOST_IN_BUNDLE] * 10]
    assert slow.next_size(0.2) == quick.next_size(0) == 1


@pytest.mark.parametrize("method", ["frozen", "lame"])
def test_streams_share_a_pass_and_get_the_answers_and_features_of_their_own(method):
    source, passes = se.adapt(tiny_net(), "frozen", size=8, **PLAIN).source, []
    source.quick.net.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    plan = Plan(Method.for_model(source, method, {}, guard=True), probs=True, embedding=True)
    pixels = dict(zip("abcd", np.split(pictures(70), [1, 4, 40]), strict=True))
    cues = {name: [Cue(list(range(len(part))), None, False, False, True)] for name, part in pixels.items()}
    hosts = AdapterHost("cpu"), AdapterHost("cpu")
    for host, name in itertools.product(hosts, pixels):
        host.open(name, "key", source, plan, None, None)
    together = hosts[0].infer(cues, *([part] for part in pixels.values()))
    assert passes[0] == 40 and 36 not in passes and 30 in passes  # the rest are the guard's few frames
    for name, part in pixels.items():
        (alone,) = hosts[1].infer({name: cues[name]}, [part])[name]
        for column in ("probs", "embedding"):
            np.testing.assert_allclose(together[name][0].columns[column], alone.columns[column], atol=1e-5)


def test_the_time_of_a_shared_pass_is_divided_among_its_streams(monkeypatch):
    source, host, clock = se.adapt(tiny_net(), "frozen", size=8, **PLAIN).source, AdapterHost("cpu"), [0.0]
    for name in "ab":
        host.open(name, "key", source, Plan(Method.for_model(source, "frozen", {}, guard=False)), None, None)
    source.quick.net.register_forward_pre_hook(lambda *_: clock.append(clock[-1] + 6))
    monkeypatch.setattr(time, "perf_counter", lambda: clock[-1])
    cues = [Cue([0, 1], None, False, False, True)]
    results = host.infer({"a": cues, "b": cues}, [pictures(2)], [pictures(2)])
    assert [results[name][0].seconds for name in "ab"] == [3, 3]


def test_one_streams_failure_in_a_shared_pass_is_its_own():
    class Failing(Frozen):
        def answer(self, images):
            raise OSError("enough")

    source, host = se.adapt(tiny_net(), "frozen", size=8, **PLAIN).source, AdapterHost("cpu")
    for name, kind in (("bad", Failing), ("good", Frozen)):
        host.open(name, "key", source, Plan(Method(name, kind, Frozen.options_type(), False)), None, None)
    cues = [Cue([0, 1], None, False, False, True)]
    results = host.infer({"bad": cues, "good": cues}, [pictures(2)], [pictures(2)])
    assert isinstance(results["bad"][0], Relayed) and len(results["good"][0].adapted) == 2


class Camera(Source):
    name, live, portable = "camera", True, False

    def __init__(self, images):
        self.images = images

    def frames(self, reading):
        for image in itertools.cycle(self.images):
            if reading.stopped.wait(0.002):
                return
            yield Frame(image, time.time())


@pytest.mark.parametrize("method", ["frozen", "auto"])
def test_cameras_pool_their_frames_only_where_no_state_stands_between(method, calls):
    images = np.split(pictures(60), 6)
    cameras = {str(index): Camera(part) for index, part in enumerate(images)}
    with running(cameras, method=method, batch_size=2, probs=True) as run:
        wait_for(lambda: all(len(run.rows(name)) >= 40 for name in cameras))
    assert (max(map(len, calls)) > 1) == (method == "frozen")
    for account in run.engine.accounts:
        read = run.engine.lanes[account.name].intake.position.frame
        assert len(run.rows(account.name)) + account.dropped.total() == read
    frozen = se.adapt(tiny_net(), "frozen", **PLAIN)
    for name, camera in cameras.items() if method == "frozen" else ():
        expected = frozen.predict(camera.images.transpose(0, 3, 1, 2)).probs
        found = torch.tensor([row["probs"] for row in run.rows(name)])
        assert (torch.cdist(found, expected, 1).amin(1) < 1e-4).all()
