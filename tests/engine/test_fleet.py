"""The fleet file."""

from functools import partial
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import stream_engine as se
from commands import MODEL, in_process, json_rows, rows_of
from stream_engine.cli.jobs import job_from
from stream_engine.fleet import read_fleet

DEFAULTS = """\
defaults:
  model: nets/model.py:make
  size: [16, 16]
  mean: 0.5
  std: 0.25
  classes: [good, bad]
  method: tent
  options: {lr: 0.05}
"""
FLEET = f"""\
ray: no
{DEFAULTS}\
streams:
  parts: parts.parquet
  007:
    source: ${{CLIP}}.${{KIND:-avi}}
    method: note
    batch-size: 8
    guard: off
    regions: {{left: [0, 0, 0.5, 1], right: "24,0,24,32"}}
  other:
    source: parts.parquet
    classes: [no, on]
    size: 12
    max_frames: 5
"""


@pytest.fixture
def cli(project, capsys, monkeypatch):
    monkeypatch.setenv("CLIP", "line")
    return partial(in_process, capsys, monkeypatch, "run", "--config")


def classes(rows, stream):
    return [(row["class_id"], pytest.approx(row["confidence"])) for row in rows if row["stream"] == stream]


def test_each_stream_gets_the_defaults_under_its_own_settings(cli, project, monkeypatch, capsys):
    Path("fleet.yaml").write_text(FLEET)
    alone = MODEL | {"ray": False}
    parts = rows_of(se.run("parts.parquet", **alone, method="tent", lr=0.05))
    left = rows_of(
        se.run("line.avi", **alone, method="note", batch_size=8, guard=False, region=(0, 0, 24, 32))
    )
    capsys.readouterr()
    monkeypatch.chdir(project / "nets")  # paths start at the file's folder
    rows = json_rows(cli("../fleet.yaml")[0])
    assert classes(rows, "parts") == classes(parts, "parts")
    assert classes(rows, "007/left") == classes(left, "line") != classes(rows, "007/right")
    assert [row["class_name"] in ("no", "on") for row in rows if row["stream"] == "other"] == [True] * 5


def test_the_command_line_overrides_the_defaults_and_streams_share_a_model(cli):
    Path("fleet.yaml").write_text(FLEET)
    job = job_from({"batch_size": 3, "top_k": 2}, ["more=line.avi"], ["lr=0.5"], Path("fleet.yaml"))
    parts, left, more = (job.streams[name] for name in ("parts", "007/left", "more"))
    assert (parts.feed.batch_size, left.feed.batch_size, left.plan.top_k) == (3, 8, 2)
    assert (parts.plan.method.options.lr, left.plan.method.options.lr) == (0.5, 1e-4)
    assert parts.model is left.model is more.model is not job.streams["other"].model


def test_one_streams_failure_spares_the_others(cli):
    Path("torn.png").touch()
    Path("fleet.yaml").write_text(f"ray: false\n{DEFAULTS}streams: {{torn: torn.png, parts: parts.parquet}}")
    out, err = cli("fleet.yaml", status=2)
    assert len(json_rows(out)) == 150 and "The stream torn failed" in err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    method: note", "    methd: note", "line 14: unknown key 'methd'. Did you mean 'method'?"),
        ("streams:", "stream:", "line 10: unknown key 'stream'. Did you mean 'streams'?"),
        (
            "ray: no",
            "method: note",
            "line 1: unknown key 'method'. It belongs under a stream, or under `defaults:`",
        ),
        ("    guard: off", "    state: here", "line 16: unknown key 'state'. It holds for the whole engine"),
        ("    guard: off", "    lr: 1", "line 16: unknown key 'lr'. A method's options go under `options:`"),
        ("    guard: off", "    guard: maybe", "line 16, guard: 'maybe' is not true or false"),
        ("    guard: off", "    batch_size: 2", "line 16: 'batch_size' is given twice"),
        ("size: 8", "size: 0", "line 15, batch_size: batch_size must be a number from 1"),
        ("size: 8", "size: 8.5", "line 15, batch_size: '8.5' is not a whole number"),
        ("  other:", "  parts:", "line 18: 'parts' is given twice"),
        ("{lr:", "{lrr:", "line 11: The method 'tent' has no option 'lrr'. Did you mean 'lr'?"),
        ("method: note", "method: nite", "line 12: Unknown method 'nite'. Did you mean 'note'?"),
        ("${CLIP}", "${CLIPS}", "line 13: the environment variable CLIPS is not set"),
        ("    source: parts.parquet\n", "", "line 18: the stream other has no `source:`"),
        ("parts: parts.parquet", "parts: absent.mp4", "line 11: The source"),
        ("  parts: parts.parquet", "\tparts: rtsp://u:s3cret@h", "line 11: this is not valid YAML"),
        ("  model: nets/model.py:make\n", "", "line 10: Name the model"),
        ("right:", "left:", "line 17: 'left' is given twice"),
    ],
)
def test_a_mistake_is_refused_with_its_place(cli, old, new, message):
    assert old in FLEET
    Path("fleet.yaml").write_text(FLEET.replace(old, new, 1))
    out, err = cli("fleet.yaml", status=2)
    assert f"Error: fleet.yaml, {message}" in err and "s3cret" not in err and not out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(cli, encoding):
    Path("fleet.yaml").write_text(FLEET)
    plain = read_fleet(Path("fleet.yaml"))
    Path("fleet.yaml").write_text(FLEET.replace("\n", "  \r\n"), encoding)
    assert read_fleet(Path("fleet.yaml")) == plain


def test_anchors_share_settings(tmp_path):
    text = "streams:\n  a: &a {source: '0', fps: 5, seed: 1}\n  b: {<<: *a, source: '1', seed: }"
    (tmp_path / "fleet.yaml").write_text(text)
    b = read_fleet(tmp_path / "fleet.yaml").streams["b"]
    assert (b.source, b.values) == ("1", {"fps": 5, "seed": 0})


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    name=st.one_of(st.sampled_from(["no", "1e3", "0x1F", "null", "1:30"]), st.text("aé :#-'[", min_size=1)),
    secret=st.text("a@#:${}'\"\\ %\n", min_size=1),
)
def test_names_and_secrets_stay_text(tmp_path_factory, name, secret):
    path = tmp_path_factory.mktemp("fleet") / "fleet.yaml"
    path.write_text(yaml.safe_dump({"streams": {name: "rtsp://user:${SECRET}@host/$${x}"}}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SECRET", secret)
        assert read_fleet(path).streams[name.strip()].source == f"rtsp://user:{secret}@host/${{x}}"


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(place=st.integers(0, len(FLEET)), cut=st.integers(0, 9), put=st.text(':-[]{}&*!|<, \n"?', max_size=4))
def test_any_slip_of_the_keyboard_is_read_or_refused_with_a_message(tmp_path_factory, place, cut, put):
    path = tmp_path_factory.mktemp("fleet") / "fleet.yaml"
    path.write_text((FLEET[:place] + put + FLEET[place + cut :]).replace("${CLIP}", "line"))
    try:
        assert read_fleet(path).streams
    except se.UsageError as error:
        assert str(error).startswith(str(path))
