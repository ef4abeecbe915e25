"""Benchmarks beside other engines. Run each from the repository root with `python -m`."""
