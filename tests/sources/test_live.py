"""Live feeds, HTTP cameras and addresses."""

import base64
import re
import ssl
import string
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import quote, unquote, urlsplit

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from media import certificate, feed, host, needs, pictures, read, take_until, write_video
from stream_sources import Frame, Source
from stream_sources.feed import Position
from stream_sources.images import Fleeting
from stream_sources.live import MOST_READERS, LiveFeed
from stream_sources.readers.diagnosis import diagnose
from stream_sources.readers.urls import Address


class Burst(Source):
    """Gives its frames at once, then stays connected."""

    name, live = "burst", True

    def __init__(self, count):
        self.count, self.given = count, threading.Event()

    def frames(self, reading):
        yield from (Frame(image, time.time()) for image in pictures(self.count))
        self.given.set()
        reading.stopped.wait()


def test_a_slow_consumer_gets_the_newest_frames_and_the_rest_are_counted():
    with host(source := Burst(500)) as sources:
        first, _ = sources.take("s")
        source.given.wait(30)
        last, _ = sources.take("s", stop=True)
    numbers = [row.frame for row in first.rows + last.rows]
    assert last.last and numbers[-1] == 499 and numbers == sorted(set(numbers)) and len(numbers) <= 8
    assert len(numbers) + first.dropped["behind"] + last.dropped["behind"] == 500


def test_a_live_batch_does_not_wait_to_be_full():
    with host(Burst(3), batch_size=64) as sources:
        assert take_until(sources, lambda found: len(found.frame) == 3).frame == [0, 1, 2]


class Scripted(Source):
    """Each opening plays the next list. A number is a frame of that grey, text an outage, an event a wait."""

    name, live = "scripted", True

    def __init__(self, *openings, patience=None):
        self.openings, self.patience = list(openings), patience

    def frames(self, reading):
        for step in self.openings.pop(0):
            if isinstance(step, str):
                reading.lost(step)
            elif callable(step):
                step()
            else:
                yield Frame(np.full((8, 8, 3), step, np.uint8), time.time())


def test_no_batch_spans_a_gap_and_numbers_go_on_from_the_start():
    found = read(Scripted([1, 2, "Gone.", "Gone.", partial(time.sleep, 0.02), 3, 4]), start=Position(50))
    batches = [batch for batch in found.batches if batch.rows]
    assert (
        found.frame == [50, 51, 52, 53] and found.position.frame == 54 and found.warnings.count("Gone") == 1
    )
    assert [batch.rows[0].frame for batch in batches if batch.gap] == [52]


def test_a_gap_is_reported_even_if_the_frame_after_it_is_dropped():
    with host(
        Scripted([(go := threading.Event()).wait, "Gone.", *range(20), (done := threading.Event()).set])
    ) as sources:
        sources.take("s")
        go.set()
        done.wait(30)
        batch, _ = sources.take("s")
    assert batch.gap >= 0.2 and batch.rows[0].frame == batch.dropped["behind"] == 16


def test_a_read_that_never_returns_is_given_up_and_what_it_finds_later_is_discarded():
    stuck = threading.Event()
    source = Scripted([1, stuck.wait, 99], [2, stuck.set, partial(time.sleep, 0.05), 3], patience=0.2)
    found = read(source)
    assert found.images[:, 0, 0, 0].tolist() == [1, 2, 3] and "has sent nothing" in found.warnings
    assert max(batch.gap or 0 for batch in found.batches) > 0.2


def test_stuck_readers_do_not_pile_up(monkeypatch):
    monkeypatch.setattr("stream_sources.host.POLL_SECONDS", 0.01)
    stuck = threading.Event()
    with host(source := Scripted(*[[1, stuck.wait]] * 50, patience=0), batch_size=1) as sources:
        found = take_until(sources, lambda found: len(found.batches) > 30)
        assert len(source.openings) == 50 - MOST_READERS and not found.batches[-1].connected
        stuck.set()
        take_until(sources, lambda found: found.frame)


def test_a_rate_limit_leaves_frames_unconverted_and_forgives_jitter(monkeypatch):
    clock, fetched = SimpleNamespace(now=0.0), []
    monkeypatch.setattr("stream_sources.live.time", SimpleNamespace(monotonic=lambda: clock.now))

    def kept(rate, fps):
        feed_ = LiveFeed(Scripted([]), feed(batch_size=500, fps=fps), None)
        feed_._started, fetched[:] = True, []
        for number, jitter in enumerate(np.random.default_rng(0).uniform(0, 0.4, 500)):
            clock.now = 10 + (number + jitter) / rate
            feed_.offer(Frame(Fleeting(lambda: fetched.append(1) or pictures(1)[0])), None)
        feed_.stop()
        batch, _ = feed_.take(0)
        assert len(fetched) == len(batch.rows) == 500 - batch.dropped["rate_limit"]
        return len(fetched)

    assert kept(rate=25, fps=5) in (100, 101) and kept(rate=5, fps=5) == 500


@contextmanager
def http_server(handler, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*tls)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_http_camera():
    jpeg = cv2.imencode(".jpg", np.full((32, 32, 3), (0, 0, 255), np.uint8))[1].tobytes()

    class MotionJpeg(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
            for _ in range(100):
                try:
                    self.wfile.write(head + jpeg + b"\r\n")
                except OSError:
                    return
                time.sleep(0.01)

    with http_server(MotionJpeg) as address:
        found = read(f"{address}/video", max_frames=10)
    assert len(found.frame) == 10
    np.testing.assert_allclose(found.images[-1, 4, 4], (255, 0, 0), atol=5)


def test_a_video_file_over_http_is_a_recording(tmp_path):
    write_video(tmp_path / "clip.avi")
    with http_server(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as address:
        found = read(f"{address}/clip.avi?token=abc")
    assert found.frame == list(range(20)) and found.path[0] == f"{address}/clip.avi"


@settings(max_examples=200, derandomize=True, database=None)
@given(password=st.text("xyz@:/#?&%!; ", min_size=1, max_size=12))
@pytest.mark.parametrize("form", ["rtsp://admin:{}@cam:554/main", "rtsp://cam:554/main?user=a&password={}"])
def test_no_password_is_ever_shown(form, password):
    assert Address.parse(form.format(password)).shown == "rtsp://cam:554/main"


@settings(max_examples=300, derandomize=True, database=None)
@given(password=st.text(string.punctuation + "a1é ", min_size=1, max_size=8))
def test_a_password_reaches_the_camera_whether_it_is_raw_or_escaped(password):
    for typed in (password, quote(password, safe="")):
        address = Address.parse(f"rtsp://admin:{typed}@cam:554/main?channel=2")
        sent = [urlsplit(meaning.escaped) for meaning in address.meanings]
        assert password in [unquote(url.password) for url in sent] and address.shown == "rtsp://cam:554/main"
        assert {(url.hostname, url.path, url.query) for url in sent} == {("cam", "/main", "channel=2")}


class Snapshots(BaseHTTPRequestHandler):
    """One picture a request at /still, text at /page, and a login of me:p@s:s."""

    def do_GET(self):
        body = {"/still": cv2.imencode(".jpg", pictures(1)[0])[1].tobytes(), "/page": b"Hello"}.get(self.path)
        known = self.headers["Authorization"] == "Basic " + base64.b64encode(b"me:p@s:s").decode()
        self.send_response(401 if not known else 200 if body else 404)
        self.send_header("WWW-Authenticate", 'Basic realm="camera"')
        self.end_headers()
        self.wfile.write(body if known and body else b"")


def test_a_snapshot_address_is_polled_and_that_is_no_outage():
    with http_server(Snapshots) as address:
        found = read(address.replace("//", "//me:p@s:s@") + "/still", max_frames=3)
    assert found.frame == [0, 1, 2] and not found.warnings


@needs("openssl")
def test_a_cameras_own_certificate_is_refused_until_it_is_trusted(tmp_path, monkeypatch):
    with http_server(Snapshots, files := certificate(tmp_path)) as address:
        url = address.replace("http://", "https://me:p@s:s@") + "/still"
        with host(url) as sources:
            assert take_until(sources, lambda found: found.warnings or found.frame).warnings.startswith(
                "Untrusted"
            )
        monkeypatch.setenv("SSL_CERT_FILE", str(files[0]))
        assert read(url, max_frames=1).frame == [0]


def test_http_faults_are_told_apart():
    with http_server(Snapshots) as address:
        for form, verdict in [
            ("http://{}/still", "Wrong password: .* wants a login"),
            ("http://me:other@{}/still", "Wrong password: .* refuses"),
            (
                "http://me:p@s:s@{}/absent?key=hidden",
                "No such path: nothing is streamed at http://[^?@]* Check",
            ),
            ("http://me:p@s:s@{}/page", "Undecodable"),
            ("https://{}/still", "Unreachable: .* does not speak https"),
            ("rtsp://{}/still", "Unreachable: .* does not speak rtsp"),
        ]:
            assert re.match(verdict, diagnose(Address.parse(form.format(address.removeprefix("http://"))), 5))
