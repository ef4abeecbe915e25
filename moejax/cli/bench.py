"""`moejax bench`."""

import json
from argparse import Namespace

from moejax.cli.arguments import select_options
from moejax.cli.launch import join_distributed_job
from moejax.errors import MoejaxError
from moejax.files.paths import parse_local_path
from moejax.loading.model_checkpoint import read_config
from moejax.models.gpt_oss import GptOssConfig
from moejax.parallel import distributed
from moejax.tools.bench import run_benchmark
from moejax.tools.random_checkpoint import write_random_checkpoint

_WORKLOAD_OPTIONS = ("prompt_tokens", "max_tokens", "batch_size")
_LOAD_OPTIONS = ("mesh", "dtype", "quantize", "kernels", "config", "adapter")
_REPORT_TEMPLATE = """\
devices   {devices}; mesh {mesh}; {dtype}
workload  {batch_size} x {prompt_tokens} tokens in, {max_tokens} out
load      {load_seconds:.1f} s for {weights_gb:.2f} GB
memory    {peak_memory_gb:.2f} GB peak on the host
request   {request_seconds:.2f} s; the first, with compilation, {first_request_seconds:.2f} s
prefill   {prefill_tokens_per_second:.1f} tokens/s
decode    {decode_tokens_per_second:.1f} tokens/s, {decode_gb_per_second:.1f} GB/s: \
{decode_share_of_bandwidth:.0%} of the memory bandwidth of {memory_gb_per_second:.1f} GB/s \
(slowest probe: {slowest_memory_gb_per_second:.1f} GB/s)
experts   {experts_woken_per_layer:.1f} active per layer in a decode step"""


def run_command(options: Namespace) -> None:
    if options.like and not options.write_random:
        raise MoejaxError("--like requires --write-random")
    if options.write_random and "://" in options.source:
        raise MoejaxError(f"--write-random needs a local directory, got {options.source}")
    with join_distributed_job(options):
        if options.write_random:
            with distributed.propagate_errors():
                config = read_config(options.like) if options.like else GptOssConfig()
                write_random_checkpoint(parse_local_path(options.source), config)
        benchmark_options = select_options(options, *_WORKLOAD_OPTIONS, *_LOAD_OPTIONS)
        report = run_benchmark(options.source, **benchmark_options)
        print(json.dumps(report) if options.json else _REPORT_TEMPLATE.format(**report))
