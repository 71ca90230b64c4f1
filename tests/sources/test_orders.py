from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_sources.errors import SourceError
from stream_sources.shifts import (
    DOMAIN_ORDERS,
    LABEL_ORDERS,
    Order,
    build_order,
    check_order_names,
    read_order,
    write_order,
)
from stream_sources.shifts.label_orders import Indices

SHARED = Path(__file__).parents[3] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="needs the shared reference streams")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=25)

LABELS = np.arange(2000) % 10 * 37
DOMAINS = {"fog": LABELS, "clean": LABELS, "snow:2": LABELS}


def build(
    domain_order: str = "continual",
    label_order: str = "shuffled",
    labels: dict[str, Any] = DOMAINS,
    frames: int | None = None,
    seed: int = 0,
) -> Order:
    return build_order(
        labels, domain_order=domain_order, label_order=label_order, frames_per_domain=frames, seed=seed
    )


def visits(order: Order) -> list[tuple[str, int]]:
    return [(name, len(list(frames))) for name, frames in groupby(order.domain.tolist())]


def mean_run(values: Any) -> float:
    return float(len(values) / (1 + np.count_nonzero(values[1:] != values[:-1])))


def assert_events_are_lone(classes: Indices, order: Order) -> None:
    at = np.flatnonzero(order.event)
    assert np.all((classes[at - 1] == classes[at + 1]) & (classes[at] != classes[at - 1]))
    assert np.all(np.diff(at) > 1)


@pytest.mark.parametrize("label_order", [*LABEL_ORDERS, "dirichlet:1e-9", "dominant:0.5", "events:0.49"])
@seeded
@given(
    columns=st.lists(st.lists(st.sampled_from([-1, 0, 3, 4, 999]), max_size=40), min_size=1, max_size=3),
    domain_order=st.sampled_from(["continual", "reset", "mixed"]),
    frames=st.none() | st.integers(1, 50),
    seed=st.integers(0, 2**32),
)
def test_orders_use_the_right_rows(
    label_order: str, columns: list[list[int]], domain_order: str, frames: int | None, seed: int
) -> None:
    labels = {f"site{index}": np.array([*column, 3, 999]) for index, column in enumerate(columns)}
    order = build(domain_order, label_order, labels, frames, seed)
    assert order == build(domain_order, label_order, labels, frames, seed)
    for name, ids in labels.items():
        rows = order.row[order.domain == name]
        assert len(rows) == len(ids[ids >= 0][:frames])
        assert np.all(ids[rows] >= 0)
        assert label_order.startswith("dominant") or len(set(rows)) == len(rows)
    classes = np.array([labels[name][row] for name, row in zip(order.domain, order.row, strict=True)])
    assert_events_are_lone(classes, order)


@pytest.mark.parametrize("domain_order", DOMAIN_ORDERS)
def test_the_seed_matters_and_only_reset_resets(domain_order: str) -> None:
    order = build(domain_order, frames=50)
    assert set(order.row) != set(build(domain_order, frames=50, seed=1).row)
    assert np.flatnonzero(order.reset).tolist() == ([50, 100] if domain_order == "reset" else [])


@pytest.mark.parametrize(
    ("domain_order", "expected"),
    [
        ("continual", "fog clean snow:2"),
        ("reset", "fog clean snow:2"),
        ("recurring", "fog clean snow:2 " * 3),
        ("recurring:2", "fog clean snow:2 " * 2),
        ("gradual", "fog:1 fog:2 fog:3 fog:4 fog fog:4 fog:3 fog:2 fog:1 clean snow:1 snow:2 snow:1"),
    ],
)
def test_domains_are_visited_in_turn(domain_order: str, expected: str) -> None:
    assert visits(build(domain_order, frames=7)) == [(name, 7) for name in expected.split()]


def test_a_second_pass_shows_the_same_rows_in_a_new_order() -> None:
    first, second = build("recurring:2", labels={"fog": LABELS}, frames=40).row.reshape(2, 40).tolist()
    assert first != second
    assert sorted(first) == sorted(second)


@pytest.mark.parametrize("label_order", LABEL_ORDERS)
def test_mixed_changes_domain_at_random_under_any_label_order(label_order: str) -> None:
    assert mean_run(build("mixed", label_order).domain) < 1.6  # Independent draws of three give 1.5.


@pytest.mark.parametrize("domain_order", ["continual", "mixed"])
class TestLabelOrders:
    @pytest.mark.parametrize(("label_order", "length"), [("shuffled", 10 / 9), ("runs", 5), ("runs:12", 12)])
    def test_mean_run_length(self, domain_order: str, label_order: str, length: float) -> None:
        assert mean_run(LABELS[build(domain_order, label_order).row]) == pytest.approx(length, rel=0.05)

    def test_sorted(self, domain_order: str) -> None:
        classes = LABELS[build(domain_order, "sorted").row].reshape(1 if domain_order == "mixed" else 3, -1)
        assert np.all(np.diff(classes) >= 0)

    def test_dominant(self, domain_order: str) -> None:
        order = build(domain_order, "dominant")
        classes = LABELS[order.row]
        rare = classes != np.bincount(classes).argmax()
        assert rare.sum() == 600
        assert np.sum(rare[1:] & rare[:-1]) <= (0 if domain_order == "mixed" else 2)  # Only across a shift.
        assert Counter(Counter(zip(order.domain, order.row, strict=True)).values()) == {1: 600, 9: 600}

    def test_events(self, domain_order: str) -> None:
        order = build(domain_order, "events")
        assert order.event.sum() == 300
        assert_events_are_lone(LABELS[order.row], order)
        assert mean_run(LABELS[order.row[~order.event]]) > 80

    def test_recorded(self, domain_order: str) -> None:
        ids = np.array([5, -1, 2, 2, 7])
        order = build(domain_order, "recorded", {"a": ids, "b": ids}, frames=3)
        assert order.row.tolist() == ([0, 0, 2, 2, 3, 3] if domain_order == "mixed" else [0, 2, 3] * 2)


def test_dominant_repeats_nothing_while_unused_rows_remain() -> None:
    assert len(set(build(label_order="dominant", labels={"fog": LABELS}, frames=200).row)) == 200


def test_lower_concentration_gives_longer_runs() -> None:
    lengths = [mean_run(LABELS[build(label_order=f"dirichlet:{value}").row]) for value in (10, 0.1, 0.001)]
    assert lengths == sorted(lengths)
    assert lengths[0] < 30 and lengths[-1] > 90


def test_dirichlet_ends_with_many_classes_and_few_rows() -> None:
    order = build(label_order="dirichlet", labels={"fog": np.arange(1500) % 1000})
    assert sorted(order.row) == list(range(1500))


@needs_shared
def test_dirichlet_runs_are_as_long_as_in_the_reference_stream() -> None:
    reference = read_order(SHARED / "reference/streams/shift-correlated.parquet")
    labels = {
        name: pq.read_table(SHARED / f"data/cifar10-c/{name}.parquet", columns=["label"])["label"].to_numpy()
        for name, _ in visits(reference)
    }
    ours, theirs = (
        mean_run(np.concatenate([ids[order.row[order.domain == name]] for name, ids in labels.items()]))
        for order in (build(label_order="dirichlet", labels=labels), reference)
    )
    assert ours == pytest.approx(theirs, rel=0.2)


@pytest.mark.parametrize(
    ("domain_order", "label_order", "message"),
    [
        ("continul", "sorted", "mean 'continual'"),
        ("mixed", "dirichelt:0.1", "mean 'dirichlet'"),
        ("mixed:2", "sorted", "no parameter"),
        ("recurring:1.5", "sorted", "whole number"),
        ("recurring:inf", "sorted", "whole number"),
        ("mixed", "dirichlet:0", "above 0"),
        ("mixed", "runs:long", "'runs:5'"),
        ("mixed", "dominant:90", "below 1"),
        ("mixed", "events:nan", "share"),
    ],
)
def test_bad_names_are_explained(domain_order: str, label_order: str, message: str) -> None:
    with pytest.raises(SourceError, match=message):
        check_order_names(domain_order, label_order)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": {}}, "no domains"),
        ({"labels": {"fog": [-1]}}, "no labelled rows"),
        ({"labels": {"fog": ["cat"]}}, "integer class id"),
        ({"labels": {"clean": [1], "sketch": [1]}, "domain_order": "gradual"}, "none among clean, sketch"),
        ({"labels": {"fog": [4, 4, -1]}, "label_order": "events"}, "only class 4"),
        ({"labels": {"a": [0, 1], "b": [2, 3]}, "label_order": "dominant"}, "share none"),
        ({"frames": 0}, "1 or more"),
        ({"seed": -1}, "seed is -1"),
    ],
)
def test_impossible_orders_are_explained(arguments: dict[str, Any], message: str) -> None:
    with pytest.raises(SourceError, match=message):
        build(**arguments)


def test_head_and_length() -> None:
    order = build("reset", "events")
    assert (len(order.head(0)), len(order.head(2001)), order.head(2001).reset[-1]) == (0, 2001, True)
    assert order.head(10**6) == order != order.head(5)
    with pytest.raises(SourceError, match="0 or more"):
        order.head(-1)
    with pytest.raises(SourceError, match="one entry per frame"):
        Order(order.domain, order.row[1:], order.event, order.reset)


names = st.text(st.characters(codec="utf-8", min_codepoint=1))


@seeded
@given(frames=st.lists(st.tuples(names, st.integers(0, 2**40), st.booleans(), st.booleans()), min_size=1))
def test_files_round_trip(tmp_path_factory: pytest.TempPathFactory, frames: list[tuple[Any, ...]]) -> None:
    order = Order(*map(np.array, zip(*frames, strict=True)))
    path = tmp_path_factory.mktemp("order") / "order.parquet"
    write_order(order, path)
    assert read_order(path) == order


def test_files_from_other_writers_are_read(tmp_path: Path) -> None:
    columns = {"domain": pa.array(["b", "a", "b"]).dictionary_encode(), "row": np.array([2, 0, 1], np.uint8)}
    pq.write_table(pa.table({**columns, "note": [None] * 3}), tmp_path / "order.parquet", row_group_size=2)
    unmarked = np.zeros(3, bool)
    expected = Order(np.array(["b", "a", "b"]), np.array([2, 0, 1]), unmarked, unmarked)
    assert read_order(tmp_path / "order.parquet") == expected


@needs_shared
def test_reference_events_are_read() -> None:
    order = read_order(SHARED / "reference/streams/clean-events.parquet")
    assert (visits(order), order.event.sum(), order.reset.sum()) == ([("clean", 6000)], 300, 0)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"domain": ["fog"], "index": [0]}, "one `row` column, but has domain, index"),
        ({"domain": ["fog", None], "row": [0, 1]}, "null.* in `domain`"),
        ({"domain": ["fog"], "row": [0], "reset": [None]}, "null.* in `reset`"),
        ({"domain": ["fog", "fog"], "row": [0, -2]}, "row -2 at frame 1"),
        ({"domain": ["fog"], "row": [0.5]}, "double values in `row`"),
        ({"domain": [], "row": []}, "is empty"),
    ],
)
def test_bad_tables_are_explained(tmp_path: Path, columns: dict[str, Any], message: str) -> None:
    pq.write_table(pa.table(columns), tmp_path / "order.parquet")
    with pytest.raises(SourceError, match=message):
        read_order(tmp_path / "order.parquet")


def test_bad_paths_are_explained(tmp_path: Path) -> None:
    (tmp_path / "blank").touch()
    (tmp_path / "text").write_text("domain,row\nfog,0\n")
    for name in ("missing", "blank", "text", "."):
        with pytest.raises(SourceError, match="Cannot read the order file"):
            read_order(tmp_path / name)
    with pytest.raises(SourceError, match="writable folder"):
        write_order(build(frames=1), tmp_path / "missing" / "order.parquet")
    with pytest.raises(SourceError, match="no frames"):
        write_order(build(frames=1).head(0), tmp_path / "order.parquet")
