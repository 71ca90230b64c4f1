"""Base stages, and the few-shot methods that build on them."""

import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F

from stream_adapters import AdapterError, adapt
from stream_adapters.incremental.attention import attended_logits
from stream_adapters.incremental.statistics import cosine_logits
from stream_adapters.methods.incremental import fact
from stream_adapters.parts.neighbours import cosines
from stream_adapters.registry import Method
from stream_adapters.training.models import train
from stream_adapters.training.stage import BaseStage, Recipe
from support import PLAIN, frames, same, tiny_net

IMAGES = frames(96)
IDS = IMAGES.float().mean((2, 3)).argmax(1) + 3 * (IMAGES.float().mean((1, 2, 3)) > 127)
NAMES = list("abcdef")
NEW = torch.cat([frames(5, 1) // 8, 255 - frames(5, 2) // 8]), ["dark"] * 5 + ["light"] * 5


def fresh(method, cache=None, **recipe):
    recipe = Recipe(**{"epochs": 4, "batch": 32, "episodes": 60, "virtual": 4, "crop": 1} | recipe)
    source = adapt(tiny_net(), "frozen", **PLAIN).source
    return train(BaseStage(source, IMAGES, IDS, NAMES, recipe, cache=cache), method)


trained = cache(fresh)


def learner_on(model, method, **options):
    return Method.for_model(model, method, options, guard=False).learner(model, 0)


@pytest.mark.parametrize("method", ["simplecil", "cec", "limit", "fact", "fsll", "metafscil"])
def test_the_base_classes_stay_beside_new_ones(method):
    learner = learner_on(model := trained(method), method)
    assert (model(IMAGES).argmax(1) == IDS).float().mean() > 0.5
    learner.teach(*NEW)
    assert learner.class_names == [*NAMES, "dark", "light"]
    assert (learner.predict(IMAGES).classes == IDS).float().mean() > 0.5
    assert learner.predict(NEW[0]).classes.tolist() == [6] * 5 + [7] * 5
    torch.testing.assert_close(learner.predict(IMAGES[:1]).probs, learner.predict(IMAGES).probs[:1])


def test_training_is_seeded_and_a_shared_start_changes_nothing():
    shared = {}
    fresh("simplecil", shared)
    assert same(dict(fresh("limit", shared).card.parts), dict(trained("limit").card.parts))


@pytest.mark.parametrize("method", ["cec", "limit"])
def test_the_attention_improves_one_shot_prototypes(method):
    model, learner = trained(method), learner_on(trained(method), method)
    features, weights = model.embed(IMAGES), model.card.parts["attention"]
    shots = [torch.stack([features[index == IDS][shot] for index in range(6)]) for shot in range(6)]

    def loss(weights):
        return sum(F.cross_entropy(attended_logits(features, shot, weights), IDS) for shot in shots)

    assert loss(weights) < 0.9 * loss(0 * weights)
    expected = attended_logits(features, learner.means.means.float(), weights)
    torch.testing.assert_close(learner.predict(IMAGES).logits, expected)


def test_fact_trains_for_a_virtual_second_choice_and_for_mixtures_to_choose_one(monkeypatch):
    logits, mixed = torch.tensor([[9.0, 1, 2, 3]]), torch.tensor([[1.0, 2, 0, 3]])
    closed = torch.tensor([[False, True], [False, False]])  # the first class may not use the better one
    e = math.e
    expected = (e**2 / (e + e**2 + e**3)) * (e**3 / (e + e**2 + 1 + e**3)) * (e**2 / (e + e**2 + 1))
    assert fact.reserving_loss(logits, mixed, torch.tensor([0]), closed) == pytest.approx(-math.log(expected))
    reserving = trained("fact")
    monkeypatch.setattr(fact, "GAMMA", 0)
    assert not torch.allclose(fresh("fact").card.parts["virtual"], reserving.card.parts["virtual"], atol=1e-3)


def test_fact_answers_partly_through_the_virtual_classes():
    learner = learner_on(model := trained("fact"), "fact")
    features, virtual, means = model.embed(IMAGES), model.card.parts["virtual"], learner.means.means.float()
    indirect = cosines(features, virtual) @ cosines(virtual, means)
    expected = 0.9 * cosine_logits(features, means).softmax(1) + 0.1 * indirect.softmax(1)
    torch.testing.assert_close(learner.predict(IMAGES).probs, expected)


def test_fsll_moves_only_the_smallest_weights_and_away_from_the_old_classes():
    learner = learner_on(model := trained("fsll"), "fsll", lr=0.1)
    old = learner.means.means.float()
    learner.teach(*NEW)
    for name, weight in learner.model.state_dict().items():
        before = model.net.get_parameter(name)
        assert 0 < before[weight != before].abs().max() <= before.abs().quantile(0.1)
    assert cosines(learner.embed(NEW[0]), old).mean() < cosines(model.embed(NEW[0]), old).mean()


def test_metafscil_meta_trains_and_then_adapts_its_last_block_under_a_modulator():
    model, start = trained("metafscil"), trained("simplecil")
    assert torch.equal(model.net[0].weight, start.net[0].weight)
    assert not torch.equal(model.net[3].weight, start.net[3].weight)
    learner = learner_on(model, "metafscil", lr=0.05)
    assert not torch.allclose(
        learner.predict(IMAGES).logits, learner_on(model, "simplecil").predict(IMAGES).logits
    )
    learner.teach(*NEW)
    assert not torch.equal(learner.model.net[3].weight, model.net[3].weight)


def test_a_model_trained_with_notes_layers_suits_them_better_than_a_plain_one():
    def loss(model):
        return F.cross_entropy(learner_on(model, "note").predict(IMAGES).logits, IDS)

    assert loss(fresh("note", epochs=20, lr=0.1)) < loss(fresh("plain", epochs=20, lr=0.1))


def test_training_that_diverges_says_so():
    with pytest.raises(AdapterError, match="diverged"):
        fresh("plain", lr=1e30)
