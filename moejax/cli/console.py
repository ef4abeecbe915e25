"""Terminal output that the commands share. This module does not import JAX."""

import sys

lazy from moejax.generation.outputs import Piece


def print_stderr(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def print_dimmed_text(text: str, end: str = "\n") -> None:
    """Prints `text` to standard error, dimmed if that is a terminal."""
    print_stderr(f"\033[2m{text}\033[0m" if sys.stderr.isatty() else text, end)


class StreamPrinter:
    """Streams a completion's text to standard output, and its reasoning to standard error."""

    def __init__(self) -> None:
        self._in_reasoning = False

    def print_piece(self, piece: Piece) -> None:
        if piece.reasoning:
            print_dimmed_text(piece.reasoning, end="")
            self._in_reasoning = True
        if self._in_reasoning and piece.text:
            print_stderr("\n")
            self._in_reasoning = False
        print(piece.text, end="", flush=True)
        for call in piece.tool_calls:
            print_dimmed_text(f"\n[the model calls {call.name} with {call.arguments}]")
