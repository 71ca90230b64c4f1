"""Addresses as people paste them, with passwords that hold any punctuation."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from urllib.parse import quote, unquote

from stream_sources.errors import SourceError

# The login ends at the first @ after which there is a host, and no other @ but in a key=value parameter.
_PARTS = re.compile(
    r"(?:(?P<user>[^:/]*)(?::(?P<password>.*?))?@)??"
    r"(?P<host>(?:[\w.-]+|\[[\w:.%]+\])(?::\d+)?)"
    r"(?P<rest>(?:[/?#][^@]*|/(?:[^@#]*?[/?&;])?\w+=.*)?)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    """With the port, if one was given."""
    rest: str = field(repr=False)
    user: str | None = field(repr=False)
    password: str = field(repr=False)
    typed_password: str = field(default="", repr=False, compare=False)

    @classmethod
    def parse(cls, url: str) -> Address:
        scheme, _, text = url.strip().partition("://")
        if (parts := _PARTS.fullmatch(text)) is None:
            raise SourceError(
                f"A {scheme} address is malformed; it is not shown, as it may hold a password. "
                f"Write {scheme}://USER:PASSWORD@HOST:PORT/PATH, with %40 for an @ in the path."
            )
        user, password = parts["user"] and _unescaped(parts["user"]), parts["password"] or ""
        return cls(scheme.lower(), parts["host"], parts["rest"], user, _unescaped(password), password)

    @property
    def meanings(self) -> list[Address]:
        """A password such as a%41 may be percent-encoded or not. Only the server can tell."""
        return list(dict.fromkeys([self, replace(self, password=self.typed_password)]))

    @property
    def shown(self) -> str:
        """The scheme, host, port and path. Some cameras take their password as key=value after the path."""
        return f"{self.scheme}://{self.host}" + re.split(r"[?#;&=]", self.rest, maxsplit=1)[0].rstrip("/")

    @property
    def without_login(self) -> str:
        return f"{self.scheme}://{self.host}{self.rest}"

    @property
    def escaped(self) -> str:
        """The whole address, in the form that FFmpeg understands."""
        if self.user is None:
            return self.without_login
        login = ":".join(quote(part, safe="") for part in (self.user, self.password))
        return f"{self.scheme}://{login}@{self.host}{self.rest}"


def _unescaped(text: str) -> str:
    """Text that is validly percent-encoded is decoded. In any other, a % is itself."""
    if re.fullmatch(r"(?:[^%@/?#\s]|%[0-9A-Fa-f]{2})*", text):
        with suppress(UnicodeDecodeError):
            return unquote(text, errors="strict")
    return text
