"""The engine's own errors."""


class UsageError(ValueError):
    """The settings or the input are wrong. The message names the remedy."""


class RunError(RuntimeError):
    """Something failed while the engine was running. Rows up to that point have been delivered."""
