"""Inkling: one decoder for text, images and audio, with multi-token prediction layers."""
