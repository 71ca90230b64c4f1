"""The ways in which a benchmark's data may be laid out."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from media import pictures, png, write_video
from stream_sources import Reading, SourceError
from stream_sources.images import Fit, decode
from stream_sources.labels import Classes
from stream_sources.readers.columns import Columns
from stream_sources.shifts import CORRUPTIONS, Order
from stream_sources.shifts.layouts import open_dataset
from stream_sources.shifts.replay import Replay

IMAGES = pictures(20)


def opened(path, **columns):
    return open_dataset(
        path, Columns(**columns), Reading(Classes(["cat", "dog"], {"n02": 1}), lambda _: None)
    )


def table(path, rows=slice(4), **more):
    pq.write_table(pa.table({"image": list(map(png, IMAGES[rows])), "label": [0, 1, 1, 0], **more}), path)
    return path


def order(*frames):
    domains, rows = zip(*frames, strict=True)
    return Order(np.array(domains), np.array(rows), *np.zeros((2, len(rows)), bool))


def test_cifar_c_arrays_hold_five_severities_in_turn(tmp_path):
    for name in ("snow", "gaussian_noise", "spatter"):
        np.save(tmp_path / f"{name}.npy", IMAGES)
    np.save(tmp_path / "labels.npy", np.tile([0, 1, 1, 0], 5).astype(np.uint8))
    dataset = opened(tmp_path)
    assert dataset.visited == ["gaussian_noise", "snow"] and not dataset.generated
    replay = pickle.loads(
        pickle.dumps(Replay("s", dataset, order(("snow:2", 1), ("snow:5", 3)), Fit((8, 8)), 0))
    )
    assert np.array_equal([replay.image(0), replay.image(1)], IMAGES[[5, 19]]) and replay.labels.tolist() == [
        1,
        0,
    ]
    with pytest.raises(
        SourceError, match="Unknown domain 'fog'"
    ):  # it is not generated behind the user's back
        dataset.domain("fog")
    np.save(tmp_path / "labels.npy", [0, 1, 0])
    with pytest.raises(SourceError, match="with a label each"):
        opened(tmp_path).domain("snow")


@pytest.mark.parametrize("group", ["", "weather"])
def test_imagenet_c_folders(tmp_path, group):
    for severity in (3, 5):
        for index, name in enumerate(("cat", "n02")):
            (folder := tmp_path / group / "fog" / str(severity) / name).mkdir(parents=True)
            (folder / "a.JPEG").write_bytes(png(IMAGES[severity + index]))
    dataset = opened(tmp_path)
    assert dataset.visited == ["fog"] and dataset.domain("fog:3").labels.tolist() == [0, 1]
    assert np.array_equal(decode(dataset.domain("fog").image(1)), IMAGES[6])


def test_a_folder_of_tables_has_one_domain_each(tmp_path):
    table(tmp_path / "day.parquet")
    table(tmp_path / "night.parquet", slice(4, 8))
    dataset = opened(tmp_path)
    assert dataset.visited == ["day", "night"]
    assert np.array_equal(decode(dataset.domain("night").image(0)), IMAGES[4])


def test_natural_domains_come_from_a_column(tmp_path):
    path = table(tmp_path / "d.parquet", domain=["sketch", "photo", "sketch ", "photo"], site=[7, 7, 7, 9])
    assert opened(path).domain("sketch").labels.tolist() == [0, 1]
    assert opened(path).visited == ["sketch", "photo"] and opened(path, domain="site").visited == ["7", "9"]
    with pytest.raises(SourceError, match="no domain column 'place'"):
        opened(path, domain="place")


def test_shifts_are_generated_on_a_plain_source_from_the_seed_and_position(tmp_path):
    dataset, frames = (
        opened(table(tmp_path / "d.parquet")),
        order(("clean", 2), ("shot_noise:1", 2), ("shot_noise:1", 2)),
    )
    a, again, b = (Replay("s", dataset, frames, Fit((8, 8)), seed) for seed in (0, 0, 1))
    assert dataset.visited == list(CORRUPTIONS) and np.array_equal(a.image(0), IMAGES[2])
    assert np.array_equal(a.image(1), again.image(1)) and a.fingerprint == again.fingerprint != b.fingerprint
    assert not np.array_equal(a.image(1), a.image(2)) and not np.array_equal(a.image(1), b.image(1))


def test_mistakes_are_named(tmp_path):
    with pytest.raises(SourceError, match="row 4 of clean, which has 4 rows"):
        Replay("s", opened(table(tmp_path / "d.parquet")), order(("clean", 4)), Fit((8, 8)), 0)
    with pytest.raises(SourceError, match="has no labels"):
        opened(write_video(tmp_path / "v.avi"))
    (tmp_path / "a.png").write_bytes(png(IMAGES[0]))
    with pytest.raises(SourceError, match="label column, or subfolders"):
        opened(tmp_path / "a.png").domain("fog")
