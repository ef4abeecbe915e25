"""Runs benchmark jobs in their own processes, so that none affects another's memory or caches."""

import multiprocessing
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_command(*command: Any) -> str:
    """Returns the standard output of `command`, and exits if it fails."""
    result = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout
