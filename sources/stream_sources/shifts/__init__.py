"""Distribution shifts for benchmarks: image corruptions, and the orders in which a stream visits them."""

from stream_sources.shifts.corruptions import CORRUPTIONS, HELD_OUT, corrupt, domain_name, parse_domain

__all__ = ["CORRUPTIONS", "HELD_OUT", "corrupt", "domain_name", "parse_domain"]
