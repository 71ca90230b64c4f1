"""The engine's own errors."""


class UsageError(ValueError):
    """The settings or the input are wrong. The message names the remedy."""


class RunError(RuntimeError):
    """Something failed while the engine was running. Rows up to that point have been delivered."""


def one_line(error: BaseException, *, typed: bool = True) -> str:
    """An error's type and first line, without the wrapping that Ray adds."""
    cause = getattr(error, "cause", None) or error
    return f"{type(cause).__name__}: " * typed + str(cause).partition("\n")[0]
