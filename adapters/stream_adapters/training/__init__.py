"""Training a source model offline: `stream-engine train`."""
