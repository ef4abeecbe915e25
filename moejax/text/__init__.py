"""Tokenizers, chat formats, output parsers and grammars for constrained decoding."""
