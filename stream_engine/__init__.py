"""Keeps a vision model adapted to live image streams, without labels."""
