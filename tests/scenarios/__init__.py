"""Loops that people really write, each held against the plain model through the public surface."""
