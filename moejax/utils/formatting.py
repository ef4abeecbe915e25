"""Formats byte counts and tables for the terminal."""

from collections.abc import Iterator, Sequence


def format_bytes(byte_count: float) -> str:
    """Formats `byte_count` in decimal units, such as `0.25 GB`."""
    if byte_count >= 1e8:
        return f"{byte_count / 1e9:.2f} GB"
    if byte_count >= 1e5:
        return f"{byte_count / 1e6:.2f} MB"
    return f"{byte_count / 1e3:.2f} kB"


def escape_control_characters(value: object) -> str:
    """Returns `str(value)` with non-printable characters escaped.

    Names in a checkpoint are untrusted, and may contain newlines or terminal escape sequences.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def format_table(rows: Sequence[Sequence[object]], left_aligned_count: int) -> Iterator[str]:
    """Yields a line per row. Columns after the first `left_aligned_count` are right-aligned."""
    escaped_rows = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*escaped_rows, strict=True)]
    for row in escaped_rows:
        cells = [
            cell.ljust(width) if column_index < left_aligned_count else cell.rjust(width)
            for column_index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        yield "  ".join(cells).rstrip()
