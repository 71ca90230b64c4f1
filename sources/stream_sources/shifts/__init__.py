"""Distribution shifts for benchmarks: image corruptions, and the orders in which a stream visits them."""

from stream_sources.shifts.builder import build_order
from stream_sources.shifts.corruptions import (
    CLEAN,
    CORRUPTIONS,
    HELD_OUT,
    corrupt,
    domain_name,
    is_corruption,
    parse_domain,
)
from stream_sources.shifts.order import Order, read_order, write_order
from stream_sources.shifts.order_names import DOMAIN_ORDERS, LABEL_ORDERS, check_order_names

__all__ = [
    "CLEAN",
    "CORRUPTIONS",
    "DOMAIN_ORDERS",
    "HELD_OUT",
    "LABEL_ORDERS",
    "Order",
    "build_order",
    "check_order_names",
    "corrupt",
    "domain_name",
    "is_corruption",
    "parse_domain",
    "read_order",
    "write_order",
]
