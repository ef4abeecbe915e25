"""Decodes image and audio files to arrays."""
