"""The files in deploy/, as far as they can be run here."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import requests
import typer
import yaml

from engines import Tap, running
from media import free_port, h264_clip, needs, pictures, process, publish, rtsp_server, wait_for
from stream_engine.cli import app
from stream_engine.fleet import read_fleet
from stream_engine.monitoring.prometheus import FAMILIES, LATENCY, PREFIX
from support import ROOT

DEPLOY = ROOT / "deploy"


def succeeds(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **{"cwd": DEPLOY} | options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@needs("promtool")
def test_promtool_accepts_the_configuration_and_every_rule_has_a_test_that_passes():
    succeeds("promtool", "check", "config", "prometheus.yml")
    succeeds("promtool", "test", "rules", "alerts.test.yml")
    rules = (DEPLOY / "alerts.yml").read_text()
    tested = re.findall(r"alertname: (\w+)", (DEPLOY / "alerts.test.yml").read_text())
    assert set(re.findall(r"alert: (\w+)", rules)) == set(tested)
    assert set(re.findall(rf"{PREFIX}(\w+)", rules)) <= {family.name for family in (*FAMILIES, LATENCY)}


@needs("prometheus", "promtool", "mediamtx", "ffmpeg")
def test_prometheus_answers_every_dashboard_query_and_alerts_when_a_camera_stops(tmp_path):
    """With the files as they are, but for the address and with seconds in place of minutes."""
    for name, slow, quick in (("prometheus.yml", ": 15s", ": 250ms"), ("alerts.yml", "for: 1m", "for: 1s")):
        (tmp_path / name).write_text((DEPLOY / name).read_text().replace(slow, quick))
    panels = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    address, port = f"127.0.0.1:{free_port()}", free_port()

    def ask(query):
        query = query.replace("$stream", ".*").replace("$__rate_interval", "1m")
        answer = requests.get(f"http://{address}/api/v1/query", {"query": query})
        answer.raise_for_status()
        return [series for series in answer.json()["data"]["result"] if series["value"][1] != "NaN"]

    sources = {"gate": f"rtsp://viewer:s3cret@127.0.0.1:{port}/line", "parts": Tap()}
    options = {"method": "vinil", "flag": "a", "state": tmp_path / "state"}
    with (
        rtsp_server(tmp_path, port),
        publish(h264_clip(tmp_path / "line.mp4"), port) as camera,
        running(sources, **options) as run,
    ):
        (tmp_path / "targets.yml").write_text(
            (DEPLOY / "targets.yml").read_text().replace("9108", str(run.port))
        )
        flags = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        ]
        with process("prometheus", *flags, cwd=tmp_path):
            run.feed("parts", pictures(640), (np.arange(640) % 5).tolist())
            for query in queries:
                wait_for(lambda query=query: run.feed("parts", pictures(8)) and ask(query))
            succeeds("promtool", "check", "metrics", input=run.get("metrics").text)
            firing = 'ALERTS{alertname="StreamDown", alertstate="firing"}'
            wait_for(lambda: ask('stream_engine_up{stream="gate"} == 1') and not ask(firing))
            camera.kill()
            assert [alert["metric"]["stream"] for alert in wait_for(lambda: ask(firing))] == ["gate"]


def test_the_commands_and_the_fleet_file_are_ones_that_the_engine_accepts(monkeypatch):
    monkeypatch.setenv("CAMERA_PASSWORD", "x")
    assert read_fleet(DEPLOY / "fleet.yaml").defaults.values["metrics_port"] == 9108
    claim, job, service = yaml.safe_load_all((DEPLOY / "rayjob.yaml").read_text())
    commands = [
        yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["engine"]["command"],
        job["spec"]["entrypoint"],
        re.search(r"^ExecStart=(.*)", (DEPLOY / "stream-engine.service").read_text(), re.M)[1],
    ]
    for words in map(shlex.split, commands):
        given = typer.main.get_command(app).commands[words[1]].make_context("run", words[2:]).params
        assert Path(given["state"]).parent == Path(given["output"]).parent
    head = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]
    assert head["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert head["metadata"]["labels"] == service["spec"]["selector"]
    copied = re.findall(r"^COPY (.*) \S+$", (DEPLOY / "Dockerfile").read_text(), re.M)
    assert copied and all((ROOT / name).exists() for line in copied for name in line.split())


@needs("docker-compose")
def test_compose_accepts_its_files():
    secrets = os.environ | {"STREAM_ENGINE_TOKEN": "x", "GRAFANA_PASSWORD": "y"}
    merged = succeeds("docker-compose", "-f", "compose.yaml", "-f", "compose.gpu.yaml", "config", env=secrets)
    services = yaml.safe_load(merged)["services"]
    assert services["engine"]["build"]["args"] == {"TORCH": "cu132"}
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service["ports"])
        assert all(Path(mount["source"]).is_file() for mount in service["volumes"] if mount["type"] == "bind")


@needs("systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    unit = (DEPLOY / "stream-engine.service").read_text()
    (tmp_path / "engine.service").write_text(
        unit.replace("/opt/stream-engine/bin", str(Path(sys.executable).parent))
    )
    assert "engine.service" not in succeeds("systemd-analyze", "verify", "./engine.service", cwd=tmp_path)
