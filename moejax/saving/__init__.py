"""Writes checkpoints and adapters. `save.py` has the entry points."""
