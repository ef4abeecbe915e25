"""Parsing and repair of the tool calls that a model generates."""
