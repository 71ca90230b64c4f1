"""Steering a running engine over HTTP and with `ctl`."""

import base64
import json
import threading
from functools import partial

import numpy as np
import pytest
import requests
import torch

import stream_engine as se
from commands import in_process, rows_of
from engines import TINY, Tap, running
from media import free_port, pictures, png, wait_for
from stream_engine.monitoring import health, ledger
from stream_engine.runtime import pictures as recent
from support import PLAIN, tiny_net

TENT = {"method": "tent", "guard": False, "probs": True, "options": {"lr": 0.05}}
IMAGES = pictures(64) // 4 + np.random.default_rng(1).integers(0, 190, (64, 1, 1, 3), np.uint8)
FROZEN = se.adapt(tiny_net(), "frozen", size=8, **PLAIN).predict(IMAGES.transpose(0, 3, 1, 2))
TOKEN = "0123456789abcdef"


def probs(rows):
    return [row["probs"] for row in rows]


def versions(rows):
    return {row["model_version"] for row in rows}


@pytest.fixture
def ctl(capsys, monkeypatch):
    def send(run, *arguments, status=0):
        return "".join(
            in_process(capsys, monkeypatch, "ctl", *arguments, "--address", run.port, status=status)
        )

    return send


def test_freeze_resume_reset_and_roll_back(ctl, tmp_path):
    with running({"a": Tap(), "b": Tap()}, **TENT, state=tmp_path) as run:
        feed = partial(run.feed, "a", IMAGES)
        first, _ = feed(), ctl(run, "checkpoint")
        second = feed()
        assert probs(first) != probs(second)
        assert "froze" in ctl(run, "freeze") and run.metrics()["learning", "b"] == 0
        held = feed()
        assert probs(feed()) == probs(held) != probs(second) and versions(held) == {2}
        ctl(run, "resume", "a")
        assert probs(feed()) == probs(held) != probs(feed()) and run.metrics()["learning", "b"] == 0
        assert "Restore point: version 1" in ctl(run, "status", "a")
        assert "version 1" in ctl(run, "rollback", "a", "--to", 1)
        back = feed()
        assert probs(back) == probs(second) and versions(back) == {5}
        assert "Name a stream" in ctl(run, "reset", status=2)
        assert "Did you mean 'a'" in ctl(run, "reset", "aa", status=2)
        ctl(run, "reset", "a")
        fresh = feed()
        assert probs(fresh) == probs(first) and versions(fresh) == {7}
        assert "no restore point" in ctl(run, "rollback", "a", "--to", -1, status=2)
        why = ctl(run, "why", "a", back[3]["frame"])
        assert f"version 5 answered {back[3]['class_name']}" in why and "rolled" in why and "reset" not in why
    with running({"a": Tap(), "b": Tap()}, **TENT, state=tmp_path) as run:
        assert probs(run.feed("a", IMAGES)) == probs(second)
        assert probs(run.feed("b", IMAGES)) == probs(run.feed("b", IMAGES))  # still frozen
        events = [json.loads(line) for line in ctl(run, "events", "a", "--json").splitlines()]
    assert [(event["kind"], event["frame"], event["version"]) for event in events] == [
        ("freeze", 128, 2),
        ("resume", 256, 2),
        ("operator_rollback", 384, 5),
        ("reset", 448, 7),
        ("resumed", 512, 8),
    ]


def test_in_the_shadow_the_frozen_model_answers_and_both_are_scored(ctl):
    labels = FROZEN.classes.tolist()
    with running({"a": Tap()}, **TENT) as plain:
        adapted = [plain.feed("a", IMAGES) for _ in range(2)]
    with running({"a": Tap()}, **TENT, answer_with="frozen") as run:
        rows, metrics = run.feed("a", IMAGES, labels), run.metrics()
        assert probs(rows) == FROZEN.probs.tolist() and metrics["in_shadow", "a"] == 1
        right = np.mean([row["class_id"] == label for row, label in zip(adapted[0], labels, strict=True)])
        assert metrics["compared_accuracy_ratio", "frozen", "a"] == 1
        assert (
            metrics["compared_accuracy_ratio", "adapted", "a"] == metrics["agreement_ratio", "a"] == right < 1
        )
        ctl(run, "promote")
        assert probs(run.feed("a", IMAGES)) == probs(adapted[1])


def test_late_labels_are_scored_once_against_the_answer_at_the_time(ctl, tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "FRAMES", 100)
    truth, options = np.arange(128) % 5, TENT | {"shadow": 1, "flag": ["b"], "state": tmp_path / "state"}
    with running({"a,1": Tap()}, **options) as run:
        said = np.array([row["class_id"] for _ in range(2) for row in run.feed("a,1", IMAGES)])
        assert ("accuracy_ratio", "a,1") not in run.metrics()
    lines = [f"a,1;{frame};{'abcde'[label].upper()} " for frame, label in enumerate(truth)]
    (file := tmp_path / "labels.csv").write_text("\r\n".join(["Stream;Frame;Label", *lines, ""]), "utf-8-sig")
    with running({"a,1": Tap()}, **options) as run:
        assert "no class 'z'" in ctl(run, "label", "a,1", 50, "z", status=2)
        assert "100 scored, 0 learned from, 0 already labelled, 28 of" in ctl(run, "label", "--file", file)
        assert run.post("labels", labels=[{"frame": 127, "label": 0}])["repeated"] == 1
        metrics = run.metrics()
    said, truth, frozen = said[28:], truth[28:], np.tile(FROZEN.classes, 2)[28:]
    assert metrics["accuracy_ratio", "a,1"] == (said == truth).mean()
    assert metrics["compared_accuracy_ratio", "frozen", "a,1"] == (frozen == truth).mean()
    assert metrics["recall_ratio", "b", "a,1"] == (said[truth == 1] == 1).mean()
    assert metrics["false_alarm_ratio", "b", "a,1"] == (said[truth != 1] == 1).mean()


def test_late_labels_reach_a_learner_that_uses_them_while_their_frames_are_kept(monkeypatch):
    monkeypatch.setattr(recent, "RECENT_BYTES", 40 * IMAGES[0].nbytes)
    with running({"a": Tap()}, method="vinil-labels") as run:
        run.feed("a", IMAGES)
        counts = run.post("labels", labels=[{"frame": n, "label": ["a", "my cup"][n % 2]} for n in range(64)])
        assert counts == {"scored": 32, "repeated": 0, "unknown": 0, "learned": 40, "added": []}
        assert min(versions(run.feed("a", IMAGES))) > 0


def test_streams_come_and_go_with_their_metrics(ctl, project):
    with running({"a": Tap()}, **TENT, state="state") as run:
        assert "Added parts" in ctl(run, "add", "parts", "parts.parquet", "--method", "norm")
        wait_for(lambda: run.metrics()["running", "parts"] == 0)
        assert len(run.rows("parts")) == 150 and "norm" in ctl(run, "status")
        assert "There is a stream named" in ctl(run, "add", "parts", "line.avi", status=2)
        assert "does not exist" in ctl(run, "add", "b", "absent.mp4", status=2)
        assert "method's file" in ctl(run, "add", "b", "line.avi", "--method", "nets/model.py:make", status=2)
        ctl(run, "remove", "parts")
        assert not any("parts" in key for key in run.metrics())
        assert "belongs to the method norm" in ctl(run, "add", "parts", "parts.parquet", status=2)
        ctl(run, "remove", "parts", "--forget")
        ctl(run, "add", "parts", "parts.parquet")
        wait_for(lambda: len(run.rows("parts")) == 300)
        refusal = run.post("add", 400, stream="c", source="rtsp://u:s3cret@127.0.0.1:1/x", model="x.py:y")
        assert "model" in refusal["detail"] and "s3cret" not in refusal["detail"]


def test_a_gallery_names_frames_and_grows_while_running(ctl, tmp_path):
    noise = np.random.default_rng(0).integers(0, 20, (3, 4, 8, 8, 3))
    red, green, blue = (noise + 230 * np.eye(3)[:, None, None, None]).astype(np.uint8)
    for name, images in (("red cup", red), ("green", green)):
        (tmp_path / "gallery" / name).mkdir(parents=True)
        for index, image in enumerate(images[:3]):
            (tmp_path / "gallery" / name / f"{index}.png").write_bytes(png(image))
    (tmp_path / "blue.png").write_bytes(png(blue[0]))
    options = {"gallery": tmp_path / "gallery", "unknown_below": 0.99, "state": tmp_path / "state"}
    options |= {"method": "vinil", "embedding": True, "probe": tmp_path / "gallery"}

    def named(run):
        return [row["instance"] for row in run.feed("a", [red[3], green[3], blue[3]])]

    with running({"a": Tap()}, **options) as run:
        assert named(run) == ["red cup", "green", "unknown"]
        assert "1 new of 1" in ctl(run, "enrol", "a", "blue", tmp_path / "blue.png")
        assert named(run) == ["red cup", "green", "blue"]
        run.post("enrol", 400, name="x", images=[base64.b64encode(b"no image").decode()])
    with running({"a": Tap()}, **options) as run:
        assert named(run) == ["red cup", "green", "blue"]
        run.feed("a", IMAGES)
        wait_for(lambda: run.feed("a", IMAGES) and ("loss", "a") in run.metrics())
        metrics = run.metrics()
    assert (metrics["gallery_images", "a"], metrics["probe_accuracy_ratio", "a"]) == (7, 1)
    assert metrics["effective_rank", "a"] > 1 and len(run.rows()[0]["embedding"]) == 8


def test_the_embedding_column_holds_the_features():
    rows = rows_of(se.run(IMAGES, model=tiny_net(), method="frozen", embedding=True, **TINY))
    assert [row["embedding"] for row in rows] == FROZEN.features.tolist()


class Stalling(torch.nn.Sequential):
    may_go = threading.Event()

    def forward(self, x):
        self.may_go.wait()
        return super().forward(x)


def test_health_follows_progress_and_a_scrape_waits_for_no_learner(monkeypatch):
    monkeypatch.setattr(health, "IDLE_SECONDS", 1)
    monkeypatch.setattr(health, "STUCK_DEADLINES", 2)
    Stalling.may_go.set()
    with running({"a": (tap := Tap())}, model=Stalling(*tiny_net()), deadline=1) as run:
        assert run.get("healthz").ok and "No stream" in run.get("readyz", 503).text
        wait_for(lambda: run.feed("a", IMAGES) and requests.get(f"{run.url}/readyz").ok)
        Stalling.may_go.clear()
        try:
            tap.put(IMAGES)
            wait_for(lambda: "waited" in requests.get(f"{run.url}/healthz").text)
            assert run.get("readyz", 503).text and run.metrics()["frames_total", "a"] == len(run.rows())
        finally:
            Stalling.may_go.set()
        wait_for(lambda: requests.get(f"{run.url}/healthz").ok)


def test_the_series_do_not_grow_with_the_models_classes():
    def series(classes):
        with running({"a": Tap()}, model=tiny_net(classes), class_names=None, method="norm", shadow=1) as run:
            run.feed("a", IMAGES, [index % classes for index in range(64)])
            return run.metrics().keys()

    assert series(2) == series(1000)


def statuses(run, **headers):
    paths = ["metrics", "", "api/status", "api/picture"]
    found = [requests.get(f"{run.url}/{path}", headers=headers).status_code for path in paths]
    return [*found, requests.post(f"{run.url}/api/freeze", json={}, headers=headers).status_code]


def test_on_loopback_other_web_pages_are_kept_out():
    with running({"a": Tap()}) as run:
        run.feed("a", IMAGES)
        assert statuses(run, Host=f"rebound.example:{run.port}") == [403] * 5
        for headers in (
            {"Origin": "http://localhost:3000"},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "same-site"},
        ):
            assert statuses(run, **headers) == [200, 200, 403, 403, 403]
        assert run.metrics()["learning", "a"] == 1
        assert statuses(run, Origin=run.url) == [200] * 5
        assert requests.post(f"{run.url}/api/labels", data=iter([b"{}"])).status_code == 413


def test_beyond_loopback_frames_and_controls_need_the_token(ctl, monkeypatch):
    # The address is taken for a public one, and yet nothing listens beyond this machine.
    monkeypatch.setattr("stream_engine.web.access.is_loopback", lambda _: False)
    with running({"a": Tap()}) as run:
        assert statuses(run, Authorization="Bearer ") == [200, 200, 403, 403, 403]
    monkeypatch.setenv("STREAM_ENGINE_TOKEN", TOKEN)
    with running({"a": Tap()}) as run:
        run.feed("a", IMAGES)
        assert statuses(run) == statuses(run, Authorization=f"Bearer {TOKEN}0") == [200, 200, 401, 401, 401]
        assert statuses(run, Authorization=f"Bearer {TOKEN}") == [200] * 5 and "auto" in ctl(run, "status")
    monkeypatch.setenv("STREAM_ENGINE_TOKEN", "short")
    with pytest.raises(se.UsageError, match="at least 16"), running({"a": Tap()}):
        pass


def test_ctl_says_when_no_engine_answers(capsys, monkeypatch):
    assert (
        "No engine answers"
        in in_process(capsys, monkeypatch, "ctl", "status", "-a", free_port(), status=1)[1]
    )
