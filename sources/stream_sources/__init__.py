"""Cameras, files and Arrow data as batches of frames."""
