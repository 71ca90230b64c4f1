"""Who may see frames and use the controls."""

import ipaddress
import os
import secrets
from collections.abc import Mapping
from urllib.parse import urlsplit

from stream_engine.errors import UsageError

TOKEN_VARIABLE = "STREAM_ENGINE_TOKEN"
SHORTEST_TOKEN = 16
MOST_BODY_BYTES = 64 << 20

# Other sites may not frame the page or embed a frame, and the page itself loads nothing from elsewhere.
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Access:
    """Everything under /api needs the token if there is one. Without one it is for this machine alone."""

    def __init__(self, bound_to: str) -> None:
        self._local, self._token = is_loopback(bound_to), os.environ.get(TOKEN_VARIABLE, "").strip()
        if self._token and (len(self._token) < SHORTEST_TOKEN or not self._token.isascii()):
            raise UsageError(
                f"{TOKEN_VARIABLE} must have at least {SHORTEST_TOKEN} ASCII characters. "
                "Make one with: openssl rand -hex 16"
            )

    def refusal(self, method: str, path: str, headers: Mapping[str, str]) -> tuple[int, str] | None:
        """A status and its reason, unless the request may go on."""
        host = headers.get("host", "")
        # A site that points its own name at 127.0.0.1 is its own origin, but still sends that name.
        if self._local and not self._token and not is_loopback(_part(f"//{host}", "hostname")):
            return 403, "Use the address 127.0.0.1 or localhost."
        if not path.startswith("/api/"):
            return None
        if self._token:
            given = headers.get("authorization", "").encode()
            if not secrets.compare_digest(given, f"Bearer {self._token}".encode()):
                return 401, f"This needs the engine's token, which it takes from {TOKEN_VARIABLE}."
        elif not self._local:
            return (
                403,
                f"Beyond loopback, frames and controls need a token. Set {TOKEN_VARIABLE} for the engine.",
            )
        elif headers.get("sec-fetch-site", "none") not in ("same-origin", "none") or (
            "origin" in headers and _part(headers["origin"], "netloc") != host
        ):
            return 403, "Other web pages may not use the engine."
        if method == "POST" and (
            "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MOST_BODY_BYTES
        ):
            return 413, f"A request must state its length, of at most {MOST_BODY_BYTES >> 20} MiB."
        return None


def _part(url: str, name: str) -> str | None:
    try:
        return getattr(urlsplit(url), name)  # type: ignore[no-any-return]
    except ValueError:
        return None
