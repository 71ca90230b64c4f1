"""The HTTP server of a running engine: metrics, health, the live page and the controls."""
