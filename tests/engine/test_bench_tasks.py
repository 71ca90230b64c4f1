"""`stream-engine bench --tasks`."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from commands import MODEL_FLAGS, in_process
from media import png
from stream_engine.bench.tasks.data import read_objects
from stream_engine.bench.tasks.protocol import Scores
from stream_sources.images import Fit
from stream_sources.readers.columns import Columns

BENCH = ["bench", "objects.parquet", *MODEL_FLAGS, "--tasks", 2]
METHODS = """
import torch.nn.functional as F
from stream_adapters.methods.frozen import Frozen


class Forgetful(Frozen):
    '''Tells apart only the objects whose images it has been taught since the last task ended.'''

    uses_labels = True

    def build(self):
        self.model, self.seen, self.known = self.source, set(), set()

    def study(self, images, labels):
        assert (images[:, 1] == 0).all(), "a query was shown"
        self.seen |= set(images[:, 0, 0, 0].tolist())
        return 1

    def boundary(self):
        self.known, self.seen = self.seen, set()

    def embed(self, images):
        numbers = images[:, 0, 0, 0].long()
        return F.one_hot(numbers * numbers.clone().apply_(self.known.__contains__), 9).float()


class Broken(Frozen):
    def update(self, images, answer):
        raise KeyError("oops")
"""


def write_objects(path, **replaced):
    """Eight objects, numbered from 1 in the red channel. Green marks the queries."""
    rows = [(number, view % 3 == 2) for number in range(1, 9) for view in range(6)]
    columns = {
        "image": [
            png(np.full((16, 16, 3), (number, query, 30 * number), np.uint8)) for number, query in rows
        ],
        "label": [f"thing {number}" for number, _ in rows],
        "category": [f"<kind {(number + 1) // 2}>" for number, _ in rows],
        "split": ["Query" if query else "gallery" for _, query in rows],
    }
    pq.write_table(pa.table({key: value for key, value in (columns | replaced).items() if value}), path)


@pytest.fixture
def cli(project, capsys, monkeypatch):
    (project / "mine.py").write_text(METHODS)
    write_objects(project / "objects.parquet")
    return partial(in_process, capsys, monkeypatch)


def runs():
    return {
        (run["method"], run["seed"]): run
        for run in json.loads(Path("bench-results/results.json").read_text())["runs"]
    }


def test_the_scores_of_a_matrix():
    scores = Scores([[80, 10, 5], [90, 70, 99], [60, 75, 45]], 0, None, 1)
    assert scores.accuracy == 60 and scores.forgetting == (30 + 0) / 2


def test_a_learner_that_forgets_is_scored_so_and_a_failure_stops_no_other(cli):
    out, err = cli(
        *BENCH, "--method", "mine.py:Broken,mine.py:Forgetful", "--transfer", "objects.parquet", status=1
    )
    forgetful = runs()["Forgetful", 0]
    # The four unknown objects look alike, so one of them is named rightly.
    assert forgetful["matrix"] == [[100, 25], [25, 100]]
    assert (forgetful["accuracy"], forgetful["forgetting"], forgetful["transfer"]) == (62.5, 75, 62.5)
    assert "frozen" in out and "KeyError" in err
    page = Path("bench-results/report.html").read_text()
    assert "1: &lt;kind 1&gt;, &lt;kind 2&gt;" in page and page.count(">25.0</td>") >= 2 and "oops" in page


def test_vinil_is_the_default_and_only_missing_runs_are_made(cli):
    cli(*BENCH, "--passes", 2)
    first = runs()
    assert "2 of 4 runs are already" in cli(*BENCH, "--passes", 2, "--seeds", 2)[1]
    assert first.keys() == {("frozen", 0), ("vinil", 0)} and first.items() <= runs().items()
    assert "already" not in cli(*BENCH, "--method", "frozen")[1]


def test_folders_give_categories_and_each_objects_later_half_is_queried(tmp_path):
    for folder in ("cups/blue", "cups/red", "pens/red"):
        (tmp_path / folder).mkdir(parents=True)
        for view in (1, 2, 10):
            (tmp_path / folder / f"{view}.png").write_bytes(png(np.full((4, 4, 3), view, np.uint8)))
    objects = read_objects(str(tmp_path), Fit((4, 4)), Columns())
    assert objects.ids.unique().tolist() == [0, 1, 2] and list(objects.tasks(2)) == ["1: cups", "2: pens"]
    assert objects.images[objects.is_query, 0, 0, 0].tolist() == [10] * 3


@pytest.mark.parametrize(
    ("columns", "arguments", "message"),
    [
        ({}, ["--tasks", 5], "4 categories or objects, too few for 5 tasks"),
        ({}, ["--shifts", "fog"], "--shifts does not apply"),
        ({"split": ["val"] * 48}, [], "holds 'val'"),
        ({"split": ["train"] * 48}, [], "both gallery images and queries"),
        ({"label": None}, [], "several objects"),
    ],
)
def test_mistakes_are_named(cli, columns, arguments, message):
    write_objects("objects.parquet", **columns)
    assert message in cli(*BENCH, *arguments, status=2)[1] and not Path("bench-results").exists()
