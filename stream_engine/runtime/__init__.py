"""From settings to running actors, and the loop that drives them."""
