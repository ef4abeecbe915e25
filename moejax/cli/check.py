"""`moejax check`: tests each backend's kernels on the local devices, then benchmarks them."""

import json
import math
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from moejax.cli.console import print_stderr
from moejax.cli.launch import join_distributed_job
from moejax.errors import MoejaxError
from moejax.loading.abstract import abstract_model, replace_kernels
from moejax.loading.load import random_model
from moejax.loading.model_checkpoint import read_config
from moejax.models.config import Config
from moejax.models.gpt_oss import GptOssConfig
from moejax.ops.registry import Kernels, list_backends
from moejax.parallel import distributed
from moejax.parallel.sharding import format_devices, format_mesh_shape
from moejax.tools.bench import benchmark_model
from moejax.tools.check import CheckResult, run_checks

_WORKLOADS = (
    {"batch_size": 1, "prompt_tokens": 512, "max_tokens": 64},
    {"batch_size": 32, "prompt_tokens": 32, "max_tokens": 32},
)
_BENCHMARK_FORMAT = (
    "{kernels:<9}{batch_size:>2} x {prompt_tokens:<3} in, {max_tokens} out: "
    "prefill {prefill_tokens_per_second:,.0f} tokens/s; "
    "decode {decode_tokens_per_second:,.1f} tokens/s, "
    "{decode_share_of_bandwidth:.0%} of {memory_gb_per_second:,.0f} GB/s"
)


def run_command(options: Namespace) -> None:
    """Prints each result as it finishes, and raises `MoejaxError` at the end if any failed."""
    print_progress = print_stderr if options.json else _print_and_flush_line
    with join_distributed_job(options):
        with distributed.propagate_errors():
            config = read_config(options.like) if options.like else GptOssConfig()
        mesh = abstract_model(config, mesh=options.mesh).mesh
        devices = format_devices(mesh)
        print_progress(f"jax {jax.__version__}; {devices}; mesh {format_mesh_shape(mesh.shape)}")
        backends = list_backends(mesh.local_devices[0])

        checks = []
        for local_result in run_checks(config, backends, options.mesh):
            process_results = distributed.all_gather_object(local_result)
            result = min(process_results, key=lambda process_result: process_result["passed"])
            print_progress(_format_check_result(result))
            is_finite = result["error"] is not None and math.isfinite(result["error"])
            checks.append(result if is_finite else result | {"error": None})  # JSON has no NaN.
        failed_backends = [result["kernels"] for result in checks if not result["passed"]]

        # "portable" is listed only beside a faster default, and is too slow to benchmark.
        skipped_backends = {*failed_backends, "portable"}
        timed_backends = [kernels for kernels in backends if kernels not in skipped_backends]
        benchmarks = []
        for benchmark in _run_benchmarks(config, timed_backends, options.mesh):
            print_progress(_BENCHMARK_FORMAT.format(**benchmark))
            benchmarks.append(benchmark)

        if options.json:
            report = {
                "jax": jax.__version__,
                "devices": devices,
                "checks": checks,
                "benchmarks": benchmarks,
            }
            _print_and_flush_line(json.dumps(report))
        with distributed.propagate_errors():
            if failed_backends:
                names = " and ".join(dict.fromkeys(failed_backends))
                raise MoejaxError(
                    f"{len(failed_backends)} checks failed: do not use --kernels {names} here"
                )


def _run_benchmarks(
    config: Config, backends: Sequence[Kernels], mesh: str | None
) -> Iterator[dict[str, Any]]:
    if not backends:
        return
    model = random_model(config, mesh=mesh, quantize="mxfp4" if config.num_local_experts else None)
    for kernels in backends:
        for workload in _WORKLOADS:
            results = benchmark_model(replace_kernels(model, kernels), **workload)
            yield {"kernels": kernels} | results


def _format_check_result(result: CheckResult) -> str:
    status = result["status"] if result["passed"] else "FAILED"
    outcome = result["failure"] or f"{result['error']:.1e} (at most {result['tolerance']:.1e})"
    implementations = ", ".join(result["implementations"])
    return f"{status:<14}{result['kernels']:<9}{result['case']:<48}{outcome}  [{implementations}]"


def _print_and_flush_line(line: str) -> None:
    print(line, flush=True)  # A faulty kernel may terminate the process.
