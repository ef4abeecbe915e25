"""Compiles a grammar in a subprocess before this process is trusted to compile it.

llguidance is native code that recurses over `$ref`s, properties and patterns, and copies
subschemas. A small schema can therefore overflow the stack or exhaust memory, and neither can be
caught in the process where it happens.
"""

import atexit
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import threading

from moejax.errors import InvalidSchemaError
from moejax.text.grammar import worker

_MEMORY_ERROR = (
    f"compiling it takes more than {worker.MAX_MEMORY_BYTES >> 20} MiB of memory; "
    "use fewer alternatives, smaller repetition counts, or fewer keywords beside a $ref"
)
_STACK_ERROR = (
    "it is too deep to compile; shorten its chains of $ref, or give its objects fewer properties"
)
_TIME_ERROR = f"compiling it takes more than {worker.MAX_CPU_SECONDS} s of CPU time"
_ERRORS_BY_RETURN_CODE = {
    -signal.SIGSEGV: _STACK_ERROR,
    -signal.SIGBUS: _STACK_ERROR,
    -signal.SIGABRT: _MEMORY_ERROR,
    -signal.SIGPROF: _TIME_ERROR,
}


class _SubprocessCompiler:
    """One subprocess for all threads, which is started on first use and again after it exits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def compile_grammar(self, grammar: str) -> str:
        with self._lock:
            try:
                return self._send_grammar_request(grammar)
            except BaseException:
                # After an interrupt, an unread reply would be taken for the next grammar's.
                self.stop_process()
                raise

    def stop_process(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _send_grammar_request(self, grammar: str) -> str:
        process = self._ensure_worker_process()
        assert process.stdin is not None
        assert process.stdout is not None
        print(json.dumps(grammar), file=process.stdin, flush=True)
        if reply := process.stdout.readline():
            return json.loads(reply)
        return_code = process.wait()
        if return_code not in _ERRORS_BY_RETURN_CODE:
            raise RuntimeError(f"{worker.__file__} exited with status {return_code}")
        return _ERRORS_BY_RETURN_CODE[return_code]

    def _ensure_worker_process(self) -> subprocess.Popen[str]:
        if self._process and self._process.poll() is None:
            return self._process
        self.stop_process()
        self._process = subprocess.Popen(
            # -P keeps the modules beside the script from shadowing installed packages.
            [sys.executable, "-P", worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            # glibc reserves address space for each thread's arena, which would evade RLIMIT_AS.
            env=os.environ | {"MALLOC_ARENA_MAX": "1"},
            start_new_session=True,  # so that Ctrl-C in the terminal reaches only the parent
        )
        return self._process


_compiler = _SubprocessCompiler()
atexit.register(_compiler.stop_process)


def validate_grammar(grammar: str, description: str) -> None:
    """Raises `InvalidSchemaError` unless `grammar` compiles. `description` names its schema."""
    if cause := _find_grammar_error(grammar):
        raise build_schema_error(f"{description} cannot be used", cause)


def build_schema_error(summary: str, cause: str) -> InvalidSchemaError:
    """Returns an error with `summary` and the first line of llguidance's message, `cause`."""
    return InvalidSchemaError(f"{summary}: {cause.strip().splitlines()[0]:.300}")


@functools.lru_cache(maxsize=32)
def _find_grammar_error(grammar: str) -> str:
    """Returns the reason why the Lark `grammar` cannot be compiled, or "" if it can."""
    return _compiler.compile_grammar(grammar)
