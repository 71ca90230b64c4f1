"""New classes on a running engine."""

import base64
from pathlib import Path

import numpy as np
import pytest

import stream_engine as se
from commands import in_process, rows_of
from engines import TINY, Tap, running
from media import png
from support import tiny_net


def shades(colour, count, seed=0):
    noise = np.random.default_rng(seed).integers(0, 25, (count, 8, 8, 3))
    return (noise + colour).astype(np.uint8)


GREY, RED, BLUE = (110, 110, 110), (230, 0, 0), (0, 0, 230)


def folder_of(path, **colours):
    for name, colour in colours.items():
        (path / name).mkdir(parents=True)
        for index, image in enumerate(shades(colour, 5, seed=7)):
            (path / name / f"{index}.png").write_bytes(png(image))
    return path


def names(rows):
    return {row["class_name"] for row in rows}


def test_five_late_labels_add_a_class_that_outlasts_a_reset_and_a_restart(tmp_path, capsys, monkeypatch):
    options = {
        "teach": True,
        "state": tmp_path / "state",
        "flag": ["red_cap"],
        "save_flagged": tmp_path / "saved",
    }
    options |= {
        "method": "frozen"
    }  # the toy network's eight features are too few for exact claims under auto
    with running({"a": Tap()}, **options) as run:
        before = names(run.feed("a", shades(GREY, 64)))
        frames = [row["frame"] for row in run.feed("a", shades(RED, 5))]
        spellings = ["Red cap", "red_cap ", "RED CAP", "Red cap", "Red cap"]
        reply = run.post(
            "labels", labels=[{"frame": f, "label": s} for f, s in zip(frames, spellings, strict=True)]
        )
        assert (reply["learned"], reply["added"]) == (5, ["Red cap"])
        rows = run.feed("a", shades(RED, 8, seed=1))
        assert names(rows) == {"Red cap"} and {row["class_id"] for row in rows} == {5}
        run.post("labels", labels=[{"frame": row["frame"], "label": "red cap"} for row in rows])
        assert (
            run.metrics()["classes_accuracy_ratio", "new", "a"]
            == 8 / 13
            == run.metrics()["recall_ratio", "red_cap", "a"]
        )
        assert names(run.feed("a", shades(GREY, 16, seed=2))) <= before
        run.post("reset")
        assert names(run.feed("a", shades(RED, 8, seed=3))) == {"Red cap"}
        assert len(list((tmp_path / "saved").glob("*.png"))) == 16
    with running({"a": Tap()}, **options) as run:
        assert names(run.feed("a", shades(RED, 8, seed=4))) == {"Red cap"}
        folder_of(tmp_path, blue=BLUE)
        for order in (["forget", "a", "red cap"], ["teach", "a", "blue", *tmp_path.glob("blue/*")]):
            in_process(capsys, monkeypatch, "ctl", *order, "-a", run.port)
        assert "Red cap" not in names(run.feed("a", shades(RED, 8, seed=5)))
        assert {row["class_id"] for row in run.feed("a", shades(BLUE, 8))} == {6}
        assert [event["kind"] for event in run.get("api/events").json()].count("new_class") == 1
    with (
        pytest.raises(se.UsageError, match="made with --teach"),
        running({"a": Tap()}, **options | {"teach": False, "flag": None, "save_flagged": None}),
    ):
        pass


def test_without_teach_a_new_name_is_refused():
    with running({"a": Tap()}) as run:
        run.feed("a", shades(RED, 2))
        assert "--teach" in run.post("labels", 400, labels=[{"frame": 0, "label": "cap"}])["detail"]
        image = base64.b64encode(png(shades(RED, 1)[0])).decode()
        assert "--teach" in run.post("teach", 400, name="cap", images=[image])["detail"]


@pytest.mark.parametrize("method", [{"teach": True}, {"method": "simplecil"}], ids=["auto", "simplecil"])
def test_labels_that_come_with_frames_add_a_class_after_they_are_answered(tmp_path, method, caplog):
    folder = folder_of(tmp_path / "line", a=GREY, cap=RED)
    for index, image in enumerate(shades(RED, 5)):
        (folder / "cap" / f"later{index}.png").write_bytes(png(image))
    rows = rows_of(se.run(folder, model=tiny_net(), batch_size=5, **TINY | method))
    assert "cap" not in names(rows[:10]) and "not one of" not in caplog.text
    assert {(row["class_name"], row["class_id"], row["label"]) for row in rows[10:]} == {("cap", 5, 5)}


def test_taught_classes_and_the_gallery_survive_a_change_of_model(tmp_path):
    (empty := tmp_path / "empty").mkdir()
    options = {"state": tmp_path / "state", "gallery": empty, "unknown_below": 0.5}
    with running({"a": Tap()}, **options, examples=folder_of(tmp_path / "examples", cap=RED)) as run:
        run.feed("a", shades(GREY, 64))
        run.post("enrol", name="my cup", images=[base64.b64encode(png(shades(BLUE, 1)[0])).decode()])
        version = run.feed("a", shades(RED, 4))[0]["model_version"]
    other = options | {"model": tiny_net(3, seed=1), "size": 12, "class_names": list("xyz"), "method": "note"}
    for settings, message in (({"teach": True}, "--change-model"), ({"change_model": True}, "would be lost")):
        with pytest.raises(se.UsageError, match=message), running({"a": Tap()}, **other | settings):
            pass
    for _ in range(2):  # the option may stay in the command
        with running({"a": Tap()}, **other, teach=True, change_model=True) as run:
            rows = run.feed("a", shades(RED, 4, seed=1))
            assert {(row["class_name"], row["class_id"]) for row in rows} == {("cap", 3)}
            assert rows[0]["frame"] >= 68 and rows[0]["model_version"] > version
            blue = run.feed("a", shades(BLUE, 1))[0]
            assert blue["instance"] == "my cup" and blue["similarity"] > 0.999
            assert "no restore point" in run.post("rollback", 400, to=version)["detail"]
    assert not list(Path(empty).iterdir())


def test_the_frames_offered_for_naming_are_unsure_ones_and_differ():
    colours = np.random.default_rng(0).integers(0, 230, (120, 3))
    images = np.concatenate([shades(colour, 2, seed) for seed, colour in enumerate(colours)])
    with running({"a": Tap()}, method="frozen", teach=True, embedding=True, batch_size=8) as run:
        rows = run.feed("a", images)
        offered = [rows[each["frame"]] for each in run.get("api/suggestions").json()]
        assert np.mean([row["confidence"] for row in offered]) < np.mean([row["confidence"] for row in rows])
        keys = np.array([row["embedding"] / np.linalg.norm(row["embedding"]) for row in offered])
        assert len(offered) > 1 and np.triu(keys @ keys.T, 1).max() < 0.98
        run.post("labels", labels=[{"frame": offered[0]["frame"], "label": "new"}])
        assert offered[0]["frame"] not in [each["frame"] for each in run.get("api/suggestions").json()]


def test_dated_subfolders_do_not_become_classes(tmp_path):
    folder = folder_of(tmp_path / "line", **{"2027-01-01": RED, "2027-01-02": RED})
    assert names(rows_of(se.run(folder, model=tiny_net(), batch_size=2, teach=True, **TINY))) <= set("abcde")


def test_a_taught_stream_resumes_with_the_rows_of_an_uninterrupted_run(tmp_path):
    frames = [(image, None) for image in shades(GREY, 40)] + [(image, "cap") for image in shades(RED, 5)]
    frames += [(image, None) for seed in range(6) for image in shades([RED, GREY][seed % 2], 12, seed + 1)]
    options = TINY | {"model": tiny_net(), "teach": True, "batch_size": 8, "probs": True}
    rows = [rows_of(se.run(frames, **options, state=tmp_path, max_frames=most)) for most in (48, 80, None)]
    assert rows[0] + rows[1] + rows[2] == rows_of(se.run(frames, **options)) and "cap" in names(rows[2])
