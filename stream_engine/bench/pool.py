"""Handing runs to workers. The one here is a thread; `ray_pool` has the actors."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from stream_engine.bench.plan import Plan, Run
from stream_engine.bench.trial import Outcome, Trials
from stream_engine.errors import one_line
from stream_sources.shifts.library import Library

Worker = Callable[[Run, list[int], int], Future[Outcome]]

_PROGRESS_SECONDS = 0.5


@dataclass(frozen=True)
class Pool:
    workers: Sequence[Worker]
    progress: Callable[[], dict[str, int]]
    description: str
    deaths: tuple[type[Exception], ...] = ()
    """Errors that are the worker's and not the run's. Runs start afresh, so one more try is safe."""


def execute(
    plan: Plan, runs: list[Run], pool: Pool, show: Callable[[dict[Run, int]], None]
) -> Iterator[tuple[Run, Outcome | str]]:
    """Each run as it ends, with its outcome or why it failed. `show` gets the frames done by the rest."""
    waiting = sorted(runs, key=lambda run: len(plan.streams[run.stream].order))  # the longest start first
    idle, busy = list(pool.workers), dict[Future[Outcome], tuple[Run, Worker]]()
    retried: set[Run] = set()
    while waiting or busy:
        while waiting and idle:
            run, worker = waiting.pop(), idle.pop()
            order = plan.streams[run.stream].order
            busy[worker(run, np.flatnonzero(order.reset).tolist(), len(order))] = run, worker
        for future in wait(busy, _PROGRESS_SECONDS, FIRST_COMPLETED).done:
            run, worker = busy.pop(future)
            idle.append(worker)
            if isinstance(error := future.exception(), pool.deaths) and run not in retried:
                retried.add(run)
                waiting.append(run)
            else:
                yield run, one_line(error) if error else future.result()
        reached = pool.progress()
        show({run: reached.get(run.key, 0) for run, _ in busy.values()})


@contextmanager
def local_pool(plan: Plan) -> Iterator[Pool]:
    library, stopped = Library(plan.streams, os.cpu_count() or 1), threading.Event()

    def fetch(run: Run, start: int, stop: int) -> Any:
        if stopped.is_set():
            raise InterruptedError
        return library.fetch(run.key, run.stream, start, stop)

    trials = Trials(plan.model, plan.settings.device, plan.batch_size, plan.settings.clock, fetch)
    with ThreadPoolExecutor(1, "bench") as thread:
        try:
            yield Pool(
                [lambda *task: thread.submit(trials.run, *task)],
                library.progress,
                f"one process, on {trials.describe()}",
            )
        finally:
            stopped.set()
