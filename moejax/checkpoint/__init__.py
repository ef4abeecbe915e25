"""Reads checkpoints of every storage format as lazy tensors, by name."""
