"""Loading networks, and running them on pixels."""
