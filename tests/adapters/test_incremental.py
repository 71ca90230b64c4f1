"""What the class-incremental methods share, and the part that sets each apart."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F

from stream_adapters import AdapterError, Teachable, adapt, find_method, method_names
from stream_adapters.incremental.herd import Herd
from stream_adapters.incremental.trained import linear_logits
from support import PLAIN, frames, same, tiny_net

METHODS = [name for name in method_names() if find_method(name).adds_classes]
COLOURS = torch.tensor([[200, 0, 0], [0, 200, 0], [0, 0, 200], [200, 200, 0], [0, 200, 200], [200, 0, 200]])


def make(method, net=None, **keywords):
    return adapt(net or tiny_net(), method, **PLAIN, **keywords)


def task(*classes, count=16, seed=0):
    ids = torch.tensor(classes).repeat(count)
    return (frames(len(ids), seed) // 5 + COLOURS[ids, :, None, None]).byte(), [f"c{i}" for i in ids.tolist()]


def accuracy(learner, *classes):
    images, names = task(*classes, seed=99)
    return np.mean(
        [learner.class_names[i] == n for i, n in zip(learner.predict(images).classes, names, strict=True)]
    )


def two_tasks(learner, times=1):
    """The learner after a first task and a boundary, then `times` batches of a second."""
    learner.teach(*task(0, 1))
    learner.boundary()
    for seed in range(times):
        learner.teach(*task(2, 3, seed=seed))
    return learner


@pytest.mark.parametrize("method", METHODS)
def test_answers_as_the_model_until_two_classes_have_labels_then_needs_no_boundary(method):
    learner, images = (
        make(method, guard=True, teach=True, **{"steps": 12} if method == "ssil" else {}),
        frames(8),
    )
    own = make("frozen").predict(images).logits
    assert not isinstance(learner, Teachable) and learner.adds_classes
    torch.testing.assert_close(learner.step(images).logits, own)
    learner.teach(*task(0, count=4))
    torch.testing.assert_close(learner.glance(images).logits[:, :5], own)
    with pytest.raises(AdapterError, match="no class 6"):
        learner.teach(images[:2], ["unseen", 6])
    learner.teach(*task(0, 1))
    assert learner.class_names == [*"01234", "c0", "c1"] and accuracy(learner, 0, 1) > 0.9


def test_a_new_class_after_many_labels_ends_a_task_by_itself():
    learner = make("lwf", batch=256)
    learner.teach(*task(0, 1, count=64))
    learner.teach(*task(2, count=128))
    learner.teach(*task(1))
    assert learner.old == 0
    learner.teach(*task(3))
    assert learner.old == len(learner.past.weight) == 3


@pytest.mark.parametrize("method", ["lwf", "ewc", "icarl", "der", "foster", "ssil"])
def test_teachers_importances_and_moments_grow_with_the_head_and_any_size_restores(method):
    large, small = two_tasks(make(method)), make(method)
    small.teach(*task(4, 5))
    little = small.state_dict()
    small.load_state_dict(large.state_dict())
    for learner in (large, small):
        learner.boundary()
        assert learner.teach(*task(4, 5))
    assert same(small.state_dict(), large.state_dict()) and large.predict(frames(2)).probs.shape == (2, 11)
    large.load_state_dict(little)
    assert large.teach(*task(0)) and large.class_names[5:] == ["c4", "c5", "c0"]


@pytest.mark.parametrize("method", ["replay", "ssil"])
def test_a_step_that_is_not_finite_is_refused(method, monkeypatch):
    learner = two_tasks(make(method))
    before = learner.state_dict()
    monkeypatch.setattr(learner, "loss", lambda views, features, rows: features.sum() * torch.nan)
    assert learner.teach(*task(2, 3)) == 0
    assert all(same(learner.state_dict()[part], before[part]) for part in ("model", "trainer"))


def test_simplecil_is_the_cosine_with_class_means():
    learner, (images, names) = make("simplecil"), task(0, 1, 2)
    learner.teach(images, names)
    features = learner.embed(images)
    means = features.view(16, 3, -1).mean(0)
    expected = 16 * F.cosine_similarity(features[:, None], means, dim=2)
    torch.testing.assert_close(learner.predict(images).logits[:, 5:], expected)


def test_slda_is_shrunk_lda_on_all_labels_whatever_their_order():
    learner, backward, images = make("slda"), make("slda"), frames(60)
    learner.teach(images, [0, 1, 2] * 20)
    for row in reversed(range(60)):
        backward.teach(images[row : row + 1], [row % 3])
    unit = F.normalize(learner.embed(images)).double().numpy()
    assert unit.shape == (60, 8 + 6)
    means = unit.reshape(20, 3, -1).mean(0)
    covariance = np.cov((unit.reshape(20, 3, -1) - means).reshape(60, -1).T, bias=True)
    weights = np.linalg.solve(covariance + np.eye(14) * np.trace(covariance) / 14 * (0.01 + 14 / 60), means.T)
    expected = torch.tensor(unit @ weights - np.diag(means @ weights) / 2).softmax(1).float()
    for found in (learner, backward):
        torch.testing.assert_close(found.predict(images).probs[:, :3], expected, atol=1e-3, rtol=0)


def test_ranpac_parts_classes_that_no_plane_does():
    signs = torch.randint(2, (200, 2), generator=torch.Generator().manual_seed(0))
    features, labels = F.pad(2.0 * signs - 1, (0, 6), value=0.3), signs.sum(1) % 2

    def right(method):
        (learner := make(method, stages=0)).teach_features(features, labels)
        return (learner.logits(features).argmax(1) == labels).float().mean()

    assert right("ranpac") == 1 and right("slda") < 0.8


def test_finetune_forgets_and_replay_does_not():
    forgetful, rehearsing = (
        two_tasks(make(method, head_lr=0.05, lr=0.05), 25) for method in ("finetune", "replay")
    )
    assert (
        accuracy(forgetful, 2, 3) == accuracy(rehearsing, 0, 1, 2, 3) == 1
        and accuracy(forgetful, 0, 1) <= 0.5
    )


def test_lwf_holds_the_old_classes_outputs():
    def drift(distil):
        learner, (images, _) = two_tasks(make("lwf", distil=distil, lr=0.05), 15), task(2, 3)
        now, past = learner.predict(images).logits[:, 5:7], learner.past(images)
        return (now.diff() - past.diff()).abs().mean()

    assert drift(3) < drift(0) / 2


def test_ewc_holds_the_weights_that_mattered_and_moves_no_statistics():
    def drift(strength):
        learner = two_tasks(make("ewc", strength=strength, lr=0.05), 15)
        assert same(dict(learner.model.net.named_buffers()), dict(tiny_net().named_buffers()))
        parts = zip(learner.anchor.importances, learner.model.parameters, learner.anchor.anchors, strict=True)
        return sum((importance * (weight - anchor) ** 2).sum() for importance, weight, anchor in parts)

    assert drift(10) < drift(0) / 3


def test_herding_keeps_the_class_mean_and_all_of_a_class_below_its_quota():
    herd, generator = Herd(24, 1, torch.device("cpu")), torch.Generator().manual_seed(0)
    features, images = F.normalize(torch.randn(203, 4, generator=generator)), frames(203)
    labels = torch.tensor([1] * 3 + [0] * 200)
    for rows in torch.arange(203).split(29):
        herd.gather(images[rows], features[rows], labels[rows])
    assert herd.labels.bincount().tolist() == [21, 3]
    kept = (herd.frames.images[:, None] == images).flatten(2).all(2).float().argmax(1)
    assert torch.equal(labels[kept], herd.labels)
    error = features[kept][herd.labels == 0].mean(0) - features[3:].mean(0)
    assert error.norm() < 0.06  # a random 21 would be off by 0.2


def test_icarl_answers_by_the_means_of_its_exemplars():
    learner = two_tasks(make("icarl", memory=20))
    learner.boundary()
    unit, images = F.normalize(learner.embed(learner.memory.frames.images)), frames(9)
    means = torch.stack([unit[learner.memory.labels == row].mean(0) for row in range(4)])
    expected = 16 * F.cosine_similarity(learner.embed(images)[:, None], means, dim=2)
    torch.testing.assert_close(learner.predict(images).logits[:, 5:], expected)


@pytest.mark.parametrize("method", ["wa", "der"])
def test_weight_aligning_undoes_longer_new_rows(method):
    learner, images = two_tasks(make(method)), frames(9)
    before = learner.predict(images).logits
    learner.head.weight.data[2:] *= 3
    torch.testing.assert_close(learner.predict(images).logits, before)
    learner.boundary()
    torch.testing.assert_close(learner.predict(images).logits, before)


def test_der_freezes_a_backbone_for_each_task_up_to_its_limit():
    learner, images = make("der", branches=1, lr=0.05), frames(9)
    learner.teach(*task(0, 1))
    first = learner.embed(images)[:, :8]
    for classes in ((2, 3), (4, 5)):
        learner.boundary()
        learner.teach(*task(*classes))
    new, old = learner.embed(images).chunk(2, 1)
    assert torch.equal(old, first) and not torch.allclose(new, first, atol=1e-3)


def test_memo_freezes_only_the_last_block_on_a_trunk_that_learns():
    learner, images = two_tasks(make("memo", lr=0.05), 3), frames(9)
    (old,) = learner.frozen
    assert old.owned_names == ["3.weight", "3.bias"] and old.net[0].weight is learner.model.net[0].weight
    assert not torch.equal(old.net[3].weight, learner.model.net[3].weight)
    torch.testing.assert_close(learner.embed(images)[:, 8:16], F.normalize(old.embed(images)))


def test_models_and_exemplars_share_one_budget():
    backbone, block, image, budget = 4 * 636, 4 * 440, 3 * 12 * 12, 2**14
    for method, copies in {"icarl": 0, "foster": backbone, "memo": 4 * block, "der": 4 * backbone}.items():
        assert len(two_tasks(make(method, megabytes=budget / 2**20)).memory) == (budget - copies) // image
    with pytest.raises(AdapterError, match="leaves none for exemplars"):
        make("der", megabytes=0.005)


def test_foster_compresses_both_backbones_into_one():
    def gap(compress):
        learner, (images, _) = two_tasks(make("foster", compress=compress, head_lr=0.02), 4), task(0, 1, 2, 3)
        learner.own.weight.data[:2] *= 0.7  # so that only the pair knows the old classes
        pair = learner.predict(images).probs[:, 5:]
        learner.boundary()
        single = linear_logits(learner.model.embed(images), learner.own.weight).softmax(1)
        torch.testing.assert_close(learner.predict(images).probs[:, 5:], single)
        return (single - pair).abs().mean()

    assert gap(30) < gap(0) / 2


@pytest.mark.parametrize("variant", ["finetune", "ssf", "adapter", "prompt", "shallow-prompt"])
def test_adam_adapts_on_the_first_task_alone_and_answers_each_frame_on_its_own(variant):
    torch.manual_seed(0)
    net = timm.models.VisionTransformer(12, 4, num_classes=5, embed_dim=16, depth=2, num_heads=2)
    learner, resumed, images = *(make("adam", net, variant=variant, lr=0.05) for _ in range(2)), frames(6)
    untrained = F.normalize(learner.model.embed(images))
    learner.teach(*task(0, 1))
    learner.boundary()
    adapted, original = (features := learner.embed(images)).chunk(2, 1)
    torch.testing.assert_close(original, F.normalize(learner.source.embed(images)))
    assert not torch.allclose(adapted, untrained, atol=1e-5)
    assert bool(learner.model.parameters) == (variant == "finetune")
    learner.teach(*task(2, 3))
    learner.boundary()
    resumed.load_state_dict(learner.state_dict())
    assert torch.equal(resumed.embed(images), features) and accuracy(resumed, 0, 1, 2, 3) > 0.9
    torch.testing.assert_close(learner.predict(images[:1]).logits, learner.predict(images).logits[:1])


def test_prompts_need_a_transformer():
    with pytest.raises(AdapterError, match="variant=ssf"):
        make("adam", variant="prompt")


def test_ssil_learns_to_draw_unlabelled_frames_and_to_cluster_them():
    def after(batches, **options):
        learner, images = (
            make("ssil", clusters=4, head_lr=0.02, lr=0.02, **options),
            task(0, 1, 2, 3, count=8)[0],
        )
        for _ in range(batches):
            learner.step(images)
        logits, style = learner.encode(learner.embed(images))
        drawn = learner.decoder(torch.cat([logits.softmax(1), style], 1)).view(32, 3, -1).mean(2)
        return (drawn - images.float().mean((2, 3)) / 255).abs().mean(), logits.softmax(1).amax(1).mean()

    (error, sureness), (_, unpushed) = after(60, adversarial=1), after(60, adversarial=0)
    assert error < after(0)[0] / 2 and sureness > unpushed


def test_ssil_gives_a_class_the_free_cluster_that_answers_it_most_until_none_is_left():
    learner, (images, names) = make("ssil", clusters=3), task(0)
    best = learner.encode(learner.embed(images))[0].softmax(1).mean(0).argmax()
    learner.teach(images, names)
    learner.teach(images[:2], ["twin", "triplet"])
    assert learner.assigned["clusters"][0] == best and sorted(learner.assigned["clusters"]) == [0, 1, 2]
    before = learner.state_dict()
    with pytest.raises(AdapterError, match="4 classes, and ssil has 3 clusters"):
        learner.teach(*task(1))
    assert same(learner.state_dict(), before)
