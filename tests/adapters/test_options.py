"""Options, and the other arguments of `adapt`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_adapters import AdapterError, adapt
from stream_adapters.methods.cotta import CottaOptions
from stream_adapters.options import resolve
from support import PLAIN, frames, same, tiny_net

quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize(
    ("classes", "size", "gate", "optimizer"),
    [
        (10, 32, 0.92, "adam"),
        (100, 32, 0.72, "adam"),
        (10, 224, 0.1, "nesterov"),
        (1000, None, 0.1, "nesterov"),
    ],
)
def test_defaults_follow_the_model(classes, size, gate, optimizer):
    options = adapt(tiny_net(classes), "cotta", **PLAIN, size=size).options
    assert (options.gate, options.optimizer) == (gate, optimizer)


@quick
@given(lr=st.floats(0, 10), views=st.integers(1, 10**6), symmetric=st.booleans())
def test_text_means_what_the_value_does(lr, views, symmetric):
    values = {"lr": lr, "views": views, "symmetric": symmetric}
    as_text = {key: f" {value} " for key, value in values.items()}
    assert resolve(CottaOptions, as_text, "cifar10", "cotta") == CottaOptions(**values)


@quick
@given(key=st.sampled_from(["gate", "views", "symmetric", "augment"]), text=st.text(max_size=6))
def test_any_text_is_taken_in_range_or_refused_by_name(key, text):
    try:
        options = resolve(CottaOptions, {key: text}, "cifar10", "cotta")
    except AdapterError as error:
        assert key in str(error)
    else:
        assert 0 <= options.gate <= 1 and options.views >= 1 and options.augment in ("strong", "flip", "none")


@pytest.mark.parametrize(
    ("method", "keywords", "message"),
    [
        ("cota", {}, "Did you mean 'cotta'"),
        ("note", {"kapa": 3}, "no option 'kapa'. Did you mean 'kappa'"),
        ("frozen", {"lr": 1}, "has no options"),
        ("note", {"memory": 0}, "whole number from 1"),
        ("note", {"memory": 2.5}, "whole number"),
        ("note", {"lr": "nan"}, "must be a number"),
        ("note", {"lr": True}, "must be a number"),
        ("tent", {"optimizer": "lion"}, "one of adam, sgd, nesterov"),
        ("tent", {"mean": None}, "mean and std"),
        ("tent", {"mean": [123.7, 116.3, 103.5]}, "Divide mean and std by 255"),
        ("tent", {"std": 0}, "no std 0"),
        ("tent", {"threshold": 0.5}, "two-class model"),
        ("tent", {"class_names": ["a", "b"]}, "2 class names for 5 classes"),
        ("tent", {"device": "cuda:99"}, "GPUs"),
        ("tent", {"size": 0}, "from 1 to 4096"),
    ],
)
def test_mistakes_are_named(method, keywords, message):
    with pytest.raises(AdapterError, match=message):
        adapt(tiny_net(), method, **PLAIN | keywords)


@pytest.mark.parametrize("images", [frames(2) / 255, frames(2).permute(0, 2, 3, 1), frames(2)[0], frames(0)])
def test_images_of_another_form_are_refused(images):
    with pytest.raises(AdapterError, match=r"uint8 RGB of shape \[N, 3, H, W\]"):
        adapt(tiny_net(), "frozen", **PLAIN).step(images)


def test_arrays_work_even_reversed_or_read_only():
    learner, array = adapt(tiny_net(), "frozen", **PLAIN), frames(3).numpy()[:, ::-1]
    array.flags.writeable = False
    assert torch.equal(learner.step(array).logits, learner.step(frames(3).flip(1)).logits)


def test_images_are_resized_to_the_models_size():
    learner = adapt(tiny_net(), "note", **PLAIN, size=(8, 10))
    learner.step(frames(2, size=(40, 30)))
    assert learner.memory.frames.images.shape == (2, 3, 8, 10)


def test_a_single_logit_is_a_sigmoid():
    net, images = tiny_net(classes=1), frames(9)
    out = adapt(net, "frozen", mean=0, std=1).step(images)
    torch.testing.assert_close(out.probs[:, 1], net(images / 255).sigmoid()[:, 0], atol=1e-5, rtol=0)


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    learner, other = adapt(tiny_net(), "cotta", **PLAIN), adapt(tiny_net(classes=3), "cotta", **PLAIN)
    learner.step(frames(16))
    before = learner.state_dict()
    with pytest.raises(AdapterError, match="does not fit"):
        learner.load_state_dict(other.state_dict())
    with pytest.raises(AdapterError, match="belongs to the method 'tent'"):
        learner.load_state_dict(adapt(tiny_net(), "tent", **PLAIN).state_dict())
    assert same(learner.state_dict(), before)
