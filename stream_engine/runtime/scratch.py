"""A folder for logs and sockets, which only this user can enter."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_IN_USE = "stream-engine.lock"


@contextmanager
def scratch_folder() -> Iterator[str]:
    """One that a killed engine left is known by its lock being free, and is removed."""
    # Socket paths below the folder may not pass 107 bytes, which a deep TMPDIR would break.
    base = os.environ.get("RAY_TMPDIR") or min(tempfile.gettempdir(), "/tmp", key=lambda path: len(path) > 20)
    for lock in Path(base).glob(f"ray-*/{_IN_USE}"):
        with suppress(OSError), lock.open() as file:  # in use, or another user's
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(None, "ray-", base, ignore_cleanup_errors=True) as folder,
        (new := Path(folder, "new")).open("w") as file,
    ):
        fcntl.flock(file, fcntl.LOCK_EX)
        new.rename(new.with_name(_IN_USE))  # only now, so that it is never seen unlocked
        yield folder
