"""`stream-engine bench`."""

import json
import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stream_engine as se
from commands import COMMAND, MODEL, MODEL_FLAGS, alive, command, in_process
from media import needs, pictures, png, process, wait_for
from stream_engine.bench import trial
from stream_engine.bench.store import Store
from stream_sources.shifts import Order, write_order

BENCH = ["bench", "parts.parquet", *MODEL_FLAGS, "--batch-size", 20]
SHIFTS = ["--shifts", "clean,fog:2"]
METHODS = """
from stream_adapters import Answer, Learner


class Contrary(Learner):
    def build(self):
        self.model = self.source

    def answer(self, images):
        return Answer(-self.model(images))

    def update(self, images, answer):
        return 1


class Broken(Contrary):
    def update(self, images, answer):
        raise KeyError("oops")
"""


@pytest.fixture
def cli(project, capsys, monkeypatch):
    (project / "mine.py").write_text(METHODS)
    return partial(in_process, capsys, monkeypatch)


def runs(folder="bench-results"):
    found = json.loads(Path(folder, "results.json").read_text())["runs"]
    return {(run["stream"], run["method"], run["seed"]): run for run in found}


def list_runs(project):
    return list(project.glob("bench-results/runs/*"))


def errors(folder="bench-results"):
    return {key: (run["error"], run["confidence"]) for key, run in runs(folder).items()}


def test_scores_are_those_of_the_bare_learner_on_the_order(cli):
    rows = np.random.default_rng(0).permutation(150)[:90]
    write_order(
        Order(np.array(["clean"] * 90), rows, np.arange(90) % 7 == 0, np.arange(90) == 50), "mine.parquet"
    )
    out, _ = cli(*BENCH, "--order", "mine.parquet", "--method", "tent,lr=0.1", "--no-ray")

    images = torch.from_numpy(pictures(150, (16, 16))[rows]).permute(0, 3, 1, 2)
    model = se.load_model(MODEL["model"], **{key: value for key, value in MODEL.items() if key != "model"})
    answers = []
    for part in (images[:50], images[50:]):  # the reset gives a new learner
        learner = se.adapt(model, "tent", lr=0.1)
        answers += [learner.step(batch).classes.numpy() for batch in part.split(20)]
    labels, wrong = rows % 3, np.concatenate(answers) != rows % 3  # every third row has no label
    found, frozen = runs()["mine", "tent lr=0.1", 0], runs()["mine", "frozen", 0]
    assert found["error"] == pytest.approx(100 * wrong[labels < 2].mean())
    assert found["class_error"] == pytest.approx(50 * (wrong[labels == 0].mean() + wrong[labels == 1].mean()))
    assert found["event_error"] == pytest.approx(100 * wrong[::7][labels[::7] < 2].mean())
    assert found["error_minus_frozen"] == pytest.approx(found["error"] - frozen["error"])
    assert found["domain_errors"] == [{"domain": "clean", "error": pytest.approx(found["error"])}]
    assert (
        (found["updates"], found["frames"]) == (4, 90)
        and found["cost_f"] > 0
        and found["peak_memory_mib"] >= 0
    )
    assert f"{found['error']:.1f}" in out and "events" in out
    assert pq.read_table("bench-results/results.parquet").to_pylist() == list(runs().values())


def test_a_saved_order_replays_to_the_same_result(cli):
    _, err = cli(*BENCH, *SHIFTS, "--label-order", "runs", "--method", "norm", "--seed", 3, "--no-ray")
    cli(*BENCH, "--order", "bench-results/orders", "--method", "norm", "--seed", 3, "--no-ray", "-o", "again")
    assert list(errors().values()) == list(errors("again").values()) and "regenerated" in err


def test_only_what_changed_is_run_again(cli, project):
    arguments = [
        *BENCH,
        *SHIFTS,
        "--label-order",
        "shuffled",
        "--no-ray",
        "--method",
        "norm,mine.py:Contrary",
    ]
    assert "3 runs to do" in cli(*arguments)[1]
    first = runs()
    assert "to do" not in cli(*arguments)[1] and runs() == first
    out, err = cli(*arguments, "--seeds", 2)
    assert "3 runs to do" in err and "±" in out
    (project / "mine.py").write_text(METHODS.replace("-self.model", "self.model"))
    assert "1 runs to do" in cli(*arguments)[1]
    damaged = project / "bench-results" / "runs" / f"{first['continual-shuffled', 'norm', 0]['run']}.parquet"
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert "1 runs to do" in cli(*arguments)[1]
    assert "3 runs to do" in cli(*arguments, "--mean", 0.4)[1]
    table = pq.read_table("parts.parquet")
    pq.write_table(table.take(list(range(149, -1, -1))), "parts.parquet")
    assert "3 runs to do" in cli(*arguments)[1]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(classes=st.lists(st.integers(-2, 999), min_size=1, max_size=50), damage=st.floats(0, 0.999))
def test_a_stored_run_comes_back_whole_or_not_at_all(tmp_path_factory, classes, damage):
    store, run = Store(tmp_path_factory.mktemp("store")), SimpleNamespace(key="k")
    (store.folder / "runs").mkdir()
    ids = np.array(classes, np.int32)
    store.save(
        run,
        trial.Outcome(ids, ids.astype(np.float32) / 7, ids > 5, ids, trial.Measures(damage, 2.5, 3, 4, "é")),
    )
    loaded = store.load(run)
    assert loaded.classes.tolist() == classes and loaded.measures.seconds == damage
    assert np.array_equal(loaded.confidence, ids.astype(np.float32) / 7) and np.array_equal(
        loaded.adapted, ids > 5
    )
    file = store.folder / "runs" / "k.parquet"
    file.write_bytes(file.read_bytes()[: int(damage * file.stat().st_size)])
    assert store.load(run) is None


def test_under_a_clock_a_slow_method_adapts_on_fewer_frames(cli, monkeypatch):
    """On a made-up clock, a step takes 3 s and all else no time. Batches come every second."""
    now = [0.0]
    step = se.Learner.step

    def slow_step(self, images):
        now[0] += 3 * (self.name == "tent")
        return step(self, images)

    def read_clock():
        now[0] += 1e-9
        return now[0]

    monkeypatch.setattr(se.Learner, "step", slow_step)
    monkeypatch.setattr(trial, "time", SimpleNamespace(perf_counter=read_clock))
    stream = ["--shifts", "clean,fog,snow", "--label-order", "sorted"]
    out, _ = cli(*BENCH, *stream, "--method", "tent,norm", "--clock", "20fps", "--no-ray")
    tent, norm = (runs()["continual-sorted", method, 0] for method in ("tent", "norm"))
    assert (tent["updates"], norm["updates"], tent["frames"]) == (5, 15, 300)
    assert tent["adapted"] == pytest.approx(100 / 3) and "adapted %" in out


def test_a_failing_method_and_a_damaged_image_spare_the_rest(cli):
    images = [b"torn", *map(png, pictures(59))]
    pq.write_table(pa.table({"image": images, "label": [0, 1] * 30}), "parts.parquet")
    out, err = cli(*BENCH, *SHIFTS, "--method", "mine.py:Broken,norm", "--no-ray", status=1)
    assert "2 of 6 runs failed" in err and "KeyError: 'oops'" in err and "norm" in out
    assert {(run["frames"], run["unreadable"]) for run in runs().values()} == {(118, 2)}
    assert "oops" in Path("bench-results/report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shifts", "fgo"], "Did you mean 'fog'"),
        (["--shifts", "fog,fog:5"], "listed twice"),
        (["--label-order", "dirichelt"], "Did you mean 'dirichlet'"),
        (["--method", "lr=1"], "must follow its method"),
        (["--method", "norm,lr=1"], "no option 'lr'"),
        (["--method", "norm,guard=maybe"], "true or false"),
        (["--clock", "fast"], "is not RATE"),
        (["--order", "parts.parquet"], "needs one `domain` column"),
        (["--order", "x.parquet", *SHIFTS], "fixes the stream"),
        (["--classes", "a,b"], "label among the model's classes"),
        (["-o", "nets"], "something other than a benchmark"),
    ],
)
def test_mistakes_are_named(cli, arguments, message):
    assert message in cli(*BENCH, *arguments, status=2)[1]
    assert not Path("bench-results").exists()


def test_ray_workers_resume_after_an_interruption_with_the_same_results(cli, project):
    arguments = [*BENCH, *SHIFTS, "--method", "cotta,views=4,note,mine.py:Contrary", "--seeds", 3]
    finished = partial(list_runs, project)
    with process(COMMAND, *arguments, stderr=subprocess.PIPE) as bench:
        wait_for(finished)
        family = psutil.Process(bench.pid).children(recursive=True)
        bench.send_signal(signal.SIGTERM)
        assert bench.wait(60) == 130 and not alive(family) and b"same command resumes" in bench.stderr.read()
    before = {file: file.stat().st_mtime_ns for file in finished()}
    _, err = command(*arguments, "--workers", 2)
    assert f"{24 - len(before)} runs to do in Ray: 2 x" in err
    assert all(file.stat().st_mtime_ns == written for file, written in before.items())
    cli(*arguments, "--no-ray", "-o", "here")
    assert errors() == {key: pytest.approx(value, abs=1) for key, value in errors("here").items()}


@needs("chromium")
def test_the_report_in_a_browser(cli, project):
    from playwright.sync_api import sync_playwright

    odd = "<img src=x onerror=alert(1)> $a_$"
    table = pq.read_table("parts.parquet").filter(pa.array([True, False, False] * 49 + [True, True, False]))
    pq.write_table(table.append_column("domain", pa.array([odd] * 25 + ["night"] * 26)), "parts.parquet")
    cli(*BENCH, "--method", "mine.py:Contrary,norm", "--label-order", "recorded", "--no-ray")
    contrary = runs()["continual-recorded", "Contrary", 0]
    shutil.copy("bench-results/report.html", "alone.html")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((project / "alone.html").as_uri())
        assert len(requests) == 1 and page.locator("img, script").count() == 0
        cell = page.locator("#grid-error tr", has_text="Contrary").locator("td").first
        assert cell.is_visible() and f"{contrary['error']:.1f}" in cell.inner_text()
        assert cell.get_attribute("class") == ("worse" if contrary["error_minus_frozen"] > 0 else "better")
        assert cell.evaluate("cell => getComputedStyle(cell).backgroundColor") != "rgba(0, 0, 0, 0)"
        page.get_by_text("Per-class error").click()
        assert page.locator("#grid-class_error").is_visible() and not cell.is_visible()
        assert odd in page.locator("#stream-0 svg").text_content()
        assert "Contrary" in page.locator("#cost svg").text_content()
