"""Galleries and probes, beside learners that stand still and learners that move."""

import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_adapters import AdapterError, Gallery, Guard, Probe, adapt, load_model
from stream_engine.examples import read_examples
from stream_sources.images import Fit
from support import DATA, PLAIN, QUICKER, frames, needs_shared, same, tiny_net


def make(method="vinil"):
    return adapt(tiny_net(), method, **PLAIN, **QUICKER.get(method, {}))


def enrolled(learner, count=12, kind=Gallery, **options):
    gallery = kind(learner, **options)
    gallery.enrol(frames(count, 77), [f"cup {index // 2}" for index in range(count)])
    return gallery


def stale(gallery):
    return int((~torch.isclose(gallery.keys, gallery.learner.embed(gallery.images), atol=1e-6).all(1)).sum())


def serve(gallery, sizes, first_seed=0):
    found = []
    for seed, size in enumerate(sizes, first_seed):
        output, pending = gallery.learner.infer(frames(size, seed))
        found.append(tuple(gallery.match(output.features)))
        gallery.learner.learn(pending)
    return found


@pytest.mark.parametrize("method", ["frozen", "auto", "note", "vinil"])
def test_frames_get_the_name_of_the_nearest_image_or_none(method):
    learner, images = Guard(make(method)), frames(3, 1)
    gallery = Gallery(learner, threshold=0.9999)
    assert gallery.match(learner.predict(images).features).names == [None] * 3
    gallery.enrol(images[:1], ["007"])
    serve(gallery, [64, 64], 5)
    gallery.enrol(images[1:2].numpy(), torch.tensor([7]))
    features = learner.predict(images).features
    names, similarity = gallery.match(features)
    assert names == ["007", "7", None]
    torch.testing.assert_close(
        similarity, F.cosine_similarity(features[:, None], features[:2], dim=2).amax(1)
    )


def test_keys_follow_at_one_image_a_frame_and_all_at_once_after_a_jump():
    gallery = enrolled(learner := make(), 100)
    serve(gallery, [32])
    assert stale(gallery) == 100
    serve(gallery, [8, 8])
    assert stale(gallery) == 100 - 32 - 8
    learner.reset()
    serve(gallery, [1])
    assert stale(gallery) == 0


def test_a_rollback_is_a_jump():
    gallery = enrolled(guard := Guard(make()), 100)
    serve(gallery, [32, 32])
    guard.learner.model.parameters[0].data.fill_(torch.nan)
    assert all(similarity.isfinite().all() for _, similarity in serve(gallery, [8, 1], 9))
    assert guard.events[-1][1:] == ("non_finite", "reset") and stale(gallery) == 0


@pytest.mark.parametrize("method", ["frozen", "auto"])
def test_a_backbone_that_stands_still_costs_no_pass(method):
    gallery = enrolled(learner := Guard(make(method)))
    learner.embed = lambda _: pytest.fail("an image was embedded again")
    assert len(serve(gallery, [32, 32])) == 2


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(
    before=st.lists(st.integers(1, 50), max_size=4),
    after=st.lists(st.integers(1, 50), min_size=1, max_size=3),
)
def test_resumes_exactly(before, after):
    original, resumed, file = enrolled(make(), 60), Gallery(make()), io.BytesIO()
    serve(original, before)
    torch.save([original.learner.state_dict(), original.state_dict()], file)
    for part, state in zip((resumed.learner, resumed), torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    assert same(serve(resumed, after, 50), serve(original, after, 50))
    assert same(resumed.state_dict(), original.state_dict())


@pytest.mark.parametrize(
    ("images", "names", "message"),
    [
        (frames(2), ["a"], "1 labels for 2 images"),
        (frames(2), "ab", "not the text"),
        (frames(2), ["a", " "], "is empty"),
        (frames(2) / 255, ["a", "b"], "uint8"),
        (frames(20), ["a"] * 20, "32 images do not fit the limit of 0.01 MiB, which holds 24"),
    ],
)
def test_a_refused_enrolment_changes_nothing(images, names, message):
    gallery = enrolled(make("frozen"), megabytes=0.01)
    before = gallery.state_dict()
    with pytest.raises(AdapterError, match=message):
        gallery.enrol(images, names)
    assert same(gallery.state_dict(), before)


def test_a_probe_scores_each_image_by_the_others():
    probe, images = Probe(make("frozen")), frames(3)
    probe.enrol(images, ["a", "b", "alone"])
    assert probe.accuracy() is None
    probe.enrol(images[:2], ["a", "b"])
    assert probe.accuracy() == 1
    probe.enrol(images[:1].repeat(3, 1, 1, 1), ["c", "c", "c"])  # they outvote a's twin, and not each other's
    assert probe.accuracy() < 1


def test_a_probe_waits_until_a_pass_over_it_is_paid_for():
    probe = enrolled(learner := make(), 20, Probe)
    for seed, expected in enumerate([20, 20, 0]):
        learner.step(frames(32, seed))
        assert 0 <= probe.accuracy() <= 1 and stale(probe) == expected


@needs_shared
def test_by_default_enrolled_objects_are_named_and_others_unknown():
    coil = read_examples(DATA / "coil17.parquet", Fit((96, 96)))
    views, names = coil.images.view(17, 72, 3, 96, 96), coil.names[::72]
    gallery = Gallery(learner := adapt(load_model("resnet18.a1_in1k", size=96), "frozen"))
    gallery.enrol(views[:8, ::18].flatten(0, 1), [name for name in names[:8] for _ in range(4)])
    found = gallery.match(learner.embed(views[:, 5::24].flatten(0, 1))).names
    assert sum(name == names[row // 3] for row, name in enumerate(found[:24])) >= 20
    assert found[24:].count(None) >= 24
