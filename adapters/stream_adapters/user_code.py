"""Importing what a user names as `path/to/file.py:name`."""

import importlib.util
import sys
import zlib
from pathlib import Path
from typing import Any

from stream_adapters.errors import AdapterError, nearest

MODULE_PREFIX = "_stream_engine_user_"


def names_a_file(text: str) -> bool:
    return text.endswith(".py") or ".py:" in text


def import_object(text: str) -> Any:
    """Run the file once, with its folder importable as for a script, and return the named object."""
    file, colon, name = text.rpartition(":")
    if not colon or not file.endswith(".py"):
        raise AdapterError(f"{text} names a file but nothing in it. Write {text}:NAME.")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise AdapterError(f"The file {file} does not exist.")
    key = f"{MODULE_PREFIX}{zlib.crc32(bytes(path) + path.read_bytes()):x}"
    if key not in sys.modules:
        spec = importlib.util.spec_from_file_location(key, path)
        assert spec is not None and spec.loader is not None  # true of every .py path
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        sys.modules[key] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[key])
        except Exception as error:
            del sys.modules[key]
            raise AdapterError(f"Importing {file} failed with {type(error).__name__}: {error}") from error
    module = sys.modules[key]
    if not hasattr(module, name):
        raise AdapterError(f"{file} defines no {name!r}.{nearest(name, vars(module))}")
    return getattr(module, name)
