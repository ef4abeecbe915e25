"""Runs a script as one process of a job on loopback, and counts the bytes that it reads.

Usage: distributed_worker.py COUNTS_FILE SCRIPT [ARGUMENT ...]
"""

import functools
import json
import runpy
import signal
import sys
from pathlib import Path

import tensorstore as ts
from jax._src.lib import _jax

from moejax.checkpoint.tensor import LazyTensor

# JAX has no setting for this, and would listen on the address of the machine's host name.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it

copied_byte_counts = []
fill_buffer = LazyTensor.fill_buffer


def read_and_count_bytes(tensor, index, output):
    """Counts the bytes copied out of a tensor, because a memory map makes no read calls."""
    copied_byte_counts.append(output.size * tensor.dtype.itemsize)
    fill_buffer(tensor, index, output)


LazyTensor.fill_buffer = read_and_count_bytes
counts_file = Path(sys.argv[1])
sys.argv = sys.argv[2:]
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    [metric] = ts.experimental_collect_matching_metrics(
        "/tensorstore/kvstore/file/bytes_read", True
    )
    counts = {"file_bytes": metric["values"][0]["value"], "copied_bytes": sum(copied_byte_counts)}
    counts_file.write_text(json.dumps(counts))
