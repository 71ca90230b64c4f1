"""The CPU's quicker kernels give what torch's own layers give."""

import copy
import pickle

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from stream_adapters import adapt
from stream_adapters.models import kernels
from support import PLAIN, frames, normalised, tiny_net

pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


def quick(layer):
    kernels.use_kernels(twin := copy.deepcopy(layer))
    return twin


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    widths=st.tuples(st.sampled_from([1, 3, 16]), st.sampled_from([1, 5, 16])),
    groups=st.sampled_from([1, 2, 8]),
    geometry=st.fixed_dictionaries(
        {
            "kernel_size": pairs,
            "stride": pairs,
            "dilation": pairs,
            "padding": st.sampled_from([0, (1, 2), "valid"]),
            "padding_mode": st.sampled_from(["zeros", "zeros", "replicate"]),
            "bias": st.booleans(),
        }
    ),
    shapes=st.lists(
        st.tuples(st.integers(1, 3), st.integers(7, 9), st.integers(7, 9)), min_size=1, max_size=3
    ),
    layout=st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
def test_any_convolution_is_torchs_own_whatever_shape_came_before(widths, groups, geometry, shapes, layout):
    assume(groups * widths[0] > 1)
    torch.manual_seed(0)
    plain = nn.Conv2d(groups * widths[0], groups * widths[1], groups=groups, **geometry)
    layer = quick(plain)
    for count, *size in shapes:
        x = torch.randn(count, plain.in_channels, *size).to(memory_format=layout)
        with torch.no_grad():
            torch.testing.assert_close(
                first := layer(x), plain(x), check_stride=layout != torch.channels_last
            )
            assert torch.equal(layer(x), first)  # now packed


@pytest.mark.parametrize("shape", [(3, 256), (200, 256), (2, 99, 256), (2, 9, 11, 256)])
def test_a_linear_layer_and_its_gradients_are_torchs_own(shape):
    torch.manual_seed(0)
    plain, x = nn.Linear(256, 130), torch.randn(*shape[::-1]).permute(*range(len(shape))[::-1])
    layer, weights = quick(plain), torch.randn(*shape[:-1], 130)
    with torch.no_grad():
        torch.testing.assert_close(first := layer(x), plain(x), check_stride=True)
        assert torch.equal(layer(x), first)
    x.requires_grad_()
    found = (torch.autograd.grad((it(x) * weights).sum(), [x, *it.parameters()]) for it in (layer, plain))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_packed_weight_follows_a_change_and_too_small_an_input_is_an_error():
    layer = quick(nn.Conv2d(4, 4, 3, bias=False))
    layer(x := torch.randn(2, 4, 5, 5).to(memory_format=torch.channels_last))
    before = layer(x)
    layer.weight.mul_(2)
    torch.testing.assert_close(layer(x), 2 * before)
    with pytest.raises(RuntimeError):
        layer(x[:, :, :2])


def test_streams_share_packed_weights_and_a_model_travels_without_them():
    net, images = tiny_net(), frames(4)
    learner = adapt(net, "auto", size=12, **PLAIN)
    learner.step(images)
    ours, sources = (
        [layer for layer in model.net.modules() if isinstance(layer, kernels.Conv2d)]
        for model in (learner.model, learner.source)
    )
    assert ours and all(a.packing is b.packing for a, b in zip(ours, sources, strict=True))
    with torch.no_grad():
        torch.testing.assert_close(
            pickle.loads(pickle.dumps(learner.source))(images), net(normalised(images))
        )
    assert list(map(type, learner.source.plain_net().modules())) == list(map(type, net.modules()))
