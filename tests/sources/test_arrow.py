"""Arrow containers and columns, and what Python programs hand over."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from media import pictures, png, read, save_table
from stream_sources import SourceError, open_source
from stream_sources.labels import Classes
from stream_sources.readers.columns import Columns

IMAGES = pictures(10)
CHW = np.ascontiguousarray(IMAGES.transpose(0, 3, 1, 2))
ENCODED = [png(image) for image in IMAGES]
COLUMNS = {
    "bytes": pa.array(ENCODED),
    "large bytes": pa.array(ENCODED, pa.large_binary()),
    "struct": pa.array(
        [{"bytes": data, "path": None} for data in ENCODED],
        pa.struct({"bytes": pa.binary(), "path": pa.string()}),
    ),
    "hwc": pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES),
    "chw": pa.FixedShapeTensorArray.from_numpy_ndarray(CHW),
    "permuted": pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES.transpose(0, 3, 1, 2)),
}


def with_names(table, names):
    features = {"label": {"_type": "ClassLabel", "names": names}}
    return table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


@pytest.mark.parametrize("container", ["parquet", "file", "stream"])
@pytest.mark.parametrize("column", COLUMNS)
def test_every_column_form_in_every_container_gives_the_same_frames(tmp_path, container, column):
    table = pa.table({"note": ["x"] * 10, "photo": COLUMNS[column], "label": [0, 1] * 5})
    found = read(save_table(table, tmp_path / "data.arrow", container))
    assert np.array_equal(found.images, IMAGES) and found.label == [0, 1] * 5


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    column=st.sampled_from(list(COLUMNS)),
    cuts=st.lists(st.integers(0, 10), max_size=4),
    labels=st.lists(st.sampled_from([0, 1, -1, None]), min_size=10, max_size=10),
    batch_size=st.integers(1, 11),
)
def test_batches_are_cut_by_frame_number_however_the_input_is_sliced(column, cuts, labels, batch_size):
    whole = pa.record_batch({"image": COLUMNS[column], "label": pa.array(labels, pa.int8())})
    edges = [0, *sorted(cuts), 10]
    found = read((whole[a:b] for a, b in itertools.pairwise(edges)), batch_size=batch_size)
    assert np.array_equal(found.images, IMAGES)
    assert found.label == [-1 if label is None else label for label in labels]
    assert [batch.rows[0].frame for batch in found.batches if batch.rows] == list(range(0, 10, batch_size))


def test_null_images_are_dropped_without_shifting_the_rest():
    storage = pa.array([IMAGES[0].ravel(), None, IMAGES[2].ravel()], COLUMNS["hwc"].storage.type)
    tensors = pa.ExtensionArray.from_storage(COLUMNS["hwc"].type, storage)
    for column in (tensors, pa.array([ENCODED[0], None, ENCODED[2]])):
        found = read(pa.table({"image": column}))
        assert np.array_equal(found.images, IMAGES[[0, 2]]) and found.dropped("unreadable") == 1


def test_labels_are_matched_by_name_where_both_sides_have_names():
    table = with_names(pa.table({"image": ENCODED[:4], "label": [0, 1, 2, -1]}), ["DOG", "bird", "cat"])
    found = read(table)
    assert found.label == [1, -1, 0, -1] and "'bird' is not one of the model's classes" in found.warnings
    assert read(table, names=["0", "1", "2"]).label == [0, 1, 2, -1]
    assert read(
        pa.table({"image": ENCODED[:3], "label": pa.array(["dog", "", None]).dictionary_encode()})
    ).label == [1, -1, -1]
    assert read(pa.table({"image": ENCODED[:2], "label": [1.0, float("nan")]})).label == [1, -1]


def test_names_match_loosely_but_never_ambiguously():
    classes = Classes(["Cardigan", "cardigan", "great white shark", "café"], {"n01": 2})
    found = [
        classes.find(name) for name in ("cardigan", "CARDIGAN", "Great_White-shark ", "N01", "cafe\u0301")
    ]
    assert found == [1, None, 2, 2, 3]


def test_a_label_beyond_the_models_classes_ends_the_stream_after_the_frames_before_it():
    found = read(pa.table({"image": ENCODED[:3], "label": [0, 1, 2]}))
    assert found.frame == [0, 1] and "label 2 is not one of the model's classes" in found.error


def test_paths_in_a_struct_stay_inside_the_data_folder(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("data/in.png", "out.png"):
        (tmp_path / name).write_bytes(ENCODED[0])
    cells = [{"bytes": None, "path": path} for path in ("in.png", "../out.png", str(tmp_path / "out.png"))]
    found = read(
        save_table(
            pa.table({"image": pa.array(cells, COLUMNS["struct"].type)}), tmp_path / "data/d.pq", "parquet"
        )
    )
    assert found.path == ["in.png"] and found.dropped("unreadable") == 2


def test_a_stream_cut_short_gives_its_rows_and_then_an_error(tmp_path):
    path = save_table(pa.table({"image": COLUMNS["hwc"]}), tmp_path / "cut.arrow", "stream")
    path.write_bytes(path.read_bytes()[:-100])
    found = read(path)
    assert found.frame == list(range(9)) and "cut.arrow is cut short" in found.error


def test_columns_are_chosen_or_the_doubt_is_named(tmp_path):
    path = save_table(
        pa.table({"left": ENCODED, "right": ENCODED[::-1], "n": range(10)}), tmp_path / "d.parquet", "parquet"
    )
    assert np.array_equal(read(path, columns=Columns("right")).images, IMAGES[::-1])
    for columns, message in [
        (Columns(), "--image-column"),
        (Columns("n"), "holds int64"),
        (Columns("left", "y"), "no label column 'y'"),
    ]:
        with pytest.raises(SourceError, match=message):
            open_source(path, columns)


def reused_buffer():
    buffer = np.empty_like(IMAGES[0])
    for image in IMAGES:
        buffer[:] = image
        yield buffer


@pytest.mark.parametrize(
    "make",
    [
        lambda: IMAGES,
        lambda: list(IMAGES),
        lambda: torch.from_numpy(CHW),
        lambda: torch.from_numpy(CHW).split(3),
        lambda: map(Image.fromarray, IMAGES),
        lambda: ENCODED,
        lambda: ({"image": Image.fromarray(image)} for image in IMAGES),
        lambda: pa.table({"image": ENCODED}).to_reader(),
        reused_buffer,
    ],
)
def test_python_objects(make):
    assert np.array_equal(read(make()).images, IMAGES)


def test_python_labels():
    loader = torch.utils.data.DataLoader(list(zip(CHW, [1, 0] * 5, strict=True)), batch_size=3)
    assert read(loader).label == read(zip(IMAGES, ["dog", "cat"] * 5, strict=True)).label == [1, 0] * 5


def test_float_images_are_refused_rather_than_guessed_at():
    assert "must be uint8" in read([IMAGES[0] / 255]).error


@pytest.mark.parametrize("container", ["stream", "file"])
def test_no_cut_of_an_ipc_file_or_stream_passes_for_its_end(tmp_path, container):
    whole = save_table(pa.table({"image": COLUMNS["hwc"]}), tmp_path / "cut.arrow", container).read_bytes()
    counts, starts = set(), [at for at in range(8, len(whole), 8) if whole[at : at + 4] == b"\xff" * 4]
    for length in (len(whole) - 1, *(start + into for start in starts for into in (-8, 0, 2, 4, 6))):
        (tmp_path / "cut.arrow").write_bytes(whole[:length])
        try:
            found = read(tmp_path / "cut.arrow")
        except SourceError as error:
            assert "cut short" in str(error)
            continue
        assert "cut short" in found.error and np.array_equal(found.images, IMAGES[: len(found.frame)])
        counts.add(len(found.frame))
    assert counts == {0, 3, 6, 9, 10}


def test_a_parquet_file_without_its_end_is_refused(tmp_path):
    path = save_table(pa.table({"image": ENCODED}), tmp_path / "cut.parquet", "parquet")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(SourceError, match="parquet is cut short"):
        open_source(path)


@pytest.mark.parametrize("column", COLUMNS)
def test_chunked_and_sliced_tables(column):
    whole = pa.table({"image": COLUMNS[column], "label": pa.array([0, None, -1, 1, 1] * 2)})
    found = read(pa.concat_tables([whole.slice(1, 3), whole.slice(0, 0), whole.slice(4)]).slice(1, 7))
    assert np.array_equal(found.images, IMAGES[2:9]) and found.label == [-1, 1, 1, 0, -1, -1, 1]
