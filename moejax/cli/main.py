"""The entry point of the `moejax` command, and its mapping from exceptions to exit statuses."""

import importlib
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from moejax.cli.arguments import build_parser
from moejax.cli.console import print_stderr
from moejax.errors import MoejaxError

# Shells report a process that a signal ended as 128 plus the signal's number.
_SIGINT_STATUS = 130
_SIGPIPE_STATUS = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default the process's arguments, and returns its status."""
    options = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model emits any script in any locale, and a path may contain bytes that are not UTF-8.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            # The import is deferred, so that --help and a usage error do not import JAX.
            command = importlib.import_module(f"moejax.cli.{options.command}")
            command.run_command(options)
        except BaseException as error:
            status = report_error(error)
            if status is None:
                raise
            return status
    return 0


def report_error(
    error: BaseException, prefix: str = "", *other_types: type[Exception]
) -> int | None:
    """Prints `error` as one line, if the user or the environment caused it.

    Args:
        error: The exception that ended the command.
        prefix: Text to print before the exception's message.
        *other_types: More exception types to report without a traceback.

    Returns:
        The exit status, or None if `error` is a bug in moejax and nothing was printed.
    """
    if isinstance(error, BrokenPipeError):  # as in `moejax generate ... | head`
        sys.stdout = None
        return _SIGPIPE_STATUS
    if isinstance(error, KeyboardInterrupt):
        print_stderr("\nmoejax: interrupted")
        return _SIGINT_STATUS
    if isinstance(error, (MoejaxError, OSError, UnicodeError, *other_types)):
        print_stderr(f"moejax: error: {prefix}{' '.join(str(error).splitlines())}")
        return 1
    return None


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print_stderr(f"moejax: warning: {message}")
