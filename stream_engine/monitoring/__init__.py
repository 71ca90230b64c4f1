"""What is known of each stream, and the ways in which it is shown."""
