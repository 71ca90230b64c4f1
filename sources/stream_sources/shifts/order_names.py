"""The names of domain and label orders, and their parameters."""

from collections.abc import Callable, Mapping
from math import inf, nan
from typing import NamedTuple

from stream_sources.errors import SourceError
from stream_sources.shifts.names import check_name


class Choice(NamedTuple):
    """An order's name and its parameter, which is NaN if it takes none."""

    name: str
    value: float


class _Parameter(NamedTuple):
    default: float
    meaning: str
    allows: Callable[[float], bool]


_DOMAIN_ORDERS = {
    "continual": None,
    "reset": None,
    "gradual": None,
    "mixed": None,
    "recurring": _Parameter(3, "a whole number of passes, 1 or more", lambda x: x >= 1 and x.is_integer()),
}
_LABEL_ORDERS = {
    "shuffled": None,
    "dirichlet": _Parameter(0.1, "a concentration above 0", lambda x: 0 < x < inf),
    "runs": _Parameter(5, "a mean run length of 1 or more", lambda x: 1 <= x < inf),
    "sorted": None,
    "dominant": _Parameter(0.9, "a share of at least 0.5 and below 1", lambda x: 0.5 <= x < 1),
    "events": _Parameter(0.05, "a share above 0 and below 0.5", lambda x: 0 < x < 0.5),
    "recorded": None,
}
DOMAIN_ORDERS: tuple[str, ...] = tuple(_DOMAIN_ORDERS)
LABEL_ORDERS: tuple[str, ...] = tuple(_LABEL_ORDERS)


def check_order_names(domain_order: str, label_order: str) -> None:
    """Raise `SourceError` for a name or parameter that `build_order` would refuse."""
    parse_order_names(domain_order, label_order)


def parse_order_names(domain_order: str, label_order: str) -> tuple[Choice, Choice]:
    return _parse("domain order", domain_order, _DOMAIN_ORDERS), _parse(
        "label order", label_order, _LABEL_ORDERS
    )


def _parse(kind: str, text: str, orders: Mapping[str, _Parameter | None]) -> Choice:
    name, colon, number = text.partition(":")
    check_name(kind, name, orders)
    parameter = orders[name]
    if not colon:
        return Choice(name, parameter.default if parameter else nan)
    if parameter is None:
        raise SourceError(f"The {kind} {text!r} takes no parameter. Write {name!r}.")
    try:
        value = float(number)
    except ValueError:
        value = nan
    if not parameter.allows(value):
        raise SourceError(
            f"The {kind} {text!r} needs {parameter.meaning}. For example: '{name}:{parameter.default}'."
        )
    return Choice(name, value)
