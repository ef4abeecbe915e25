"""The subprocess that compiles untrusted grammars under limits on stack, memory and CPU time.

It runs as a script, and imports nothing from moejax. Each line of its standard input is a
grammar as a JSON string. It answers each with a JSON string: llguidance's error, or "".
A grammar that exceeds a limit terminates the process with a signal.
"""

import json
import resource
import signal
import sys
import threading

import llguidance
import psutil

MAX_CPU_SECONDS = 2
MAX_MEMORY_BYTES = 128 << 20
# Less than the smallest default stack of a thread (2 MiB), so that a grammar that compiles here
# also compiles on any thread of the parent process.
_STACK_BYTES = 1536 << 10


def _compile_grammars() -> None:
    tokenizer = llguidance.LLTokenizer("byte")
    limits = llguidance.LLParserLimits(verbose_errors=False)
    max_address_space = psutil.Process().memory_info().vms + MAX_MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (max_address_space, max_address_space))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin:
        grammar = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        error = llguidance.LLMatcher.validate_grammar(grammar, limits=limits)
        if not error:
            # This only tests the resource limits. Its errors depend on the model's vocabulary.
            llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits).compute_bitmask()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(error), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile_grammars).start()
