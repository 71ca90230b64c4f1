"""`se.run` in one process."""

import itertools
import threading
import time
from collections import Counter

import numpy as np
import pytest
import torch

import stream_engine as se
from commands import MODEL, rows_of
from media import pictures, wait_for, write_video
from stream_adapters import Guard
from stream_engine.runtime.effort import Effort
from stream_sources import Frame, Source
from stream_sources.feed import Batch
from support import PLAIN, tiny_net

TINY = {"size": 8, "ray": False, **PLAIN}


def test_rows_are_the_bare_learners_answers():
    images, net = pictures(150), tiny_net()
    rows = rows_of(
        se.run(images, model=net, method="note", guard=False, lr=0.01, top_k=2, probs=True, **TINY)
    )
    learner = se.adapt(net, "note", **PLAIN, lr=0.01)
    probs = torch.cat([learner.step(b).probs for b in torch.from_numpy(images).permute(0, 3, 1, 2).split(64)])
    assert [row["frame"] for row in rows] == list(range(150))
    assert [row["model_version"] for row in rows] == [0] * 64 + [1] * 64 + [2] * 22
    assert [row["probs"] for row in rows] == probs.tolist()
    assert [row["top_class_ids"] for row in rows] == probs.topk(2).indices.tolist()
    assert all(
        row["confidence"] == row["top_probs"][0] and row["class_name"] == str(row["class_id"]) for row in rows
    )


def test_the_default_is_auto_under_the_guard_with_a_smoothed_class():
    images, net = pictures(100), tiny_net()
    rows = rows_of(se.run(images, model=net, **TINY))
    learner = se.adapt(net, **PLAIN, guard=True)
    outputs = [learner.step(batch) for batch in torch.from_numpy(images).permute(0, 3, 1, 2).split(64)]
    assert (
        learner.name == "auto"
        and isinstance(learner, Guard)
        and not isinstance(se.adapt(net, **PLAIN), Guard)
    )
    assert [row["class_id"] for row in rows] == torch.cat([out.classes for out in outputs]).tolist()
    assert [row["smoothed_class_id"] for row in rows] == torch.cat([out.smoothed for out in outputs]).tolist()


@pytest.mark.parametrize("guard", [True, False])
def test_blank_frames_are_answered_and_reported_but_not_learned_from(guard, caplog):
    rows = rows_of(se.run(pictures(200) * 0, model=tiny_net(), method="note", guard=guard, **TINY))
    assert len(rows) == 200 and rows[-1]["smoothed_class_id"] is None
    assert (rows[-1]["model_version"], caplog.text.count("The picture is blank")) == (
        (0, 1) if guard else (3, 0)
    )


def test_each_stream_has_its_own_learner_and_name(project):
    options = MODEL | {"method": "tent", "ray": False, "batch_size": 32}
    alone = rows_of(se.run("parts.parquet", **options))
    together = rows_of(se.run(["parts.parquet", "parts.parquet"], {"door": "line.avi"}, **options))
    assert [row for row in together if row["stream"] == "parts"] == alone
    assert [name for name, _ in itertools.groupby(row["stream"] for row in together)] == [
        "door",
        "parts",
        "parts-2",
    ]
    assert [row["label"] for row in alone[:3]] == [0, 1, None]


def test_the_threshold_decides_a_two_class_model(project):
    options = MODEL | {"method": "frozen", "ray": False, "probs": True}
    middle = float(np.median([row["probs"][1] for row in rows_of(se.run("line.avi", **options))]))
    rows = rows_of(se.run("line.avi", threshold=middle, **options))
    assert [row["class_name"] for row in rows] == [
        "bad" if row["probs"][1] >= middle else "good" for row in rows
    ]
    assert {row["class_id"] for row in rows} == {0, 1}
    assert all(row["confidence"] == row["probs"][row["class_id"]] for row in rows)


def test_video_is_fitted_whole_unless_a_crop_is_asked_for(tmp_path):
    redness = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 1))
    redness[2].weight.data, redness[2].bias.data = torch.tensor([[9.0, -9, 0]]), torch.tensor([-1.0])
    video = write_video(tmp_path / "wide.avi", size=(32, 96))
    sees_the_edge = [
        rows_of(se.run(video, model=redness, method="frozen", fit=fit, **TINY))[0]["class_id"]
        for fit in ("auto", "crop")
    ]
    assert sees_the_edge == [1, 0]


def test_closing_the_generator_ends_an_endless_run_and_its_threads():
    before = set(threading.enumerate())
    batches = se.run(itertools.repeat(pictures(1)[0]), model=tiny_net(), method="frozen", **TINY)
    assert next(batches).num_rows == 64
    batches.close()
    wait_for(lambda: set(threading.enumerate()) <= before, 10)


def test_max_frames_reads_no_further():
    source = iter(pictures(30))
    assert len(rows_of(se.run(source, model=tiny_net(), method="frozen", max_frames=10, **TINY))) == 10
    assert len(list(source)) == 20


def test_one_streams_failure_loses_no_row_and_spares_the_others():
    def broken():
        yield from pictures(70)
        raise KeyError("lens cap")

    batches = []
    with pytest.raises(se.RunError, match=r"stream broken failed.*lens cap"):
        for batch in se.run(
            {"broken": broken(), "sound": pictures(300)}, model=tiny_net(), method="norm", **TINY
        ):
            batches.append(batch)
    assert [row["frame"] for row in rows_of(batches)] == [*range(70), *range(300)]


def test_a_learner_that_diverges_fails_rather_than_answering_nonsense():
    net = tiny_net()
    net[-1].weight.data *= 1e38
    with pytest.raises(se.RunError, match="no longer finite"):
        list(se.run(pictures(9), model=net, method="frozen", **TINY))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"size": None}, "Give --size"),
        ({"batch_size": 0}, "batch_size must be a number from 1"),
        ({"size": 256, "batch_size": 60000}, "--batch-size 2730 or less"),
        ({"fit": "fill"}, "one of auto, whole, crop"),
        ({"bach_size": 4}, "no option 'bach_size'"),
    ],
)
def test_mistakes_are_raised_before_the_first_batch_is_asked_for(keywords, message):
    with pytest.raises(ValueError, match=message):
        se.run(pictures(1), model=tiny_net(), method="tent", **TINY | keywords)


def test_a_learner_slower_than_its_camera_adapts_less_often_and_recovers():
    def play(effort, arriving, updating, batches):
        """Frames arrive during each answer, and more in each update. Gives those lost, and the updates."""
        waiting = lost = updates = 0
        for _ in range(batches):
            dropped = Counter(behind=max(0, waiting - 32))
            learns = effort.allows(Batch([None] * min(max(waiting, 1), 32), dropped), 32)
            waiting, lost, updates = arriving + updating * learns, lost + dropped["behind"], updates + learns
        return lost, updates

    effort = Effort()
    assert play(effort, 4, 8, 100) == (0, 100)
    lost, updates = play(effort, 4, 40, 1000)
    assert 50 < updates < 200 and lost <= 12 * updates
    assert play(effort, 40, 40, 320)[1] >= 10  # it never stops altogether
    play(effort, 1, 1, 50)
    assert effort.share == 1


class Flood(Source):
    name, live, portable = "flood", True, False

    def frames(self, reading):
        for image in itertools.cycle(pictures(50)):
            if reading.stopped.wait(0.0002):
                return
            yield Frame(image)


class Ponderous(torch.nn.Sequential):
    def forward(self, x):
        time.sleep(0.03)
        return super().forward(x)


def test_a_stream_that_is_behind_is_answered_without_most_updates():
    options = TINY | {"method": "cotta", "gate": 1, "guard": False, "batch_size": 16, "max_frames": 640}
    rows = rows_of(se.run(Flood(), model=Ponderous(*tiny_net()), **options))
    assert len(rows) == 640 and 1 <= rows[-1]["model_version"] <= 5


class Flickering(Source):
    """Two outages in quick succession, so that one take finds frames from both sides of a gap."""

    name, live, portable = "flickering", True, False

    def frames(self, reading):
        for index, image in enumerate(pictures(9)):
            if index in (3, 6):
                reading.lost("Gone.")
            yield Frame(image)


def test_frames_on_either_side_of_a_gap_are_all_answered():
    batches = list(se.run(Flickering(), model=tiny_net(), **TINY))
    assert [row["frame"] for row in rows_of(batches)] == list(range(9)) and len(batches) >= 3
