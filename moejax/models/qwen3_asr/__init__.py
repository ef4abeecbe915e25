"""Qwen3-ASR: the Qwen3 decoder with an audio encoder."""
