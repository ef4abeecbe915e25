"""Phi, and moondream2, which is Phi with a vision encoder."""
