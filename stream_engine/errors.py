"""The engine's own errors."""

import traceback


class UsageError(ValueError):
    """The settings or the input are wrong. The message names the remedy."""


class RunError(RuntimeError):
    """Something failed while the engine was running. Rows up to that point have been delivered."""


class Relayed(Exception):
    """Another process's error as text, which always pickles: its type, its message and its traceback."""

    @classmethod
    def of(cls, error: Exception) -> Relayed:
        return cls(type(error).__name__, str(error), "".join(traceback.format_exception(error)))


def one_line(error: BaseException, *, typed: bool = True) -> str:
    """An error's type and first line, without the wrapping that Ray adds."""
    cause = getattr(error, "cause", None) or error
    kind, message = cause.args[:2] if isinstance(cause, Relayed) else (type(cause).__name__, str(cause))
    return f"{kind}: " * typed + str(message).partition("\n")[0]
