"""Benchmarks loading, prefill and decode, and compares decode with the memory bandwidth."""

import resource
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moejax.errors import MoejaxError
from moejax.files.paths import Source
from moejax.generation.engine import Engine
from moejax.loading.load import load
from moejax.loading.memory import estimate_decode_step_bytes
from moejax.models.base import LanguageModel
from moejax.parallel.sharding import format_devices, format_mesh_shape
from moejax.utils.memory import count_bytes
lazy from moejax.ops.cpu.roofline import BandwidthProbe  # numba is slow to import

_PROBE_BYTES = 2 << 30  # much larger than any hardware cache
_PROBE_ROUNDS = 16  # reads that are queued together on an accelerator, to hide launch overhead


def run_benchmark(
    source: Source, *, prompt_tokens: int, max_tokens: int, batch_size: int, **load_options: Any
) -> dict[str, Any]:
    """Loads `source`, and returns the report of `benchmark_model` with the load time added."""
    if max_tokens < 2:
        raise MoejaxError(
            f"max_tokens must be at least 2, because prefill samples the first; got {max_tokens}"
        )
    start_time = time.perf_counter()
    model = load(source, **load_options)
    load_seconds = time.perf_counter() - start_time
    report = benchmark_model(
        model, prompt_tokens=prompt_tokens, max_tokens=max_tokens, batch_size=batch_size
    )
    return report | {"load_seconds": load_seconds}


def benchmark_model(
    model: LanguageModel, *, prompt_tokens: int, max_tokens: int, batch_size: int
) -> dict[str, Any]:
    """Times one batch of distinct random prompts, after a warmup batch that compiles every shape.

    Returns:
        The report that `moejax bench --json` prints.
    """
    engine = Engine(model, batch_size=batch_size)
    engine.count_active_experts = True
    rng = np.random.default_rng(0)

    def generate_batch() -> None:
        prompts = rng.integers(model.config.vocab_size, size=(batch_size, prompt_tokens))
        engine.generate(prompts, max_tokens=max_tokens, ignore_eos=True)

    warmup_seconds = timeit.timeit(generate_batch, number=1)
    # The peaks are read before the probe allocates its buffer.
    peak_host_bytes = get_peak_host_bytes()
    peak_device_bytes = _get_peak_device_bytes(model)

    # Bandwidth drifts on a shared machine, so it is measured just before and after the request.
    measure_bandwidth = _build_bandwidth_probe(model)
    bandwidths = [measure_bandwidth(), measure_bandwidth()]
    request_seconds = timeit.timeit(generate_batch, number=1)
    bandwidths += [measure_bandwidth(), measure_bandwidth()]

    prefill = engine.statistics.prefill
    decode = engine.statistics.decode
    if not decode.steps:
        raise MoejaxError(
            f"prompt_tokens={prompt_tokens} leaves no position to decode within the model's "
            f"context length of {model.config.max_position_embeddings}"
        )
    moe_layer_count = max(len(model.model.moe_layers), 1)
    active_experts_per_layer = decode.active_expert_count / decode.steps / moe_layer_count
    step_bytes = estimate_decode_step_bytes(model, active_experts_per_layer)
    decode_bandwidth = step_bytes * decode.steps / decode.seconds
    return {
        "devices": format_devices(model.mesh),
        "mesh": format_mesh_shape(model.mesh.shape),
        "dtype": model.context.dtype.name,
        "batch_size": batch_size,
        "prompt_tokens": prompt_tokens,
        "max_tokens": max_tokens,
        "weights_gb": count_bytes(model) / 1e9,
        "peak_memory_gb": peak_host_bytes / 1e9,
        "peak_device_memory_gb": peak_device_bytes and peak_device_bytes / 1e9,
        "first_request_seconds": warmup_seconds,
        "request_seconds": request_seconds,
        "prefill_tokens_per_second": prefill.tokens_per_second,
        "decode_tokens_per_second": decode.tokens_per_second,
        "decode_gb_per_second": decode_bandwidth / 1e9,
        "memory_gb_per_second": max(bandwidths) / 1e9,
        "slowest_memory_gb_per_second": min(bandwidths) / 1e9,
        "decode_share_of_bandwidth": decode_bandwidth / max(bandwidths),
        "experts_woken_per_layer": active_experts_per_layer,
    }


def get_peak_host_bytes() -> int:
    """Returns the peak resident set size of this process."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def _get_peak_device_bytes(model: LanguageModel) -> int | None:
    device_stats = [device.memory_stats() for device in model.mesh.local_devices]
    return max((stats["peak_bytes_in_use"] for stats in device_stats if stats), default=None)


def _build_bandwidth_probe(model: LanguageModel) -> Callable[[], float]:
    """Returns a function that measures the total read bandwidth of all devices, in bytes/s."""
    device = model.mesh.local_devices[0]
    if device.platform == "cpu":
        probe = BandwidthProbe(_PROBE_BYTES)
        return lambda: jax.process_count() * probe.measure_bandwidth()
    buffer = jnp.ones(_PROBE_BYTES // 4, device=device)
    sum_buffer = jax.jit(jnp.sum)

    def read_buffer() -> None:
        jax.block_until_ready([sum_buffer(buffer) for _ in range(_PROBE_ROUNDS)])

    total_bytes = model.mesh.size * _PROBE_ROUNDS * _PROBE_BYTES
    return lambda: total_bytes / min(timeit.repeat(read_buffer, number=1))
