"""Class-incremental methods, one to a file."""
