"""VINIL's protocol: tasks in sequence, scored by nearest neighbours in the embedding."""
