"""Files and servers for tests to read from, and a way to read them. Needs no torch."""

import shutil
import socket
import subprocess
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

import cv2
import numpy as np
import pytest

from stream_sources import open_source
from stream_sources.feed import FeedOptions
from stream_sources.host import SourceHost
from stream_sources.images import Fit
from stream_sources.labels import Classes


def needs(*programs):
    absent = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(absent), reason=f"not installed: {', '.join(absent)}")


def pictures(count, size=(8, 8), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *size, 3), np.uint8)


def png(image):
    return cv2.imencode(".png", image[..., ::-1])[1].tobytes()


def write_video(path, count=20, size=(32, 48), rate=10):
    """Frame i is grey level 10 * i, but for a red band on the left."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), rate, size[::-1])
    for index in range(count):
        frame = np.full((*size, 3), 10 * index % 256, np.uint8)
        frame[:, : size[1] // 6] = (0, 0, 255)
        writer.write(frame)
    writer.release()
    return path


def host(source, size=(8, 8), names=("cat", "dog"), batch_size=4, max_frames=None, columns=None):
    options = FeedOptions(Fit(size), Classes(names), batch_size, max_frames)
    return closing(SourceHost({"s": (open_source(source, columns), options)}))


@dataclass
class Read:
    batches: list
    images: np.ndarray

    def __getattr__(self, column):
        return [getattr(row, column) for batch in self.batches for row in batch.rows]

    @property
    def warnings(self):
        return " ".join(warning for batch in self.batches for warning in batch.warnings)

    @property
    def error(self):
        return self.batches[-1].error

    def dropped(self, reason):
        return sum(batch.dropped[reason] for batch in self.batches)


def take_until(sources, done, pause=0.0, seconds=60):
    taken, deadline = [], time.monotonic() + seconds
    while True:
        taken.append(sources.take("s"))
        result = Read([batch for batch, _ in taken], np.concatenate([pixels for _, pixels in taken]))
        if taken[-1][0].last or done(result):
            return result
        assert time.monotonic() < deadline, result.warnings
        time.sleep(pause)


def read(source, **options):
    with host(source, **options) as sources:
        return take_until(sources, lambda _: False)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=90):
    """The condition's first true value. An OSError counts as not yet."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except OSError:
            pass
        time.sleep(0.1)
    raise AssertionError(f"still not true after {seconds} s")


@contextmanager
def process(*command, **options):
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([str(word) for word in command], **quiet | options) as started:
        try:
            yield started
        finally:
            started.kill()


@contextmanager
def rtsp_camera(folder, port):
    """A real RTSP server on loopback with a looping H.264 clip at /line, for viewer:s3cret."""
    (folder / "mediamtx.yml").write_text(f"""
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
rtmp: false
hls: false
webrtc: false
srt: false
authInternalUsers:
- {{user: any, permissions: [{{action: publish}}]}}
- {{user: viewer, pass: s3cret, permissions: [{{action: read}}]}}
paths:
  all_others:
""")
    picture = ("-re", "-f", "lavfi", "-i", "testsrc=size=160x90:rate=25")
    codec = (
        "-c:v",
        "libx264",
        "-preset",
        "ultrafast",
        "-tune",
        "zerolatency",
        "-g",
        "10",
        "-pix_fmt",
        "yuv420p",
    )
    with process("mediamtx", "mediamtx.yml", cwd=folder):
        wait_for(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
        with process(
            "ffmpeg",
            *picture,
            *codec,
            "-f",
            "rtsp",
            "-rtsp_transport",
            "tcp",
            f"rtsp://127.0.0.1:{port}/line",
        ):
            yield f"rtsp://viewer:s3cret@127.0.0.1:{port}/line"
