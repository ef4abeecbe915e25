"""Measures the peak memory bandwidth and FLOP/s of all cores, which benchmarks compare against."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from moejax.ops.cpu.intrinsics import CACHE_LINE_BYTES, declare_llvm_intrinsic, prefetch_cache_line
from moejax.ops.cpu.simd import (
    F32_VECTOR,
    I32_VECTOR,
    LANES,
    VECTORS_PER_TILE,
    accumulate_product,
    emit_loop,
    load_unaligned_vector,
    store_vectors,
    uses_bfloat16_pairs,
)
from moejax.ops.cpu.threads import MAX_THREADS

_CHUNK_LENGTH = 128  # int64 elements that are read from one stream before switching to the next
_STREAM_COUNTS = (1, 2, 4, 8)
_PREFETCH_DISTANCES = (0, 4096)  # in bytes; 0 disables software prefetching
_CHAIN_COUNT = 6 * VECTORS_PER_TILE  # independent accumulators, which use most vector registers
_BFLOAT16_ITEMSIZE = 2


class BandwidthProbe:
    """Measures the memory read bandwidth of all cores, on a buffer of `buffer_bytes`."""

    def __init__(self, buffer_bytes: int) -> None:
        self._buffer_bytes = buffer_bytes
        self._thread_buffers = np.array_split(np.ones(buffer_bytes // 8, np.int64), MAX_THREADS)
        _read_buffer(self._thread_buffers[0], 1, 0)  # compile before timing

    def measure_bandwidth(self) -> float:
        """Returns bytes per second for the fastest access pattern, which varies by processor."""
        durations = []
        with ThreadPoolExecutor(len(self._thread_buffers)) as pool:
            for stream_count, distance in itertools.product(_STREAM_COUNTS, _PREFETCH_DISTANCES):
                start_time = time.perf_counter()
                futures = [
                    pool.submit(_read_buffer, buffer, stream_count, distance)
                    for buffer in self._thread_buffers
                ]
                for future in futures:
                    future.result()
                durations.append(time.perf_counter() - start_time)
        return self._buffer_bytes / min(durations)


def measure_peak_flops(iteration_count: int = 1 << 24) -> float:
    """Returns the bfloat16 FLOP/s of all cores, counting a multiply-add as two operations."""
    buffers = np.zeros((MAX_THREADS, _CHAIN_COUNT + 1, LANES), np.float32)
    _run_fma_chains(buffers[0], 1)  # compile before timing
    with ThreadPoolExecutor(MAX_THREADS) as pool:
        start_time = time.perf_counter()
        list(pool.map(_run_fma_chains, buffers, [iteration_count] * MAX_THREADS))
        duration = time.perf_counter() - start_time
    products_per_lane = 2 if uses_bfloat16_pairs(_BFLOAT16_ITEMSIZE) else 1
    return 2 * products_per_lane * LANES * _CHAIN_COUNT * iteration_count * MAX_THREADS / duration


@numba.njit(nogil=True)
def _read_buffer(buffer: np.ndarray, stream_count: int, prefetch_distance: int) -> int:
    """Reads `buffer` as `stream_count` interleaved sequential streams, and returns its XOR."""
    length = len(buffer) // (stream_count * _CHUNK_LENGTH) * stream_count * _CHUNK_LENGTH
    streams = buffer[:length].reshape(stream_count, -1, _CHUNK_LENGTH)
    checksum = 0
    for chunk_index in range(streams.shape[1]):
        for stream_index in range(stream_count):
            chunk = streams[stream_index, chunk_index]
            for offset in range(0, 8 * _CHUNK_LENGTH if prefetch_distance else 0, CACHE_LINE_BYTES):
                prefetch_cache_line(chunk.ctypes.data + prefetch_distance + offset)
            for index in range(_CHUNK_LENGTH):
                checksum ^= chunk[index]
    return checksum


@declare_llvm_intrinsic
def _run_register_fma_loop(builder: IRBuilder, address: Value, iteration_count: Value) -> None:
    """Runs multiply-adds that access no memory. `address` holds the accumulators and a factor."""
    accumulators = []
    for index in range(_CHAIN_COUNT):
        initial_value = load_unaligned_vector(builder, address, F32_VECTOR, 4 * LANES * index)
        accumulators.append(cgutils.alloca_once_value(builder, initial_value))
    factor = load_unaligned_vector(builder, address, I32_VECTOR, 4 * LANES * _CHAIN_COUNT)
    with emit_loop(builder, iteration_count):
        for accumulator in accumulators:
            previous = builder.load(accumulator)
            updated = accumulate_product(builder, _BFLOAT16_ITEMSIZE, previous, factor, factor)
            builder.store(updated, accumulator)
    store_vectors(builder, [builder.load(accumulator) for accumulator in accumulators], address)


@numba.njit(nogil=True)
def _run_fma_chains(buffer: np.ndarray, iteration_count: int) -> None:
    _run_register_fma_loop(buffer.ctypes.data, iteration_count)
