"""Quantized weight types, the quantizer and quantization recipes."""
