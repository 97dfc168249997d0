"""Benchmarks. Run them from the root of the repository, as `python -m benchmarks.step` and so on."""
