"""Files and servers for tests to read from, and a way to read them. Needs no torch."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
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


def fill(folder, names, seed=0):
    images = pictures(len(names), seed=seed)
    for name, image in zip(names, images, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(png(image))
    return images


def save_table(table, path, container):
    """In parts of three rows, as "parquet", or as an IPC "file" or "stream"."""
    if container == "parquet":
        pq.write_table(table, path, row_group_size=3)
    else:
        with (pa.ipc.new_file if container == "file" else pa.ipc.new_stream)(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=3)
    return path


def write_video(path, count=20, size=(32, 48), rate=10):
    """Frame i is grey level 10 * i, but for a red band on the left."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), rate, size[::-1])
    for index in range(count):
        frame = np.full((*size, 3), 10 * index % 256, np.uint8)
        frame[:, : size[1] // 6] = (0, 0, 255)
        writer.write(frame)
    writer.release()
    return path


def feed(size=(8, 8), names=("cat", "dog"), batch_size=4, **options):
    return FeedOptions(Fit(size), Classes(names), batch_size, **options)


def host(source, columns=None, labels=None, **options):
    return closing(SourceHost({"s": (open_source(source, columns, labels=labels), feed(**options))}))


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

    @property
    def position(self):
        return self.batches[-1].position

    def dropped(self, reason):
        return sum(batch.dropped[reason] for batch in self.batches)


def take_until(sources, done, pause=0.0, seconds=60, stream="s"):
    taken, deadline = [], time.monotonic() + seconds
    while True:
        taken.append(sources.take(stream))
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


def certificate(folder):
    """A self-signed certificate for 127.0.0.1, and its key."""
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out ca"
    names = "-subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), *names.split()], cwd=folder, check=True, capture_output=True)
    return folder / "ca", folder / "key"


def ffmpeg(*arguments):
    subprocess.run(
        ["ffmpeg", "-v", "error", "-y", *map(str, arguments)], check=True, stdin=subprocess.DEVNULL
    )


def h264_clip(path, size="160x90", rate=25, seconds=4, key_every=10, flags=""):
    codec = f"-c:v libx264 -preset ultrafast -g {key_every} -pix_fmt yuv420p {flags}".split()
    ffmpeg("-f", "lavfi", "-i", f"testsrc=size={size}:rate={rate}:duration={seconds}", *codec, path)
    return path


@contextmanager
def rtsp_server(folder, port, users=None, login="basic"):
    """A real RTSP server on loopback. Anyone may publish, and the users may read. Gives its process."""
    readers = [
        {"user": user, "pass": password, "permissions": [{"action": "read"}]}
        for user, password in (users or {"viewer": "s3cret"}).items()
    ]
    settings = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "rtspAuthMethods": [login],
        "authInternalUsers": [{"user": "any", "permissions": [{"action": "publish"}]}, *readers],
        "paths": {"all_others": {}},
    }
    (folder / f"{port}.yml").write_text(json.dumps(settings))
    with process("mediamtx", f"{port}.yml", cwd=folder) as server:
        wait_for(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
        yield server


def publish(clip, port, path="line"):
    """Loop a clip to the server, as a camera would send it."""
    target = ("-f", "rtsp", "-rtsp_transport", "tcp", f"rtsp://127.0.0.1:{port}/{path}")
    return process("ffmpeg", "-re", "-stream_loop", "-1", "-i", clip, "-c", "copy", *target)


@contextmanager
def rtsp_camera(folder, port):
    """A server with a looping H.264 clip at /line, for viewer:s3cret."""
    with rtsp_server(folder, port), publish(h264_clip(folder / "line.mp4"), port):
        yield f"rtsp://viewer:s3cret@127.0.0.1:{port}/line"
