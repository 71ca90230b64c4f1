"""Live sources, against real servers on loopback."""

import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from media import free_port, host, needs, pictures, read, rtsp_camera, take_until, write_video
from stream_sources import Frame, Source, open_source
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


@needs("mediamtx", "ffmpeg")
def test_rtsp_joins_late_survives_an_outage_and_hides_its_password(tmp_path, capfd):
    port = free_port()
    url = f"rtsp://viewer:s3cret@127.0.0.1:{port}/line"
    with host(url) as sources:
        absent = take_until(sources, lambda found: "Unreachable" in found.warnings)
        with rtsp_camera(tmp_path, port):
            before = take_until(sources, lambda found: len(found.frame) >= 10)
        lost = take_until(sources, lambda found: "was lost" in found.warnings)
        with rtsp_camera(tmp_path, port):
            after = take_until(sources, lambda found: "is back" in found.warnings and len(found.frame) >= 10)
    assert not absent.frame and after.frame[0] > before.frame[-1] and before.images.std() > 30
    assert abs(after.time[-1] - time.time()) < 60
    said = [found.warnings for found in (absent, before, lost, after)]
    assert "s3cret" not in str([said, open_source(url).name, capfd.readouterr(), after.path])


@contextmanager
def http_server(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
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
