"""`stream-engine check`, as an engineer runs it before leaving a site."""

import json
import re
import socket

import numpy as np
import pytest
from PIL import Image

from commands import MODEL_FLAGS, in_process
from media import fill, free_port, needs, pictures, rtsp_camera, wait_for
from stream_sources.readers.diagnosis import diagnose
from stream_sources.readers.urls import Address


@pytest.fixture
def check(project, capsys, monkeypatch):
    """Gives each stream's report, as its verdict and its lines by subject."""

    def check(*arguments, status=0):
        out, err = in_process(capsys, monkeypatch, "check", *arguments, *MODEL_FLAGS, status=status)
        assert "s3cret" not in out + err
        return {
            name: dict(line.split(maxsplit=1) for line in lines.splitlines()) | {"verdict": verdict}
            for name, verdict, lines in re.findall(r"^(\S+): (\w+)\n((?:  .*\n)*)", out, re.M)
        }

    return check


def test_it_reports_each_stream_and_the_answer_that_a_run_gives(check, project, capsys, monkeypatch):
    found = check("parts.parquet", "line.avi", "--fps", "5", "--output", "rows.csv", "--state", "state")
    assert (
        found["parts"]["source"].endswith("150 frames")
        and found["parts"]["labels"] == "43 in 64 frames sampled"
    )
    assert found["line"]["size"] == "48x32, whole at 16x16"
    assert found["line"]["rate"] == "10 frames a second, limited to 5"
    assert not (project / "rows.csv").exists() and not (project / "state").exists()
    flags = ("--method", "frozen", "--max-frames", "1", "--no-ray", *MODEL_FLAGS)
    row = json.loads(in_process(capsys, monkeypatch, "run", "parts.parquet", *flags)[0])
    assert found["parts"]["answer"].startswith(f"{row['class_name']} ({row['confidence']:.0%})")


def test_the_picture_is_what_the_model_sees_and_replaces_nothing_unasked(check, project):
    Image.fromarray(image := pictures(1, (40, 60))[0]).save("part.png")
    regions = ("--region", "left=4,8,16,16", "--region", "right=40,0,16,16")
    assert check("part.png", *regions)["part/left"]["size"] == "60x40, region 4,8,16,16, whole at 16x16"
    left = project / "check-pictures" / "part_left.png"
    assert np.array_equal(Image.open(left), image[8:24, 4:20])
    left.write_text("mine")
    assert check("part.png", *regions)["part/left"]["saved"] == "check-pictures/part_left-2.png"
    assert left.read_text() == "mine"
    check("part.png", *regions, "--overwrite")
    assert np.array_equal(Image.open(left), image[8:24, 4:20])


def test_one_streams_fault_hides_no_other(check, project):
    fill(project, ["shots/1.png"])
    (project / "shots" / "1.png").write_text("not an image")
    (project / "inbox").mkdir()
    (project / "fleet.yaml").write_text(
        "streams:\n  gone: {source: absent.mp4}\n  line: {source: line.avi}\n  shots: {source: shots}\n"
        "  inbox: {source: inbox, watch: true}\n  wide: {source: line.avi, region: '0,0,99,9'}\n"
    )
    found = check("--config", "fleet.yaml", "me:s3cret@127.0.0.1/x", "--wait", "1", status=2)
    assert [name for name in found if found[name]["verdict"] == "ok"] == ["line", "inbox"] and len(found) == 6
    assert "does not exist" in found["gone"]["problem"] and "which is 48x32" in found["wide"]["problem"]
    assert "1.png" in found["shots"]["warning"] and "no image yet" in found["inbox"]["source"]


def test_a_silent_camera_fails_after_the_wait(check):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        found = check(f"s=rtsp://127.0.0.1:{silent.getsockname()[1]}/line", "--wait", "0.3", status=1)
    assert found["s"]["problem"] == "No frame came in 0.3 s."


@needs("mediamtx", "ffmpeg")
def test_camera_faults_are_told_apart(check, project):
    with rtsp_camera(project, port := free_port()) as url:
        wait_for(lambda: "No such path" not in diagnose(Address.parse(url), 5))
        off = url.replace(str(port), str(free_port()))
        found = check(f"good={url}", f"a={url.replace('@', '2@')}", f"b={url}2", f"c={off}", status=1)
    problems = [found[name]["problem"].partition(":")[0] for name in "abc"]
    assert problems == ["Wrong password", "No such path", "Unreachable"]
    assert found["good"]["verdict"] == "ok" and found["good"]["size"].startswith("160x90")
    assert "frames a second" in found["good"]["rate"] and np.std(Image.open(found["good"]["saved"])) > 30
