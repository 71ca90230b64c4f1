"""Label files as spreadsheets save them."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from media import fill, read, write_video
from stream_sources import SourceError, open_source
from stream_sources.readers.columns import Columns
from stream_sources.tables import parse_table

CLEAN = "file,label\n1.png,cat\nday/2.png,dog\ncafé 3.png,dog\n"


@pytest.fixture
def labelled(tmp_path):
    fill(tmp_path / "shots", ["1.png", "café 3.png", "day/2.png", "day/4.png", "night/4.png"])

    def labelled(text, source=tmp_path / "shots", **options):
        (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read(source, labels=tmp_path / "labels.csv", **options)

    return labelled


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n").replace(",", ";"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r").replace("é", "e\u0301").upper(),
        "sep=;\nMarch;;\n\n Label ; File Name ;\n cat ; 1.png ;\n;;\ndog;day\\2.png\ndog;café 3.png\n\n",
        '"note","file","label"\n"a, ""b""\nc","1.png","cat"\n,"day/2.png", "dog"\n,café 3.png,dog',
        "path,class\nC:\\shots\\1.png,0\nC:\\shots\\day\\2.png,1.0\n.\\café 3.png,1\nday/4.png,-1\n",
        "image,label\n1,cat\n2,dog\nimage,label\ncafé 3,dog\n1.png,Cat\nnight/4.png,\n",
    ],
)
def test_every_saving_gives_the_same_labels(labelled, text):
    found = labelled(text)
    assert found.label == [0, 1, 1, -1, -1] and not found.warnings


def test_a_video_is_labelled_by_frame_in_a_chosen_column(labelled, tmp_path):
    video = write_video(tmp_path / "clip.avi", count=4)
    found = labelled(
        "Frame,label,Second look\n0,cat,dog\n2.0,cat,bolt 7\n3,dog,0\n",
        video,
        columns=Columns(label="Second look"),
    )
    assert found.label == [1, -1, -1, 0] and found.label_name == ["dog", None, "bolt 7", None]


def test_rows_for_absent_files_are_pointed_out(labelled):
    found = labelled(CLEAN + "other/2.png,cat\n")
    assert found.label[2] == 1 and "'other/2.png' on line 5" in found.warnings
    assert "has frames 0 to 4" in labelled("frame,label\n1,cat\n5,dog\n").warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "4.png,cat\n", "line 5: '4.png' could be day/4.png or night/4.png"),
        (CLEAN + "1.png,dog\n", "as 'cat' on line 2 and as 'dog' on line 5"),
        (CLEAN + ",dog\n", "line 5: a label has no file"),
        (CLEAN + "4,5.png,dog\n", "line 5, has more cells"),
        (CLEAN.replace("1.png", '"1.png'), "line 2, opens a quote"),
        (CLEAN.encode("cp1252"), "line 4, is not UTF-8. Save it as CSV UTF-8"),
        (b"PK\3\4", "is a workbook"),
        ("1.png,cat\n", "no line of headings"),
        ("", "no line of headings"),
        ("file,label\n", "no rows"),
        ("file,label\n1.png,\n", "is empty"),
        (CLEAN.encode("utf-16-le").replace(b"\xe9", b"e"), "NUL characters"),
        ("file,label,Label\n1.png,cat,dog\n", "two columns headed 'label'"),
        ("file,class,category\n1.png,cat,dog\n", "exactly one column"),
        ("file,label\n9.png,cat\n", "None of the files"),
        ("frame;label\n1.000;cat\n", "line 2: '1.000' is not a frame number"),
    ],
)
def test_what_is_ambiguous_is_named(labelled, text, message):
    with pytest.raises(SourceError, match=message):
        labelled(text)


def test_a_watched_folder_cannot_be_labelled_in_advance(tmp_path):
    with pytest.raises(SourceError, match="not known in advance"):
        open_source(tmp_path, watch=True, labels="labels.csv")


@settings(max_examples=100, derandomize=True, database=None)
@given(
    rows=st.lists(st.tuples(*[st.text('aé1 ,;\t|"\n=', max_size=5).map(str.strip)] * 2), max_size=5),
    separator=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_cells_come_back_as_they_were_written(rows, separator, ending, encoding):
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=ending).writerows(
        [("File", "Label"), *rows]
    )
    found = parse_table(text.getvalue().encode(encoding), ("file", "label"), "t")
    assert found == [{"file": file, "label": label} for file, label in rows if file or label]
