"""Posts flagged rows to the user's address, at least once, without ever holding up a stream."""

import itertools
import threading
from collections import Counter, deque
from collections.abc import Iterable
from urllib.parse import urlsplit

import requests

from stream_engine.errors import UsageError
from stream_engine.output.formats import Row

MOST_WAITING = 10_000
_ROWS_PER_POST, _TIMEOUT_SECONDS = 100, 10
FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 30


def check_address(url: str) -> None:
    try:
        valid = urlsplit(url).scheme in ("http", "https") and requests.Request("POST", url).prepare()
    except ValueError:  # its message repeats the address
        valid = False
    if not valid:
        raise UsageError(
            "The webhook must be an http:// or https:// address, with its password percent-encoded."
        )


class Webhook:
    """Rows wait in order until a post gets a 2xx answer. Beyond `MOST_WAITING` the oldest are dropped."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.shown = urlsplit(url).hostname  # many services put their secret in the path
        self._waiting: deque[tuple[int, Row]] = deque(maxlen=MOST_WAITING)
        self._numbers, self._changed, self._closed = itertools.count(), threading.Condition(), False
        self.dropped = Counter[str]()
        self.failure: str | None = None
        self._thread = threading.Thread(target=self._deliver, name="webhook", daemon=True)
        self._thread.start()

    def add(self, rows: Iterable[Row]) -> None:
        with self._changed:
            for row in rows:
                if len(self._waiting) == self._waiting.maxlen:
                    self.dropped[self._waiting[0][1]["stream"]] += 1
                self._waiting.append((next(self._numbers), row))
            self._changed.notify_all()

    def unsent(self) -> list[Row]:
        with self._changed:
            return [row for _, row in self._waiting]

    def drain(self) -> None:
        """Wait for the rows to be accepted, unless the other side is failing or slow."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting or self.failure, _TIMEOUT_SECONDS)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _deliver(self) -> None:
        delay = FIRST_RETRY_SECONDS
        with requests.Session() as session:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._waiting or self._closed)
                    if self._closed:
                        return
                    taken = list(itertools.islice(self._waiting, _ROWS_PER_POST))
                failure = self._post(session, [row for _, row in taken])
                with self._changed:
                    self.failure = failure
                    while not failure and self._waiting and self._waiting[0][0] <= taken[-1][0]:
                        self._waiting.popleft()
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._closed, delay if failure else 0)
                delay = min(2 * delay, _LONGEST_RETRY_SECONDS) if failure else FIRST_RETRY_SECONDS

    def _post(self, session: requests.Session, rows: list[Row]) -> str | None:
        try:
            answer = session.post(
                self._url, json={"rows": rows}, timeout=_TIMEOUT_SECONDS, allow_redirects=False
            )
        except requests.RequestException as error:  # its message repeats the address
            return f"{self.shown} cannot be reached ({type(error).__name__})"
        return None if 200 <= answer.status_code < 300 else f"{self.shown} answers {answer.status_code}"
