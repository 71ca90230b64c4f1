"""Method options: one declaration serves keyword arguments, `--set` pairs and the reference."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from stream_adapters.errors import AdapterError, nearest

Regime = Literal["cifar10", "cifar100", "imagenet"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Base of every method's options. Declare each field with `option`."""


def option[T](
    default: T,
    help: str,
    *,
    cifar100: T | None = None,
    imagenet: T | None = None,
    low: float = 0,
    high: float = 1e9,
) -> T:
    """Declare an option. `default` holds in every regime that is not given its own; numbers have bounds."""
    regimes = {"cifar100": cifar100, "imagenet": imagenet}
    defaults = {regime: value for regime, value in regimes.items() if value is not None}
    return field(default=default, metadata={"help": help, "defaults": defaults, "bounds": (low, high)})


def default_of(declared: Field[Any], regime: Regime) -> Any:
    return declared.metadata["defaults"].get(regime, declared.default)


def resolve[OptionsT: Options](
    kind: type[OptionsT], given: Mapping[str, object], regime: Regime, method: str
) -> OptionsT:
    """Build a method's options from the user's values, typed or as text, and the regime's defaults."""
    declared = {item.name: item for item in fields(kind)}
    for key in given.keys() - declared.keys():
        valid = f"Its options: {', '.join(declared)}." if declared else "It has no options."
        raise AdapterError(f"The method {method!r} has no option {key!r}.{nearest(key, declared)} {valid}")
    types = get_type_hints(kind)
    values = {name: default_of(item, regime) for name, item in declared.items()}
    values |= {name: _convert(declared[name], types[name], value) for name, value in given.items()}
    return kind(**values)


def expectation(declared: Field[Any], kind: Any) -> str:
    """The values that an option takes, in words."""
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(get_args(kind))
    if kind is bool:
        return "true or false"
    if kind is str:
        return "text"
    low, high = declared.metadata["bounds"]
    noun = "a whole number" if kind is int else "a number"
    return f"{noun} from {low:g}" + (f" to {high:g}" if high < 1e9 else "")


def _convert(declared: Field[Any], kind: Any, value: object) -> object:
    text = str(value).strip()
    if kind is str:
        return text
    if get_origin(kind) is Literal:
        if text.lower() in get_args(kind):
            return text.lower()
    elif kind is bool:
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
    elif isinstance(value, str | numbers.Real):
        low, high = declared.metadata["bounds"]
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if low <= number <= high and (kind is float or number.is_integer()):
            return kind(number)
    raise AdapterError(f"The option {declared.name!r} must be {expectation(declared, kind)}, not {value!r}.")
