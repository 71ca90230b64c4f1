"""Each method's rule, worked out with plain torch and compared with the learner."""

import copy
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stream_adapters import AdapterError, adapt
from stream_adapters.parts.instance_aware import InstanceAware
from stream_adapters.parts.memory import BalancedReservoir
from stream_adapters.parts.norms import Observation
from support import PLAIN, frames, normalised, same, tiny_net, unsettle


def batch_statistics(net):
    net = copy.deepcopy(net)
    net[1].train(), net[4].train()
    return net


def close(a, b):
    torch.testing.assert_close(a, b, atol=2e-3, rtol=1e-3)


def test_norm_is_batch_norm_in_training_mode():
    net, images = tiny_net(), frames(32)
    close(adapt(net, "norm", **PLAIN).step(images).logits, batch_statistics(net)(normalised(images)))


def test_small_batches_use_the_statistics_of_the_frames_gathered_before_them():
    net, images = tiny_net(), frames(65)
    learner = adapt(net, "norm", **PLAIN)
    answers = torch.cat([learner.step(image).logits for image in images.split(1)])
    close(answers[:64], net(normalised(images[:64])))
    gathered = copy.deepcopy(net)
    torch.optim.swa_utils.update_bn([normalised(images[:64])], gathered)
    close(answers[64:], gathered(normalised(images[64:])))


def test_tent_is_adam_on_the_entropy():
    net = tiny_net()
    learner, plain = adapt(net, "tent", **PLAIN, lr=0.01), batch_statistics(net)
    optimiser = torch.optim.Adam([*plain[1].parameters(), *plain[4].parameters()], 0.01)
    for seed in range(4):
        logits = plain(normalised(frames(32, seed)))
        close(learner.step(frames(32, seed)).logits, logits)
        optimiser.zero_grad()
        torch.distributions.Categorical(logits=logits).entropy().mean().backward()
        optimiser.step()


def test_cotta_teacher_averages_a_student_that_learns_its_augmented_answer():
    net = tiny_net()
    options = {"gate": 1, "views": 2, "augment": "flip", "restore": 0, "teacher_momentum": 0.5}
    learner = adapt(net, "cotta", **PLAIN, **options, optimizer="sgd", lr=0.005)
    teacher, student = batch_statistics(net), batch_statistics(net)
    optimiser = torch.optim.SGD(student.parameters(), 0.005, momentum=0.9)
    for seed in range(4):
        x = normalised(frames(32, seed))
        target = teacher(x.flip(3)).detach()
        close(learner.step(frames(32, seed)).logits, target)
        optimiser.zero_grad()
        F.cross_entropy(student(x), target.softmax(1)).backward()
        optimiser.step()
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.data = (slow.data + fast.data) / 2


def test_cotta_uses_views_only_when_the_source_is_unsure():
    net, images = tiny_net(), frames(32)
    plain = batch_statistics(net)(normalised(images))
    confidence = plain.softmax(1).amax(1).mean().item()
    close(adapt(net, "cotta", **PLAIN, gate=confidence - 0.01).predict(images).logits, plain)
    unsure = [
        adapt(net, "cotta", **PLAIN, gate=confidence + 0.01, seed=s).predict(images).logits for s in (0, 1)
    ]
    assert (unsure[0] - plain).abs().max() > 0.05 and not torch.equal(*unsure)


def test_cotta_restores_the_stated_share_of_weights():
    net = tiny_net()
    learner = adapt(net, "cotta", **PLAIN, gate=1, views=1, restore=0.25)
    learner.step(frames(32))
    assert 0.18 < (learner.student.net[3].weight == net[3].weight).float().mean() < 0.32


def published_iabn(x, mean, var, layer, kappa):
    def shrink(difference, margin):
        return difference.sign() * (difference.abs() - margin).relu()

    area = x[0, 0].numel()
    own_var, own_mean = torch.var_mean(x, (2, 3), keepdim=True)
    mean = mean + shrink(own_mean - mean, kappa * ((var + 1e-5) / area).sqrt())
    var = (var + shrink(own_var - var, kappa * (var + 1e-5) * (2 / (area - 1)) ** 0.5)).relu()
    return (x - mean) / (var + 1e-5).sqrt() * layer.weight[:, None, None] + layer.bias[:, None, None]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_fused_instance_aware_layer_and_its_gradients_follow_the_formula(layout):
    torch.manual_seed(0)
    source = unsettle(nn.BatchNorm2d(4)).double()
    source.weight.data.normal_()
    layer = InstanceAware(source, kappa=2, momentum=0.1)
    x = torch.randn(6, 4, 5, 7).double() * (2 * torch.rand(6, 4, 1, 1)) + 0.4 * torch.randn(6, 4, 1, 1)
    x, weights = x.to(memory_format=layout).requires_grad_(), torch.randn_like(x)
    stored = source.running_mean[:, None, None], source.running_var[:, None, None]
    torch.testing.assert_close(layer(x), published_iabn(x, *stored, source, 2))

    observation = Observation()
    var, mean = torch.var_mean(x, (0, 2, 3), keepdim=True)
    results = layer.observe(x, observation), published_iabn(x, mean, var, source, 2)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(torch.autograd.grad((y * weights).sum(), [x, *source.parameters()]) for y in results)
    )
    observation.commit()
    torch.testing.assert_close(layer.running_var, 0.9 * source.running_var + 0.1 * var.flatten())


def test_note_does_not_depend_on_batching():
    images, learners = frames(192), [adapt(tiny_net(), "note", **PLAIN, lr=0.01) for _ in range(2)]
    whole = torch.cat([learners[0].step(batch).logits for batch in images.split(64)])
    close(torch.cat([learners[1].step(batch).logits for batch in images.split(1)]), whole)
    assert same(learners[0].memory.state_dict(), learners[1].memory.state_dict())
    assert [learner.version for learner in learners] == [3, 3]


def test_the_reservoir_balances_classes_and_samples_each_uniformly():
    ages = []
    for seed in range(30):
        classes = [0] * 200 + [1] * 30 + [2] * 20
        random.Random(seed).shuffle(classes)
        memory = BalancedReservoir(12, torch.device("cpu"))
        memory.offer(torch.arange(250).byte().view(-1, 1, 1, 1).expand(-1, 3, 1, 1), classes, seed)
        kept = memory.frames.images[:, 0, 0, 0].tolist()
        assert Counter(memory.classes) == {0: 4, 1: 4, 2: 4}
        assert [classes[index] for index in kept] == memory.classes
        ages += [index for index in kept if classes[index] == 0]
    assert 105 < sum(ages) / len(ages) < 145


def test_a_batch_cannot_be_learned_from_twice():
    learner = adapt(tiny_net(), "tent", **PLAIN)
    _, pending = learner.infer(frames(16))
    learner.learn(pending)
    with pytest.raises(AdapterError, match="Call infer again"):
        learner.learn(pending)
