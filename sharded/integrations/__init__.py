"""Trainers and libraries that people reach the wrapper through. Each is an optional extra, built on the public API."""
