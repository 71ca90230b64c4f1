"""Why a network camera gives no picture. OpenCV says only that it failed, so the camera is asked again."""

import base64
import hashlib
import http.client
import secrets
import socket
import ssl
from email.message import Message
from urllib.parse import quote, urlsplit
from urllib.request import parse_http_list, parse_keqv_list

from stream_sources.readers.urls import Address

PORTS = {"rtsp": 554, "rtsps": 322, "http": 80, "https": 443}
UNDECODABLE = "Undecodable"
_REFUSED_LOGIN = (401, 403)
_DIGESTS = {"MD5": hashlib.md5, "SHA-256": hashlib.sha256}


def diagnose(address: Address, timeout: float) -> str:
    """A sentence that starts with the kind of fault, names the remedy, and holds no secret."""
    try:
        statuses = [_status(meaning, timeout) for meaning in address.meanings]
    except socket.gaierror:
        return f"Unreachable: the name of {address.host} is not known. Check its spelling."
    except TimeoutError:
        return f"Unreachable: {address.host} does not answer within {timeout:g} s. Check power and network."
    except ssl.SSLCertVerificationError as error:
        return (
            f"Untrusted: the certificate of {address.host} is refused ({error.verify_message}). "
            "Set SSL_CERT_FILE to a file that holds it or its issuer."
        )
    except ssl.SSLError, http.client.HTTPException, ValueError:
        return f"Unreachable: {address.host} does not speak {address.scheme}. Check the scheme and the port."
    except OSError as error:
        return (
            f"Unreachable: {address.host}: {error.strerror or 'no answer'}. Check the address and the port."
        )
    status = min(statuses, key=lambda status: status in _REFUSED_LOGIN)
    if status in _REFUSED_LOGIN:
        if address.user is None:
            return f"Wrong password: {address.host} wants a login. Put USER:PASSWORD@ before the host."
        return f"Wrong password: {address.host} refuses this user and password. Check both."
    if status in (400, 404, 410, 454):
        return f"No such path: nothing is streamed at {address.shown}. Check the path in the camera's manual."
    if status >= 400:
        return f"Refused: {address.host} answers with status {status}. It may have too many viewers."
    return (
        f"{UNDECODABLE}: {address.shown} answers, but no picture came that OpenCV can decode. "
        "Set the camera to H.264 or MJPEG, with a key frame every few seconds."
    )


def _status(address: Address, timeout: float) -> int:
    rtsp = address.scheme.startswith("rtsp")
    method, uri = (
        ("DESCRIBE", address.without_login) if rtsp else ("GET", "/" + address.rest.removeprefix("/"))
    )
    uri = quote(uri, safe="%/:?&=;@+,[]!$'()*")
    head = f"{method} {uri} " + ("RTSP/1.0" if rtsp else f"HTTP/1.1\r\nHost: {address.host}")
    with _connect(address, timeout) as link:
        status, headers = _ask(link, f"{head}\r\nCSeq: 1")
        if status != 401 or address.user is None:
            return status
        head += f"\r\nCSeq: 2\r\nAuthorization: {_authorization(address, method, uri, headers)}"
        if rtsp:  # its challenge holds for this connection only
            return _ask(link, head)[0]
    with _connect(address, timeout) as link:
        return _ask(link, head)[0]


def _connect(address: Address, timeout: float) -> socket.socket:
    target = urlsplit(address.without_login)
    link = socket.create_connection((target.hostname, target.port or PORTS[address.scheme]), timeout)
    if address.scheme.endswith("s"):
        return ssl.create_default_context().wrap_socket(link, server_hostname=target.hostname)
    return link


def _ask(link: socket.socket, head: str) -> tuple[int, Message]:
    link.sendall(f"{head}\r\nAccept: application/sdp, */*\r\n\r\n".encode())
    with link.makefile("rb") as reply:
        protocol, status, *_ = reply.readline(1024).split()
        if protocol[:4].decode() not in head.partition("\r")[0].rpartition(" ")[2]:
            raise http.client.UnknownProtocol(protocol.decode())
        headers = http.client.parse_headers(reply)
        if int(status) == 401:
            reply.read(min(int(headers.get("Content-Length", 0)), 1 << 16))
        return int(status), headers


def _authorization(address: Address, method: str, uri: str, headers: Message) -> str:
    """The answer to a Digest challenge (RFC 7616), or else to a Basic one."""
    for challenge in headers.get_all("WWW-Authenticate", []):
        scheme, _, text = challenge.partition(" ")
        fields = parse_keqv_list(parse_http_list(text)) if scheme.lower() == "digest" else {}
        if not fields or (algorithm := fields.get("algorithm", "MD5").upper()) not in _DIGESTS:
            continue
        realm, nonce, own = fields.get("realm", ""), fields.get("nonce", ""), secrets.token_hex(8)
        counted = f"{nonce}:00000001:{own}:auth" if "qop" in fields else nonce
        secret = _digest(algorithm, f"{address.user}:{realm}:{address.password}")
        response = _digest(algorithm, f"{secret}:{counted}:{_digest(algorithm, f'{method}:{uri}')}")
        return (
            f'Digest username="{address.user}", realm="{realm}", nonce="{nonce}", uri="{uri}", '
            f'response="{response}", algorithm={algorithm}'
            + (f', qop=auth, nc=00000001, cnonce="{own}"' if "qop" in fields else "")
            + (f', opaque="{fields["opaque"]}"' if "opaque" in fields else "")
        )
    return "Basic " + base64.b64encode(f"{address.user}:{address.password}".encode()).decode()


def _digest(algorithm: str, text: str) -> str:
    return _DIGESTS[algorithm](text.encode()).hexdigest()
