"""Standard error, where everything but results goes, and the signals that stop a command."""

import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def report(message: str, style: str | None = None) -> None:
    console.print(message, style=style, soft_wrap=True)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        report(record.getMessage(), "yellow")


@contextmanager
def results_only() -> Iterator[TextIO]:
    """Give the real standard output, and send what Ray or a user's model prints to standard error."""
    results, logger, handler = sys.stdout, logging.getLogger("stream_engine"), _Warnings()
    logger.addHandler(handler)
    try:
        with redirect_stdout(sys.stderr):
            yield results
    finally:
        logger.removeHandler(handler)


@contextmanager
def stop_on_signal(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on Ctrl-C or SIGTERM. A second one interrupts, and still cleans up."""
    numbers = (signal.SIGINT, signal.SIGTERM)

    def handle(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
        stop()

    before = [signal.signal(number, handle) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
