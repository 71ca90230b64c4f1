"""What goes wrong with cameras in the field, against a real RTSP server on loopback."""

import base64
import hashlib
import pickle
import signal
import socket
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from media import feed, free_port, h264_clip, host, needs, process, publish, rtsp_server, take_until, wait_for
from stream_sources import Region, open_source
from stream_sources.host import SourceHost
from stream_sources.readers import camera
from stream_sources.readers.diagnosis import diagnose
from stream_sources.readers.urls import Address

pytestmark = needs("mediamtx", "ffmpeg")
# The server cannot take a colon in a password; the HTTP camera's has one.
USERS = {"viewer": "s3cret", "marks": "s3cret@#/?%&+ =;", "percent": "s3cret%41"}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return h264_clip(tmp_path_factory.mktemp("rtsp") / "clip.mp4", key_every=5)


@contextmanager
def serving(clip, port, users=None, login="basic"):
    with rtsp_server(clip.parent, port, users, login) as server, publish(clip, port):
        address = Address.parse(f"rtsp://viewer:s3cret@127.0.0.1:{port}/line")
        wait_for(lambda: "No such path" not in diagnose(address, 5))
        yield server


@pytest.fixture(scope="module")
def port(clip):
    # The server's settings take most punctuation only as a hash.
    hashed = {
        user: "sha256:" + base64.b64encode(hashlib.sha256(password.encode()).digest()).decode()
        for user, password in USERS.items()
    }
    with serving(clip, port := free_port(), hashed):
        yield port


def at(port, login="viewer:s3cret", path="line", timeout=10):
    return camera.Camera(Address.parse(f"rtsp://{login}@127.0.0.1:{port}/{path}"), timeout, longest_retry=0.3)


def frames(count):
    return lambda found: len(found.frame) >= count


def connections(port):
    return [c for c in psutil.Process().net_connections("tcp") if c.raddr and c.raddr.port == port]


def test_absent_and_silent_cameras_hold_up_neither_the_others_nor_stopping(port):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        cameras = {
            "silent": at(silent.getsockname()[1], timeout=600),
            "absent": at(free_port()),
            "s": at(port),
        }
        with closing(
            SourceHost({name: (source, feed(batch_size=64)) for name, source in cameras.items()})
        ) as sources:
            assert not sources.take("silent")[0].connected
            absent = take_until(sources, lambda found: found.warnings, stream="absent")
            working = take_until(sources, frames(25))
            assert sources.take("silent", stop=True)[0].last
    assert "Unreachable" in absent.warnings and "refused" in absent.warnings
    assert working.frame[:25] == list(range(25)) and not working.warnings and working.batches[-1].connected
    assert working.images.std() > 30 and abs(working.time[-1] - time.time()) < 60


def test_a_camera_joins_late_and_its_outage_is_reported_as_a_gap(clip):
    with host(at(port := free_port())) as sources:
        absent = take_until(sources, lambda found: found.warnings)
        with serving(clip, port):
            before = take_until(sources, frames(5))
        lost = take_until(sources, lambda found: "Unreachable" in found.warnings)
        with serving(clip, port):
            after = take_until(sources, frames(5))
    assert not absent.frame and "was lost" in lost.warnings and not lost.batches[-1].connected
    (gap,) = [batch.gap for batch in after.batches if batch.gap]
    assert gap == pytest.approx(after.time[0] - (before.time + lost.time)[-1], abs=0.5)
    assert "is back" in after.warnings and after.frame[0] > before.frame[-1] and after.batches[-1].connected


def test_a_stalled_server_is_noticed_and_gives_no_stale_frames(tmp_path):
    # With B-frames the decoder holds pictures back, and hands them over when a read times out.
    clip = h264_clip(tmp_path / "held.mp4", key_every=10, flags="-bf 2")
    with serving(clip, port := free_port()) as server, host(at(port, timeout=2)) as sources:
        take_until(sources, frames(5))
        first = {link.laddr for link in connections(port)}
        server.send_signal(signal.SIGSTOP)
        frozen = time.time()
        stalled = take_until(sources, lambda found: "does not answer" in found.warnings)
        server.send_signal(signal.SIGCONT)
        after = take_until(sources, frames(5))
        assert first.isdisjoint(link.laddr for link in connections(port))
    assert "has sent nothing for 2 s" in stalled.warnings and all(
        when < frozen + 1.8 for when in stalled.time
    )
    assert max(batch.gap or 0 for batch in after.batches) > 2


def attempts(source, count):
    """The pauses between that many attempts, which are not really waited for."""
    pauses = []
    stopped = SimpleNamespace(is_set=lambda: len(pauses) >= count, wait=pauses.append)
    assert not list(source.frames(SimpleNamespace(stopped=stopped, lost=lambda _: None)))
    return pauses


def test_a_long_outage_is_retried_for_ever_without_a_busy_loop():
    pauses = attempts(open_source(f"rtsp://127.0.0.1:{free_port()}/line"), 200)
    assert pauses[0] < 0.3 and all(3.5 < pause <= 5 for pause in pauses[5:]) and sum(pauses) > 600


@pytest.mark.parametrize("fault", ["no server", "no path"])
def test_memory_threads_and_handles_stay_flat_over_many_attempts(port, fault):
    own, source = psutil.Process(), at(free_port()) if fault == "no server" else at(port, path="absent")
    attempts(source, 30)
    threads, handles, memory = own.num_threads(), own.num_fds(), own.memory_info().rss
    attempts(source, 300)
    assert (
        own.num_threads() <= threads
        and own.num_fds() <= handles
        and own.memory_info().rss < memory + (3 << 20)
    )


def test_a_slow_model_gets_the_newest_frames_and_every_frame_is_counted(port):
    with host(at(port), batch_size=2, fps=15) as sources:
        found = take_until(sources, lambda found: found.dropped("behind") >= 10, pause=0.4)
        last, _ = sources.take("s", stop=True)
    assert all(batch.position.frame - batch.rows[0].frame <= 8 for batch in found.batches if batch.rows)
    counted = sum(len(batch.rows) + batch.dropped.total() for batch in (*found.batches, last))
    assert last.last and counted == last.position.frame and found.dropped("rate_limit")


def test_regions_of_one_camera_share_a_connection_and_fail_alone(port):
    regions = {"s": None, "left": "0,0,0.5,1", "right": "80,0,80,90", "outside": "100,0,80,90"}
    streams = {
        name: (at(port), feed((90, 80 if text else 160), batch_size=64, region=text and Region.parse(text)))
        for name, text in regions.items()
    }
    with closing(SourceHost(streams)) as sources:
        failed = [sources.take(name)[0] for name in regions][-1]
        found = {name: take_until(sources, frames(25), stream=name) for name in regions if name != "outside"}
        (link,) = connections(port)
        assert "which is 160x90" in (failed.error or sources.take("outside")[0].error)
        sources.add("left", *streams["left"])
        sources.remove("s")
        sources.remove("right")
        take_until(sources, frames(1), stream="left")
        assert connections(port) == [link]
    wait_for(lambda: not connections(port))
    pictures = [dict(zip(each.time, each.images, strict=True)) for each in found.values()]
    whole, left, right = (each[min(set.intersection(*map(set, pictures)))] for each in pictures)
    assert np.array_equal(np.hstack([left, right]), whole)


@pytest.mark.parametrize("user", ["marks", "percent"])
def test_a_password_with_punctuation_connects_and_shows_nowhere(port, user, capfd):
    with host(source := open_source(f"rtsp://{user}:{USERS[user]}@127.0.0.1:{port}/line")) as sources:
        found = take_until(sources, frames(1))
    assert not found.warnings and source.identity == f"rtsp://127.0.0.1:{port}/line"
    assert b"s3cret" not in pickle.dumps(
        [found.batches, source.name, repr(source.address), capfd.readouterr()]
    )


def test_faults_are_told_apart_in_a_running_cameras_warning(port, clip, capfd):
    sound = ("-re", "-f", "lavfi", "-i", "sine", "-c:a", "pcm_mulaw", "-ar", "8000")
    with (
        serving(clip, digest := free_port(), login="digest"),
        process("ffmpeg", *sound, "-f", "rtsp", "-rtsp_transport", "tcp", f"rtsp://127.0.0.1:{digest}/sound"),
    ):
        wait_for(lambda: "No such path" not in diagnose(at(digest, path="sound").address, 5))
        cameras = {
            "Wrong password": at(port, "viewer:s3cret2"),
            "Wrong password:": at(digest, "viewer:s3cret2"),
            "No such path": at(port, path="absent?key=s3cret"),
            "No such path:": at(digest, path="absent"),
            "Undecodable": at(digest, path="sound"),
        }
        with closing(SourceHost({name: (source, feed()) for name, source in cameras.items()})) as sources:
            early = {name: " ".join(sources.take(name)[0].warnings) for name in cameras}
            for name in cameras:
                said = early[name] or take_until(sources, lambda found: found.warnings, stream=name).warnings
                assert said.startswith(name) and "s3cret" not in said
    assert "s3cret" not in str(capfd.readouterr())
