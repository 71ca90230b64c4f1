"""The engine's own errors."""


class UsageError(ValueError):
    """The settings or the input are wrong. The message names the remedy."""


class RunError(RuntimeError):
    """Something failed while the engine was running. Rows up to that point have been delivered."""


class Relayed(Exception):
    """Another process's error as its `one_line` and its traceback, which unlike the error always pickle."""


def one_line(error: BaseException, *, typed: bool = True) -> str:
    """An error's type and first line, without the wrapping that Ray adds."""
    if isinstance(error, Relayed):
        return str(error.args[0])
    cause = getattr(error, "cause", None) or error
    return f"{type(cause).__name__}: " * typed + str(cause).partition("\n")[0]
