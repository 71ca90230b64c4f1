"""A data set on an Arrow Flight server."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

import pyarrow as pa
from pyarrow import flight

from stream_sources.errors import SourceError
from stream_sources.readers.arrow import Tabular
from stream_sources.readers.columns import Columns, Layout
from stream_sources.readers.urls import Address
from stream_sources.source import Frame, Reading

TIMEOUT_SECONDS = 10.0
_MAY_BE_SECRET = ("ticket", "command", "token")
_PARAMETERS = (*_MAY_BE_SECRET, "ca", "replay")


class Flight(Tabular):
    """`grpc://HOST:PORT/PATH` names a flight by its path. So do `?command=` and `?ticket=`."""

    def __init__(self, address: Address, columns: Columns, timeout: float = TIMEOUT_SECONDS) -> None:
        self._address, self._columns, self._timeout = address, columns, timeout
        path, _, query = address.rest.partition("?")
        self._path = [unquote(part) for part in path.split("/") if part]
        self._given = dict(parse_qsl(query.replace("+", "%2B")))
        ways = bool(self._path) + ("ticket" in self._given) + ("command" in self._given)
        if ways != 1 or self._given.keys() - _PARAMETERS or self._given.get("replay", "no") != "no":
            raise SourceError(
                f"{address.shown} must name one flight: by /PATH, ?command=TEXT or ?ticket=TEXT. "
                "The other parameters are token=TEXT, ca=FILE and replay=no."
            )
        self.name = self._path[-1] if self._path else address.host
        self._roots = Path(self._given["ca"]).expanduser().read_bytes() if "ca" in self._given else None
        if "ticket" not in self._given:
            with self._errors(), self._session() as (client, headers):
                info = self._info(client, headers)
                self.total = info.total_records if info.total_records >= 0 else None
                if info.schema:
                    self.layout = Layout(info.schema, columns)

    @property
    def seekable(self) -> bool:
        return "replay" not in self._given

    @property
    def identity(self) -> str:
        """A ticket or a command may hold a secret, so only its digest is shown."""
        request = self._given.get("ticket") or self._given.get("command")
        return self._address.shown + (
            f" {hashlib.sha256(request.encode()).hexdigest()[:8]}" if request else ""
        )

    def frames_from(self, reading: Reading, first: int) -> Iterator[Frame]:
        with self._errors():
            yield from self._frames_of(self._batches(), first)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        with self._session() as (client, headers):
            if "ticket" in self._given:
                yield from self._get(client, headers, flight.Ticket(self._given["ticket"].encode()))
                return
            # Locations that the server names are not followed: only the user's own sources are contacted.
            for endpoint in self._info(client, headers).endpoints:
                yield from self._get(client, headers, endpoint.ticket)

    def _get(self, client: Any, headers: list[Any], ticket: Any) -> Iterator[pa.RecordBatch]:
        reader = client.do_get(ticket, flight.FlightCallOptions(headers=headers))
        try:
            self.layout = Layout(reader.schema, self._columns)
            yield from (chunk.data for chunk in reader if chunk.data is not None)
        finally:
            reader.cancel()

    def _info(self, client: Any, headers: list[Any]) -> Any:
        if self._path:
            descriptor = flight.FlightDescriptor.for_path(*self._path)
        else:
            descriptor = flight.FlightDescriptor.for_command(self._given["command"])
        return client.get_flight_info(descriptor, flight.FlightCallOptions(self._timeout, headers=headers))

    @contextmanager
    def _session(self) -> Iterator[tuple[Any, list[Any]]]:
        """A client, and the headers that log it in."""
        location = f"{self._address.scheme}://{self._address.host}"
        alive = [("grpc.keepalive_time_ms", 300_000), ("grpc.keepalive_timeout_ms", 20_000)]
        with flight.FlightClient(location, tls_root_certs=self._roots, generic_options=alive) as client:
            headers = []
            if self._address.user is not None:
                login = (self._address.user.encode(), self._address.password.encode())
                headers.append(
                    client.authenticate_basic_token(*login, flight.FlightCallOptions(self._timeout))
                )
            elif "token" in self._given:
                headers.append((b"authorization", f"Bearer {self._given['token']}".encode()))
            yield client, headers

    @contextmanager
    def _errors(self) -> Iterator[None]:
        shown = self._address.shown
        try:
            yield
        except SourceError as error:
            raise SourceError(f"{shown}: {error}") from error
        except flight.FlightUnauthenticatedError, flight.FlightUnauthorizedError:
            raise SourceError(f"Wrong password: {shown} refuses this login or token.") from None
        except (flight.FlightError, pa.ArrowException, OSError) as error:
            said = re.split(r"\. (?:Detail|gRPC client debug context|Client context):|\n", str(error))[0]
            for secret in filter(None, (self._address.password, *map(self._given.get, _MAY_BE_SECRET))):
                said = said.replace(secret, "...")
            if isinstance(error, flight.FlightUnavailableError | flight.FlightTimedOutError):
                raise SourceError(f"Unreachable: {shown}: {said}") from None
            raise SourceError(f"The Flight server at {shown} reports: {said}") from None
