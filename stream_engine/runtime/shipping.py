"""Sending objects that may be made of a user's own classes to other processes."""

import sys
from typing import Any, cast

from ray import cloudpickle

from stream_adapters.user_code import MODULE_PREFIX
from stream_engine.errors import UsageError


class Parcel[T]:
    """Carries classes from `file.py:name` by value, and this process's import path for what they import."""

    def __init__(self, content: T) -> None:
        for name, module in list(sys.modules.items()):
            if name.startswith(MODULE_PREFIX):
                cloudpickle.register_pickle_by_value(module)
        try:
            self._pickled: Any = cloudpickle.dumps(content)
        except Exception as error:  # any object's __reduce__ may raise anything
            raise UsageError(f"The model cannot be sent to a Ray actor ({error}). Use --no-ray.") from error
        self._path = list(sys.path)

    def open(self) -> T:
        sys.path.extend(folder for folder in self._path if folder not in sys.path)
        return cast(T, cloudpickle.loads(self._pickled))
