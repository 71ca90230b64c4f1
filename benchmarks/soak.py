"""Many RTSP cameras with outages throughout: frames answered, their age, and what the engine holds on to.

PYTHONPATH=tests python benchmarks/soak.py DATA [--minutes 30] [--cameras 20] [--kill-actors]
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from commands import COMMAND, actors, scrape
from media import ffmpeg, free_port, process, publish, rtsp_server, wait_for
from stream_engine.state.store import Store

RATE = 5
CAMERA_OUTAGE_EVERY, SERVER_OUTAGE_EVERY = 15, 240  # seconds


class Cameras:
    """A server and its publishers, of which some are always being stalled or switched off."""

    def __init__(self, stack: ExitStack, folder: Path, clips: list[Path], count: int) -> None:
        self.port, self._stack, self._folder, self._clips = free_port(), stack, folder, clips
        self._server = stack.enter_context(rtsp_server(folder, self.port))
        self._publishers = [self._publish(number) for number in range(count)]
        self._back_at, self._rng, self.outages = dict[int | None, float](), random.Random(0), Counter[str]()

    def disturb(self, number: int | None) -> None:
        """A camera, or for None the server."""
        if number not in self._back_at:
            how = self._rng.choice([signal.SIGKILL, signal.SIGSTOP])
            (self._server if number is None else self._publishers[number]).send_signal(how)
            self._back_at[number] = time.monotonic() + self._rng.uniform(5, 20 if number is None else 60)
            self.outages[
                f"{'server' if number is None else 'camera'} {'off' if how == signal.SIGKILL else 'stalled'}"
            ] += 1

    def mend(self) -> None:
        for number in [number for number, due in self._back_at.items() if due < time.monotonic()]:
            del self._back_at[number]
            (victim := self._server if number is None else self._publishers[number]).kill()
            victim.wait()
            if number is None:
                self._server = self._stack.enter_context(rtsp_server(self._folder, self.port))
        for number, publisher in enumerate(self._publishers):
            if publisher.poll() is not None and not self._back_at.keys() & {number, None}:
                self._publishers[number] = self._publish(number)

    def sending(self) -> int:
        return 0 if None in self._back_at else len(self._publishers) - len(self._back_at)

    def switch_off(self) -> None:
        self._server.kill()

    def _publish(self, number: int):
        return self._stack.enter_context(
            publish(self._clips[number % len(self._clips)], self.port, f"c{number}")
        )


def holdings(engine: psutil.Process, folder: Path) -> list[float]:
    """MiB of memory, threads, open files, and MiB on disk: of the engine and all of its Ray."""
    totals = [0.0] * 4
    for each in [engine, *engine.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            for index, value in enumerate(
                [each.memory_full_info().pss / 2**20, each.num_threads(), each.num_fds()]
            ):
                totals[index] += value
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            totals[3] += path.lstat().st_size / 2**20
    return totals


def total(samples: dict, name: str, *labels: str) -> float:
    return sum(value for key, value in samples.items() if key[: 1 + len(labels)] == (name, *labels))


def time_recovery(engine: psutil.Process, port: int) -> None:
    """Seconds from an actor's death until every stream has answered a new frame."""
    for kind in ("SourceActor", "AdapterActor") * 3:
        time.sleep(10)
        actors(kind, engine)[0].kill()
        killed = time.time()

        def oldest(killed: float = killed) -> bool:
            times = [
                value for key, value in scrape(port)[1].items() if key[0] == "last_frame_timestamp_seconds"
            ]
            return min(times) > killed + 1

        wait_for(oldest)
        print(f"{kind} killed: all streams answer again after {time.time() - killed:.1f} s", flush=True)


def soak(engine: psutil.Process, port: int, cameras: Cameras, args: argparse.Namespace, kept: Path) -> None:
    rng, began, rows, counted, sent = random.Random(1), time.monotonic(), Counter[str](), set[str](), 0

    def count_rows(pattern: str) -> None:
        for part in (path for path in kept.glob(pattern) if path.name not in counted):
            counted.add(part.name)
            rows.update(pq.read_table(part, columns=["stream"])["stream"].to_pylist())

    print("minute  memory MiB  threads  files  disk MiB   answered")
    before = total(scrape(port)[1], "frames_total")
    for second in range(1, round(60 * args.minutes) + 1):
        time.sleep(max(0, began + second - time.monotonic()))
        sent += RATE * cameras.sending()
        if second % CAMERA_OUTAGE_EVERY == 0:
            cameras.disturb(rng.randrange(args.cameras))
        if second % SERVER_OUTAGE_EVERY == SERVER_OUTAGE_EVERY // 2:
            cameras.disturb(None)
        cameras.mend()
        if second % 60 == 0:
            count_rows("rows.*.parquet")
            memory, threads, files, disk = holdings(engine, kept)
            answered = total(scrape(port)[1], "frames_total")
            print(
                f"{second // 60:6}{memory:12.0f}{threads:9.0f}{files:7.0f}{disk:10.1f}{answered:11,.0f}",
                flush=True,
            )
    cameras.switch_off()
    wait_for(lambda: total(scrape(port)[1], "up") == 0)
    time.sleep(5)
    samples = scrape(port)[1]
    engine.terminate()
    status = engine.wait(120)
    count_rows("rows*.parquet")
    numbered = sum(record.delivered.frame for record in Store(kept / "state").latest(print).streams.values())
    answered, dropped = total(samples, "frames_total"), total(samples, "frames_dropped_total")
    batches = total(samples, "latency_seconds_count")
    print(f"Outages: {dict(cameras.outages)}; gaps reported: {total(samples, 'events_total', 'gap'):.0f}")
    print(f"Arrived {numbered:,} = answered {answered:,.0f} + dropped {dropped:,.0f}; {rows.total():,} rows")
    print(f"Answered: {answered / numbered:.2%} of those, {(answered - before) / sent:.2%} of those sent")
    for bound in ("0.25", "0.5", "1.0", "2.0"):
        share = total(samples, "latency_seconds_bucket", bound) / batches
        print(f"Batches whose oldest frame was answered within {bound} s: {share:.3%}")
    if numbered != answered + dropped or rows.total() != answered or status:
        raise SystemExit("The count does not balance.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with videos/ and models/")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--cameras", type=int, default=20)
    parser.add_argument("--kill-actors", action="store_true", help="time the recovery of actors instead")
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        clips = []
        for video in sorted(args.data.glob("videos/*.mp4")):
            clips.append(folder / video.name)
            ffmpeg(
                "-i",
                video,
                "-an",
                "-vf",
                f"fps={RATE},scale=640:360",
                "-c:v",
                "libx264",
                "-bf",
                "0",
                "-g",
                "10",
                clips[-1],
            )
        cameras, port = Cameras(stack, folder, clips, args.cameras), free_port()
        (kept := folder / "kept").mkdir()
        sources = [f"c{n}=rtsp://viewer:s3cret@127.0.0.1:{cameras.port}/c{n}" for n in range(args.cameras)]
        model = ["--model", "cifar-resnet20", "--weights", args.data / "models/cifar10-resnet20.safetensors"]
        storage = [
            "--state",
            kept / "state",
            "-o",
            kept / "rows.parquet",
            "--rotate",
            "1min",
            "--keep-parts",
            3,
        ]
        command = [COMMAND, "run", *sources, *model, *storage, "--metrics-port", port]
        engine = psutil.Process(
            stack.enter_context(process(*command, env=os.environ | {"RAY_TMPDIR": str(kept)})).pid
        )
        wait_for(lambda: total(scrape(port)[1], "up") == args.cameras)
        if args.kill_actors:
            time_recovery(engine, port)
            engine.terminate()
            engine.wait(120)
        else:
            soak(engine, port, cameras, args, kept)


if __name__ == "__main__":
    main()
