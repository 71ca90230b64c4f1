"""The folder of flagged frames."""

import re
from collections import deque
from pathlib import Path
from urllib.parse import quote

from stream_engine.errors import UsageError

_NAME = re.compile(r"[\w%.~-]+@\d{9,}@[\w%.~-]*\.png")
_LONGEST_PART = 100


class FlaggedFrames:
    """Files are named `STREAM@FRAME@CLASS.png`. Only the newest `keep` of that form stay."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder.expanduser().absolute(), keep
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot save frames in {folder}: {error.strerror}.") from error
        found = (path for path in self._folder.iterdir() if _NAME.fullmatch(path.name))
        self._saved = deque(sorted(found, key=lambda path: path.stat().st_mtime_ns))

    def save(self, stream: str, frame: int, class_name: str, png: bytes) -> None:
        stream, class_name = (quote(text, safe="")[:_LONGEST_PART] for text in (stream, class_name))
        path, temporary = self._folder / f"{stream}@{frame:09}@{class_name}.png", self._folder / ".frame.tmp"
        while len(self._saved) >= self._keep:
            self._saved.popleft().unlink(missing_ok=True)
        temporary.write_bytes(png)
        if not path.exists():
            self._saved.append(path)
        temporary.replace(path)
