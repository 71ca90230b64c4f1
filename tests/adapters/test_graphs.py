"""Replayed graphs against eager calls: on a GPU if there is one, or else with a stand-in for CUDA."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from stream_adapters import adapt, find_method, method_names
from stream_adapters.graphs import cache
from stream_adapters.graphs.pool import Pool
from stream_adapters.parts import restoration
from support import PLAIN, QUICKER, frames, same, tiny_net

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REPLAYED = [name for name in method_names() if find_method(name).replays]


class Tape(TorchDispatchMode):
    """Notes each operation with the very tensors that it was given, and what it wrote over."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operation, _, arguments=(), keywords=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        keywords, schema = keywords or {}, operation._schema
        given = dict(zip((each.name for each in schema.arguments), arguments, strict=False)) | keywords
        written = [given.get(it.name) for it in schema.arguments if it.alias_info and it.alias_info.is_write]
        self.overwritten += [(each, each.clone()) for each in tree_leaves(written)]
        result = operation(*arguments, **keywords)
        made = [] if any(each.alias_info for each in schema.returns) else tree_leaves(result)
        if written or made:
            self.calls.append((operation, arguments, keywords, made))
        return result


class StandIn(Pool):
    """Like CUDA, it runs no Python on a replay, does nothing while it records, and spoils old results."""

    serves = staticmethod(lambda device: True)
    queue = staticmethod(lambda device: device)

    def capacity(self):
        return 1000

    def _open(self):
        self.results = []

    def record(self, function):
        with Tape() as tape:
            result = function()
        for tensor, before in reversed(tape.overwritten):
            tensor.data.copy_(before)
        held = {id(each) for _, _, _, made in tape.calls for each in made}
        results = [each for each in cache.flatten(result)[1] if id(each) in held and each.is_floating_point()]

        @torch.no_grad()
        def launch():
            while self.results and self.lease() is None:
                self.results.pop().data.fill_(torch.nan)
            for operation, arguments, keywords, made in tape.calls:
                for place, value in zip(made, tree_leaves(operation(*arguments, **keywords)), strict=False):
                    if place is not None:
                        place.data.copy_(value)
            self.results += results

        self.size += 1
        return launch, result


@pytest.fixture(autouse=True)
def process(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(cache, "Pool", StandIn)
    monkeypatch.setattr(cache, "_process", fresh := cache._Process())
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return fresh


def make(method, net=None, **keywords):
    keywords = {"graphs": True} | keywords
    return adapt(
        net or tiny_net(), method, size=12, device=DEVICE, **PLAIN, **QUICKER.get(method, {}), **keywords
    )


def played(learner, sizes=(64,) * 6):
    outputs = [learner.step(frames(size, seed), [seed % 3] * size) for seed, size in enumerate(sizes)]
    return [torch.cat([getattr(out, name) for out in outputs]) for name in ("logits", "features")]


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("method", REPLAYED)
def test_replays_answer_as_eager_calls_do_through_a_change_of_state(method, guard, process, caplog):
    found = []
    for graphs in (False, True):
        learner = make(method, graphs=graphs, guard=guard)
        first, state = played(learner, [64] * 5 + [1] * 5), learner.state_dict()
        second = played(learner, [32, 64] * 2)
        learner.load_state_dict(state)
        learner.gap()
        found.append([first, second, played(learner, [64, 1, 64])])
        assert bool(process.recordings) == graphs
    assert_near(*found)
    assert not caplog.text


def test_streams_keep_their_own_passes_however_many_wait_to_be_learned_from():
    found = []
    for graphs in (False, True):
        learners, answers = [make("tent", graphs=graphs) for _ in range(cache.MOST_OPEN + 2)], []
        for turn in range(6):
            waiting = [each.infer(frames(16, 10 * turn + index)) for index, each in enumerate(learners)]
            for learner, (output, pending) in zip(learners, waiting, strict=True):
                learner.learn(pending)
                answers.append(output.logits)
        found.append(answers)
    assert_near(*found)


def test_an_answer_that_is_dropped_gives_its_pool_back(process):
    learner = make("tent")
    for seed in range(8):
        learner.infer(frames(16, seed))
    assert [len(pools) for pools in process.pools.values()] == [1] and process.recordings


def test_a_replayed_pass_refuses_a_second_gradient():
    learner = make("tent")
    played(learner)
    loss = learner.infer(frames(64))[1].answer.logits.sum()
    torch.autograd.grad(loss, learner.model.parameters, retain_graph=True)
    with pytest.raises(RuntimeError, match="only once"):
        torch.autograd.grad(loss, learner.model.parameters)


@pytest.mark.parametrize("method", ["frozen", "tent", "auto"])
def test_a_network_that_reads_its_values_runs_eagerly_and_others_still_replay(method, process, caplog):
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x if x.mean() > -9 else -x)

    net = Branching(*tiny_net())
    assert_near(played(make(method, net)), played(make(method, net, graphs=False)))
    assert caplog.text.count("runs without CUDA graphs") == 1
    assert torch.rand(2, device=DEVICE).isfinite().all()
    assert_near(played(learner := make("norm")), played(make("norm", graphs=False)))
    assert learner.model.graphs.recordings


def test_a_users_hooks_are_called_in_every_pass():
    net, calls = tiny_net(), []
    net[0].register_forward_hook(lambda *_: calls.append(1))
    learner = make("norm", net)
    calls.clear()
    played(learner)
    assert len(calls) == 6


def test_a_method_that_has_not_asked_for_graphs_has_none(process):
    played(learner := make("finetune"))
    assert not process.recordings and not learner.model.graphs.enabled


def test_graphs_that_take_too_much_memory_are_dropped_and_smaller_batches_still_replay(process, monkeypatch):
    learner = make("norm")
    with monkeypatch.context() as patch:
        patch.setattr(cache, "MEMORY_SHARE", -1)
        first = played(learner)
    assert_near(played(learner), first)
    assert not process.recordings
    played(learner, [16] * 4)
    assert len(process.recordings) == 1


def test_the_number_of_graphs_is_bounded(process, monkeypatch):
    monkeypatch.setattr(cache, "MOST_GRAPHS", 3)
    played(learner := make("norm"), [size for size in range(16, 24) for _ in range(4)])
    assert len(learner.model.graphs.recordings) == 3


def test_graphs_end_with_their_learner_and_a_copy_has_none(process):
    played(learner := make("norm"))
    twin = copy.deepcopy(learner)
    assert not twin.model.graphs.recordings and same(played(twin), played(learner))
    del learner, twin
    gc.collect()
    assert not process.recordings


def test_a_graph_keeps_what_it_took_from_a_cache():
    played(learner := make("auto"))
    rows = weakref.ref(restoration._basis(12, 12, learner.accept(frames(1)).device).bands)
    restoration._basis.cache_clear()
    assert rows() is not None and any(each._kept for each in learner._graphs.recordings.values())


@pytest.mark.parametrize("method", ["tent", "cotta", "vinil"])
@pytest.mark.parametrize("graphs", [False, True])
def test_a_state_continues_with_the_other_setting_whatever_its_layout(method, graphs):
    played(first := make(method, graphs=graphs), [64] * 2)
    second = make(method, graphs=not graphs)
    second.load_state_dict(tree_map_only(torch.Tensor, lambda it: it.cpu().contiguous(), first.state_dict()))
    assert_near(played(second), played(first))
