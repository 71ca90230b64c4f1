"""The guard, around every method and around learners that are made to fail."""

import io

import pytest
import torch

from stream_adapters import Answer, Learner, Options, adapt, load_model, method_names
from stream_adapters.guard import PAUSE, SNAPSHOT_EVERY, Guard, GuardEvent
from stream_adapters.parts.values import Values
from support import PLAIN, QUICKER, RESNET20, cifar, frames, needs_shared, same, tensors_in, tiny_net


class Faulty(Learner[Options]):
    """The frozen model's logits times `scale`, plus `bias` on class 0."""

    def build(self):
        self.model = self.source
        self.fault = self.keep("fault", Values(self.source.device, scale=1.0, bias=0.0))

    def answer(self, images):
        logits = self.model(images) * self.fault["scale"]
        logits[:, 0] += self.fault["bias"]
        return Answer(logits)

    def glance(self, images):
        return self.predict(images)

    def update(self, images, answer):
        return 1


def make(method):
    return adapt(tiny_net(), method, **PLAIN, **QUICKER.get(method, {}))


def faulty():
    return Guard(Faulty("faulty", make("frozen").source, Options()))


def feed(learner, count, first_seed=0, batch=64):
    return [learner.step(frames(batch, first_seed + i)).logits for i in range(count // batch)]


def kinds(guard):
    return [event.kind for event in guard.events]


@pytest.mark.parametrize("method", method_names())
def test_blank_and_repeated_frames_are_answered_and_never_learned(method):
    guard, plain, images = Guard(make(method)), make(method), frames(20)
    green = torch.tensor([0, 135, 0], dtype=torch.uint8).view(1, 3, 1, 1).expand(12, 3, 12, 12)
    spoiled = torch.cat([green, images[:10], images[9:10].expand(9, -1, -1, -1), images[10:]])
    expected = plain.step(images)
    found = guard.step(spoiled)
    assert found.logits.isfinite().all() and len(found.logits) == len(spoiled)
    assert torch.equal(found.logits[[*range(12, 22), *range(31, 41)]], expected.logits)
    guard.step(images[-1:])  # a repeat across batches
    assert same(guard.learner.state_dict(), plain.state_dict())
    assert guard.skipped == {"blank": 12, "frozen_picture": 10, "non_finite": 0}
    assert guard.events == [GuardEvent(7, "blank", "skipped"), GuardEvent(29, "frozen_picture", "skipped")]


def test_a_small_change_in_a_still_scene_is_not_a_frozen_picture():
    guard, images = Guard(make("auto")), frames(1).repeat(2, 1, 1, 1)
    images[1, 0, 5, 5] ^= 64
    guard.step(images)
    assert guard.learner.frames == 2


def test_a_healthy_auto_is_left_alone():
    guard = Guard(make("auto"))
    assert same(feed(guard, 256), feed(make("auto"), 256))
    assert not guard.events and guard.version == 4 and guard.predict(frames(3)).smoothed is not None


def test_non_finite_answers_are_replaced_and_the_last_good_state_returns():
    guard, images = faulty(), frames(8, 99)
    guard.learner.fault["scale"] = 1.5
    feed(guard, SNAPSHOT_EVERY)
    guard.learner.fault["bias"] = float("nan")
    assert torch.equal(guard.step(images).logits, guard.source(images))
    assert guard.learner.fault == {"scale": 1.5, "bias": 0}
    assert guard.events[-1] == GuardEvent(SNAPSHOT_EVERY, "non_finite", "rolled_back")


def test_an_update_that_turns_non_finite_is_undone_before_a_checkpoint_can_see_it():
    guard = Guard(make("tent"))
    guard.learner.trainer.step = lambda loss: guard.learner.model.parameters[0].data.fill_(torch.inf)
    guard.step(frames(32))
    assert guard.events == [GuardEvent(0, "non_finite", "reset")]
    assert all(tensor.isfinite().all() for tensor in tensors_in(guard.state_dict()))


@pytest.mark.parametrize("batch", [1, 64])
def test_a_collapse_onto_one_class_is_undone(batch):
    guard = faulty()
    guard.learner.fault["bias"] = 1000.0
    feed(guard, 320, batch=batch)
    assert kinds(guard) == ["collapse"] and guard.learner.fault["bias"] == 0


def test_a_learner_that_keeps_collapsing_is_suspended_for_a_time():
    guard, images = faulty(), frames(8, 99)
    for _ in range(2):
        guard.learner.fault["bias"] = 1000.0
        feed(guard, 320)
    guard.learner.fault["scale"] = 2.0
    assert guard.fallen_back and torch.equal(guard.predict(images).logits, guard.source(images))
    feed(guard, PAUSE, batch=512)
    assert kinds(guard) == ["collapse", "collapse", "recovered"] and not guard.fallen_back


def test_resumes_and_resets_exactly_and_predicts_purely():
    original, resumed, file = Guard(make("tent")), Guard(make("tent")), io.BytesIO()
    feed(original, SNAPSHOT_EVERY + 64)
    original.step(frames(9) * 0)
    torch.save(state := original.state_dict(), file)
    original.predict(frames(64, 7))
    assert same(original.state_dict(), state)
    file.seek(0)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    assert same(feed(resumed, 192, 50), feed(original, 192, 50))
    assert same(resumed.state_dict(), original.state_dict()) and resumed.events == original.events != []
    resumed.reset()
    assert same(resumed.state_dict(), Guard(make("tent")).state_dict())


@needs_shared
def test_tent_falls_back_on_a_single_class_which_is_no_collapse_and_returns_after_it():
    model, images = load_model("cifar-resnet20", RESNET20), cifar("clean", 1536)
    frozen = adapt(model, "frozen")
    scene = images[torch.cat([frozen.predict(part).classes for part in images.split(64)]) == 8][:128]
    guard = Guard(adapt(model, "tent"))
    assert (adapt(model, "tent").predict(scene).classes == 8).float().mean() < 0.5
    assert all((guard.step(part).classes == 8).all() for part in scene.split(64))
    assert kinds(guard) == ["worse_than_frozen"]
    for part in cifar("contrast", 512).split(64):
        guard.step(part)
    assert kinds(guard) == ["worse_than_frozen", "recovered"]
