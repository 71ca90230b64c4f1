"""Updates that fall on frame numbers, wherever batches happen to end."""

from collections.abc import Iterator


def spans(first: int, count: int, every: int) -> Iterator[tuple[slice, bool]]:
    """Cut a batch that starts at frame `first` after each multiple of `every`; flag spans ending on one."""
    start = 0
    while start < count:
        due = start + every - (first + start) % every
        yield slice(start, min(due, count)), due <= count
        start = due
