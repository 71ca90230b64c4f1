"""Futures made from other futures."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from stream_engine.errors import RunError


def settle(future: Future[Any], outcome: object) -> None:
    if isinstance(outcome, BaseException):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


def derived[T](whole: Future[T], part: Callable[[T], object]) -> Future[Any]:
    """It fails if `whole` does, or if its part is an exception."""
    future = Future[Any]()

    def follow(_: object) -> None:
        error = RunError("The engine has stopped.") if whole.cancelled() else whole.exception()
        settle(future, error or part(whole.result()))

    whole.add_done_callback(follow)
    return future
