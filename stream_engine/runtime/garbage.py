"""A setting for processes that are the engine's own."""

import gc


def collect_rarely() -> None:
    """Python's default of every 700 objects costs a fifth of the time that torch and timm take to import."""
    gc.set_threshold(10_000)
