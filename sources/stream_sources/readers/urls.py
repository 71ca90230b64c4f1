"""Showing URLs without their secrets."""

import re


def without_secrets(url: str) -> str:
    """The scheme, host, port and path. Credentials, parameters and the query all go."""
    scheme, _, rest = url.partition("://")
    # Passwords hold any punctuation, @ included, and some cameras take theirs as key=value after the path.
    rest = re.sub(r"(/[^@?&;]*)[?&;][^@=]*=.*", r"\1", rest)
    return f"{scheme}://" + re.split(r"[?#;&=]", rest.rpartition("@")[2], maxsplit=1)[0].rstrip("/")
