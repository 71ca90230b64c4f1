"""A whole engine on real RTSP cameras. tests/sources has the faults of the cameras themselves."""

import json
import os
import shutil
import sys
from pathlib import Path

import psutil
import requests

from commands import COMMAND, MODEL_FLAGS, actors, command, json_rows, scrape
from engines import TINY, mortal, read_output, running
from media import ffmpeg, free_port, h264_clip, needs, process, publish, rtsp_server, wait_for
from stream_engine.state.resume import LEAP
from support import tiny_net

pytestmark = needs("mediamtx", "ffmpeg")
PASSWORD = "s3!#@(c)r&t"
FLEET = """
output: rows.jsonl
state: state
checkpoint_every: 1
streams:
  gate:
    source: rtsp://viewer:${PASSWORD}@127.0.0.1:${PORT}/line
    fps: 10
    regions: {left: [0, 0, 0.5, 1], right: [0.5, 0, 0.5, 1]}
  absent: rtsp://viewer:${PASSWORD}@127.0.0.1:${PORT}/nothing
"""


def test_cameras_outlast_their_actors_report_the_gaps_and_keep_their_password(project):
    Path("fleet.yaml").write_text(FLEET)
    camera, port = free_port(), free_port()
    environment = os.environ | {"PASSWORD": PASSWORD, "PORT": str(camera)}
    run = [COMMAND, "run", "--config", "fleet.yaml", *MODEL_FLAGS, "--metrics-port", port]
    with (
        rtsp_server(project, camera, {"viewer": PASSWORD}),
        publish(h264_clip(project / "line.mp4"), camera),
        Path("log").open("w") as log,
        process(*run, env=environment, stderr=log) as engine,
    ):
        wait_for(lambda: scrape(port)[1].get(("frames_total", "gate/right"), 0) >= 10)
        for kind in ("SourceActor", "AdapterActor"):
            gaps = scrape(port)[1]["events_total", "gap", "gate/right"]
            actors(kind, psutil.Process(engine.pid))[0].kill()
            wait_for(lambda gaps=gaps: scrape(port)[1]["events_total", "gap", "gate/right"] > gaps)
        text, samples = scrape(port)
        text += requests.get(f"http://127.0.0.1:{port}/api/status").text
        engine.terminate()
        assert engine.wait(60) == 0
    assert (
        samples["events_total", "restart", "gate/right"] == 2
        and samples["gap_seconds_total", "gate/right"] > 1
    )
    assert (samples["up", "gate/right"], samples["up", "absent"]) == (1, 0)
    rows = [row for row in read_output("rows.jsonl") if row["stream"] == "gate/left"]
    for column in ("frame", "time"):
        assert [row[column] for row in rows] == sorted({row[column] for row in rows})
    assert [row["model_version"] for row in rows] == sorted(row["model_version"] for row in rows)
    for checkpoint in Path("state").glob("*.zip"):
        shutil.unpack_archive(checkpoint, f"unpacked/{checkpoint.stem}")
    kept = [
        Path("log"),
        Path("rows.jsonl"),
        *(path for path in Path("unpacked").rglob("*") if path.is_file()),
    ]
    everything = text.encode() + b"".join(path.read_bytes() for path in kept)
    assert b"after a gap" in everything and b"(c)r" not in everything and b"%28c%29r" not in everything


def test_a_killed_engine_keeps_a_cameras_rows_and_never_reuses_a_number(project):
    options = TINY | {"model": tiny_net(), "state": "state", "output": "rows.jsonl"}
    with rtsp_server(project, port := free_port()), publish(h264_clip(project / "line.mp4"), port):
        source = {"gate": f"rtsp://viewer:s3cret@127.0.0.1:{port}/line"}
        with mortal(source, **options):
            wait_for(lambda: Path("rows.jsonl").read_text().count("\n") > 5)
        before = Path("rows.jsonl").read_text()
        with mortal(source, **options):
            wait_for(lambda: Path("rows.jsonl").read_text().count("\n") > before.count("\n") + 5)
        frames = [json.loads(line)["frame"] for line in Path("rows.jsonl").read_text().splitlines()]
        assert Path("rows.jsonl").read_text().startswith(before) and frames == sorted(set(frames))
        with running(source, state="state") as run:  # without the file, it cannot know what went out
            assert wait_for(run.rows)[0]["frame"] >= LEAP


def test_a_picture_that_turns_solid_green_is_flagged_and_not_learned_from(project):
    ffmpeg(
        "-f", "lavfi", "-i", "color=green:size=160x90:duration=2", "-c:v", "libx264", "-g", "5", "green.mp4"
    )
    with rtsp_server(project, port := free_port()), publish("green.mp4", port):
        source = f"rtsp://viewer:s3cret@127.0.0.1:{port}/line"
        with running({"gate": source}) as run:
            wait_for(lambda: run.metrics()["guard_skipped_frames_total", "blank", "gate"] >= 10)
            assert run.metrics()["updates_total", "gate"] == 0 and len(run.rows()) >= 10


def test_under_uv_run_from_a_subfolder_no_directory_is_uploaded(project, monkeypatch):
    (project / "pyproject.toml").write_text('[project]\nname = "site"\nversion = "1"\n')
    monkeypatch.chdir(project / "nets")
    uv = [
        Path(sys.executable).with_name("uv"),
        "run",
        "--offline",
        "--no-project",
        "--python",
        sys.executable,
    ]
    with (project / "nets" / "layers.py").open("a") as layers:
        layers.write(f"\nimport os\nopen({str(project / 'folders')!r}, 'a').write(os.getcwd() + '\\n')\n")
    out, _ = command("run", "../line.avi", *MODEL_FLAGS, "--model", "model.py:make", prefix=uv)
    assert len(json_rows(out)) == 70
    assert (project / "folders").read_text().splitlines() == [str(project / "nets")] * 2
