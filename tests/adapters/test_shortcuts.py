"""The savings that are always on give what the plain computation gives."""

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from stream_adapters import adapt
from stream_adapters.parts.norms import LONG_SUM, BatchStatistics, Observation
from support import PLAIN, frames, normalised, tiny_net, unsettle

SIDE = 32
LONG = LONG_SUM // SIDE**2  # frames


class Net(nn.Module):
    """`join` decides what else happens to the second convolution's output."""

    def __init__(self, join):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
        self.conv, self.norm, self.head = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Linear(4, 3)
        self.join = join
        unsettle(self).eval()

    def forward(self, x):
        return self.head(self.join(self, self.conv(self.stem(x))).mean((2, 3)))


JOINS = {
    "read again": lambda net, y: net.norm(y).relu() + y,
    "read without a gradient": lambda net, y: net.norm(y) * y.detach(),
    "changed first": lambda net, y: net.norm(y.relu_()),
    "norm used twice": lambda net, y: net.norm(net.norm(y)),
    "convolution used twice": lambda net, y: net.conv(net.norm(y)),
    "weight borrowed": lambda net, y: net.norm(y) * net.norm.running_var[:, None, None],
}


def batch_norms_left(learner):
    return sum(hasattr(layer, "running_mean") for layer in learner.source.quick.net.modules())


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050", "tf_efficientnet_lite0"])
def test_folding_leaves_the_first_batch_norm_and_the_same_answers(name):
    torch.manual_seed(0)
    net, images = unsettle(timm.create_model(name, num_classes=7)).eval(), frames(4, size=(64, 64))
    learner = adapt(net, "frozen", size=64, **PLAIN)
    out = learner.step(images)
    torch.testing.assert_close(out.logits, net(normalised(images)), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(out.features, learner.source.embed(images), atol=1e-4, rtol=1e-4)
    assert batch_norms_left(learner) == 1


@pytest.mark.parametrize("method", ["frozen", "rotta"])
@pytest.mark.parametrize("join", JOINS)
def test_an_output_that_anything_else_needs_is_neither_folded_nor_overwritten(join, method):
    net, images = Net(JOINS[join]), frames(LONG, size=(SIDE, SIDE))
    learner = adapt(net, method, size=SIDE, **PLAIN)
    torch.testing.assert_close(learner.predict(images).logits, net(normalised(images)))
    assert batch_norms_left(learner) == 2


def test_a_layer_that_alone_reads_its_input_overwrites_it_with_the_same_answers():
    net, images = Net(lambda net, y: net.norm(y).relu()), frames(LONG, size=(SIDE, SIDE))
    learner = adapt(net, "rotta", size=SIDE, **PLAIN)
    assert all(norm.overwrites for norm in learner.model.norms)
    torch.testing.assert_close(learner.predict(images).logits, net(normalised(images)))


def test_folding_draws_no_number_from_the_programs_generator():
    net = tiny_net()
    before = torch.get_rng_state()
    adapt(net, "frozen", size=12, **PLAIN).step(frames(2))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_batch_statistics_of_a_long_sum_and_their_gradients_are_batch_norms(layout):
    torch.manual_seed(0)
    source = unsettle(nn.BatchNorm2d(3, momentum=1)).double()
    source.weight.data.normal_()
    layer, observation = BatchStatistics(source), Observation()
    x = (3 * torch.randn(LONG, 3, SIDE, SIDE).double() + 5).to(memory_format=layout).requires_grad_()
    results, weights = (layer.observe(x, observation), source(x)), torch.randn_like(x)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(torch.autograd.grad((y * weights).sum(), [x, *source.parameters()]) for y in results)
    )
    observation.commit()
    torch.testing.assert_close(layer.running_var, source.running_var)


def test_views_that_share_a_pass_keep_their_own_statistics():
    torch.manual_seed(0)
    layer, views = BatchStatistics(nn.BatchNorm2d(4)), [torch.randn(5, 4, 3, 3) * n + n for n in (1, 2, 3)]
    with torch.no_grad():
        found = layer.observe(torch.cat(views), observation := Observation(views=3))
    expected = [F.batch_norm(view, None, None, training=True) for view in views]
    torch.testing.assert_close(found, torch.cat(expected))
    assert not observation.targets


def test_cottas_answer_does_not_depend_on_how_many_views_share_a_pass(monkeypatch):
    learner, images = adapt(tiny_net(), "cotta", gate=1, views=5, **PLAIN), frames(16)
    together = learner.predict(images).logits
    monkeypatch.setattr("stream_adapters.methods.cotta.PASS_PIXELS", {"cpu": 2 * 16 * 12 * 12})
    torch.testing.assert_close(learner.predict(images).logits, together, atol=1e-4, rtol=1e-4)
