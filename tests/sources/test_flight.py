"""Arrow Flight, against a real server on loopback."""

import base64
import pickle

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import flight

from media import certificate, free_port, needs, pictures, png, read
from stream_sources import SourceError, open_source

IMAGES = pictures(10)
TABLE = pa.table({"image": [png(image) for image in IMAGES], "label": ["cat", "dog"] * 5})


class Server(flight.FlightServerBase):
    """The flight `parts` has two endpoints. The ticket `broken` fails after three rows."""

    def get_flight_info(self, context, descriptor):
        if descriptor.path != [b"line", b"parts"] and descriptor.command != b"select *":
            raise KeyError("no such flight")
        endpoints = [flight.FlightEndpoint(ticket, []) for ticket in (b"0:7", b"7:10")]
        return flight.FlightInfo(TABLE.schema, descriptor, endpoints, len(TABLE), -1)

    def do_get(self, context, ticket):
        def batches():
            first, end = map(int, ticket.ticket.replace(b"broken", b"0:3").split(b":"))
            yield from TABLE[first:end].to_batches(3)
            if ticket.ticket == b"broken":
                raise flight.FlightInternalError("the disk failed")

        return flight.GeneratorStream(TABLE.schema, batches())


class Login(flight.ServerMiddlewareFactory):
    class Token(flight.ServerMiddleware):
        def sending_headers(self):
            return {"authorization": "Bearer t0ken"}

    def start_call(self, info, headers):
        allowed = ("Bearer t0ken", "Basic " + base64.b64encode(b"me:s3cret@/#").decode())
        if headers.get("authorization", [""])[0] not in allowed:
            raise flight.FlightUnauthenticatedError(f"refused {headers}")
        return self.Token()


class Handshake(flight.ServerAuthHandler):
    def authenticate(self, outgoing, incoming):
        pass

    def is_valid(self, token):
        return ""


@pytest.fixture(scope="module")
def url():
    with Server("grpc://127.0.0.1:0") as server:
        yield f"grpc://127.0.0.1:{server.port}"


@pytest.mark.parametrize("request_", ["/line/parts", "?command=select%20*", "/?ticket=0:10"])
def test_a_flight_is_read_in_order_and_resumed(url, request_):
    source = pickle.loads(pickle.dumps(open_source(url + request_)))
    found = read(source)
    assert np.array_equal(found.images, IMAGES) and found.label == [0, 1] * 5 and not found.error
    rest = read(source, start=found.batches[1].position)
    assert rest.frame == [8, 9] and np.array_equal(rest.images, IMAGES[8:])


def test_a_flight_that_differs_is_refused_unless_it_is_said_not_to_replay(url):
    start = read(f"{url}?ticket=0:4").position
    assert "has changed" in read(f"{url}?ticket=4:10", start=start).error
    found = read(f"{url}?ticket=4:10&replay=no", start=start)
    assert found.frame == list(range(4, 10)) and np.array_equal(found.images, IMAGES[4:])


def test_a_broken_flight_is_an_error_after_its_rows(url):
    found = read(f"{url}?ticket=broken")
    assert found.frame == [0, 1, 2] and "the disk failed" in found.error


def test_mistakes_are_named(url):
    for text, message in [
        (url, "must name one flight"),
        (f"{url}/line/parts?tiket=1", "must name one flight"),
        (f"{url}/other", "no such flight"),
        (f"grpc://127.0.0.1:{free_port()}/parts", "^Unreachable"),
    ]:
        with pytest.raises(SourceError, match=message):
            open_source(text)


@needs("openssl")
def test_tls_and_logins(tmp_path):
    pair = [file.read_bytes() for file in certificate(tmp_path)]
    options = {"auth_handler": Handshake(), "tls_certificates": [pair], "middleware": {"login": Login()}}
    with Server("grpc+tls://127.0.0.1:0", **options) as server:
        place = f"127.0.0.1:{server.port}/line/parts"
        for text in (f"me:s3cret@/#@{place}?ca={tmp_path}/ca", f"{place}?ca={tmp_path}/ca&token=t0ken"):
            source = open_source(f"grpc+tls://{text}")
            assert np.array_equal(read(source).images, IMAGES) and source.identity == f"grpc+tls://{place}"
        with pytest.raises(SourceError, match=r"^Wrong password") as refused:
            open_source(f"grpc+tls://{place}?ca={tmp_path}/ca&token=s3cret")
        assert "s3cret" not in str(refused.value)
        with pytest.raises(SourceError, match=r"^Unreachable"):
            open_source(f"grpc+tls://{place}?token=t0ken")
