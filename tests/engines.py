"""Engines for tests to steer, kill and resume."""

import csv
import json
import multiprocessing
import os
import queue
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import requests

import stream_engine as se
from commands import in_order, rows_of, scrape
from media import wait_for
from stream_engine.runtime.engine import Engine
from stream_engine.runtime.job import plain_job
from stream_engine.settings import RunSettings
from stream_sources import Frame, Source
from support import PLAIN, tiny_net

TINY = {"size": 8, "ray": False, "class_names": list("abcde"), **PLAIN}


class Tap(Source):
    """An endless source that gives exactly the frames that are put in, each group as one batch."""

    name, portable, endless, seekable = "tap", False, True, False

    def __init__(self):
        self.waiting = queue.SimpleQueue()

    def put(self, images, labels=None):
        for index, image in enumerate(images):
            self.waiting.put(Frame(image, label=labels and labels[index], flush=index == len(images) - 1))

    def frames(self, reading):
        while not reading.stopped.is_set():
            try:
                yield self.waiting.get(timeout=0.05)
            except queue.Empty:
                continue


class Running:
    """An engine in a thread of this process, with its rows so far."""

    def __init__(self, engine):
        self.engine, self.batches, self.url = engine, [], engine.address
        self.port = self.url and int(self.url.rpartition(":")[2])

    def rows(self, stream=None):
        return [row for row in rows_of(list(self.batches)) if stream in (None, row["stream"])]

    def feed(self, stream, images, labels=None):
        """Put frames into a stream's tap, wait until they are learned from, and give their rows."""
        lane, before = self.engine.lanes[stream], len(self.rows(stream))
        lane.stream.source.put(images, labels)
        wait_for(lambda: len(self.rows(stream)) == before + len(images))
        self.engine.submit(lambda: lane.ask("condition")).result().result()
        return self.rows(stream)[before:]

    def get(self, path, status=200, **query):
        answer = requests.get(f"{self.url}/{path}", query, timeout=60)
        assert answer.status_code == status, answer.text
        return answer

    def post(self, path, status=200, **body):
        answer = requests.post(f"{self.url}/api/{path}", json=body, timeout=60)
        assert answer.status_code == status, answer.text
        return answer.json()

    def metrics(self):
        return scrape(self.port)[1]


@contextmanager
def running(sources, options=None, **settings):
    settings = RunSettings(**TINY | {"model": tiny_net(), "metrics_port": 0} | settings)
    failures = []
    with Engine(plain_job(list(sources.items()), settings, options or {})) as engine:
        run = Running(engine)

        def drive():
            try:
                for batch in engine.batches():
                    run.batches.append(batch)
            except Exception as error:
                failures.append(error)

        (thread := threading.Thread(target=drive)).start()
        try:
            yield run
        finally:
            engine.stopping = True
            thread.join()
    if failures:
        raise failures[0]


def _slow_run(folder, sources, keywords):
    os.chdir(folder)
    for _ in se.run(*sources, **keywords):
        time.sleep(0.02)


@contextmanager
def mortal(*sources, **keywords):
    """`se.run` in a process that gets SIGKILL when the block ends. It is forked, to spare importing torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["stream_engine.api", "torch._dynamo"])
    (child := context.Process(target=_slow_run, args=(Path.cwd(), sources, keywords))).start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


def read_output(path):
    """The rows of all of an output's parts, each stream's in their order."""
    path, rows = Path(path), []
    for part in sorted(path.parent.glob(f"{path.stem}*{path.suffix}")):
        if part.suffix == ".jsonl":
            rows += map(json.loads, part.read_text().splitlines())
        elif part.suffix == ".csv":
            with part.open(newline="") as file:
                rows += csv.DictReader(file)
        else:
            rows += (
                pq.read_table(part) if part.suffix == ".parquet" else pa.ipc.open_file(part).read_all()
            ).to_pylist()
    return in_order(rows)
