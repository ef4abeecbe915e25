"""Times moejax beside llama.cpp and transformers, and plots all three against the roofline.

python -m benchmarks.compare_generation DIRECTORY [--rounds 3] [--models 20b bf16 Q4_0]

It needs cmake, a C++ compiler, torch, transformers and matplotlib, and 17 GB in DIRECTORY.
"""

import argparse
import functools
import subprocess
import sys
import time
import timeit
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import snapshot_download
lazy import torch
lazy import transformers

import moejax
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.make_random_gguf import write_random_gguf
from benchmarks.processes import run_in_subprocess
from benchmarks.report import DETAILS, ROOFLINE, Report, Results
from benchmarks.roofline import Roofline
from moejax.ops.cpu.roofline import BandwidthProbe, measure_peak_flops
from moejax.tools.bench import get_peak_host_bytes

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODEL_NAMES = {"20b": "gpt-oss-20b", "bf16": "Granite bfloat16", "Q4_0": "Granite Q4_0"}
LONG_PROMPT_LEN = 512
SHORT_PROMPT_LEN = 16
LONG_DECODE_LEN = 128
SHORT_DECODE_LEN = 32
BATCH_SIZE = 16

PREFILL = f"prefill {LONG_PROMPT_LEN}"
DECODE = "decode"
REQUEST = f"{LONG_PROMPT_LEN} in, {LONG_DECODE_LEN} out"
BATCHED_DECODE = f"decode {BATCH_SIZE} sequences"


class RequestTiming(NamedTuple):
    statistics: moejax.Statistics
    token_times: list[float]  # seconds from the start of the request
    last_prefill_seconds: float  # of the prompt's last chunk


class Measurement(NamedTuple):
    token_count: int
    seconds: float
    min_seconds: float  # by the roofline


def time_request(
    engine: moejax.Engine, batch_size: int, prompt_len: int, decode_len: int
) -> RequestTiming:
    """Generates from new random prompts, one step at a time."""
    vocab_size = engine.model.config.vocab_size
    prompts = np.random.default_rng().integers(vocab_size, size=(batch_size, prompt_len))
    start_time = time.perf_counter()
    group = engine.prepare_request(prompts, max_tokens=decode_len + 1, ignore_eos=True)
    token_times = []
    last_prefill_seconds = 0.0
    group.start()
    while not group.is_finished:
        earlier_seconds = group.statistics.prefill.seconds
        group.run_step()
        if group.statistics.prefill.seconds > earlier_seconds:
            last_prefill_seconds = group.statistics.prefill.seconds - earlier_seconds
        token_times += [time.perf_counter() - start_time for _ in group.drain_pieces()]
    group.close()
    if group.error:
        raise group.error
    return RequestTiming(group.statistics, token_times, last_prefill_seconds)


def time_moejax(model_file: Path, is_batched: bool, context_len: int) -> Results:
    start_time = time.perf_counter()
    model = moejax.load(model_file, progress=False)
    details = {
        "load seconds": time.perf_counter() - start_time,
        "file GB": model_file.stat().st_size / 1e9,
    }
    engine = moejax.Engine(model, batch_size=BATCH_SIZE)
    engine.count_active_experts = True
    time_request(engine, 1, LONG_PROMPT_LEN, 1)  # these calls compile
    time_request(engine, 1, SHORT_PROMPT_LEN, 1)
    if is_batched:
        time_request(engine, BATCH_SIZE, SHORT_PROMPT_LEN, 1)
    if context_len:
        long_context = time_request(engine, 1, context_len + LONG_PROMPT_LEN, SHORT_DECODE_LEN + 1)
    details["peak GB"] = get_peak_host_bytes() / 1e9  # before the probe allocates its buffer
    probe = BandwidthProbe(2 << 30)
    peak_flops = max(measure_peak_flops() for _ in range(5))

    def time_with_roofline(*sizes: int) -> tuple[RequestTiming, Roofline]:
        """Probes before and after the request, since a shared machine's bandwidth drifts."""
        earlier_bandwidth = probe.measure_bandwidth()
        timing = time_request(engine, *sizes)
        bandwidth = max(earlier_bandwidth, probe.measure_bandwidth())
        return timing, Roofline(model, bandwidth, peak_flops)

    def count_active_experts(phase: moejax.PhaseStatistics) -> float:
        return phase.active_expert_count / phase.steps / model.config.num_hidden_layers

    def estimate_prefill(timing: RequestTiming, roofline: Roofline, context_len: int) -> float:
        return roofline.estimate_step_seconds(
            active_expert_count=count_active_experts(timing.statistics.prefill),
            batch_size=1,
            query_len=LONG_PROMPT_LEN,
            context_len=context_len,
        )

    def estimate_decode(
        timing: RequestTiming, roofline: Roofline, context_len: int, batch_size: int = 1
    ) -> float:
        return roofline.estimate_step_seconds(
            active_expert_count=count_active_experts(timing.statistics.decode),
            batch_size=batch_size,
            query_len=1,
            context_len=context_len,
        )

    long, long_roofline = time_with_roofline(1, LONG_PROMPT_LEN, LONG_DECODE_LEN)
    short, short_roofline = time_with_roofline(1, SHORT_PROMPT_LEN, LONG_DECODE_LEN)
    details["memory GB/s"] = short_roofline.bytes_per_second / 1e9
    details["GFLOP/s"] = peak_flops / 1e9
    min_prefill_seconds = estimate_prefill(long, long_roofline, 0)
    min_step_seconds = estimate_decode(long, long_roofline, LONG_PROMPT_LEN)
    measurements = {
        PREFILL: Measurement(LONG_PROMPT_LEN, long.statistics.prefill.seconds, min_prefill_seconds),
        DECODE: Measurement(
            LONG_DECODE_LEN,
            short.statistics.decode.seconds,
            LONG_DECODE_LEN * estimate_decode(short, short_roofline, SHORT_PROMPT_LEN),
        ),
        REQUEST: Measurement(
            LONG_PROMPT_LEN + LONG_DECODE_LEN,
            long.token_times[-1],
            min_prefill_seconds + LONG_DECODE_LEN * min_step_seconds,
        ),
    }
    if is_batched:
        batched, roofline = time_with_roofline(BATCH_SIZE, SHORT_PROMPT_LEN, SHORT_DECODE_LEN)
        decode = batched.statistics.decode
        min_step_seconds = estimate_decode(batched, roofline, SHORT_PROMPT_LEN, BATCH_SIZE)
        min_seconds = decode.steps * min_step_seconds
        measurements[BATCHED_DECODE] = Measurement(decode.tokens, decode.seconds, min_seconds)
        details["active experts"] = count_active_experts(decode)
    if context_len:  # the first prefill step and the first decode step compile
        prefill_name, decode_name = list_long_context_workloads(context_len)
        measurements[prefill_name] = Measurement(
            LONG_PROMPT_LEN,
            long_context.last_prefill_seconds,
            estimate_prefill(long_context, long_roofline, context_len),
        )
        measurements[decode_name] = Measurement(
            SHORT_DECODE_LEN,
            long_context.token_times[-1] - long_context.token_times[1],
            SHORT_DECODE_LEN * estimate_decode(long_context, long_roofline, context_len),
        )
    return {
        "moejax": {name: row.token_count / row.seconds for name, row in measurements.items()},
        ROOFLINE: {name: row.token_count / row.min_seconds for name, row in measurements.items()},
        DETAILS: details,
    }


def list_long_context_workloads(context_len: int) -> list[str]:
    return [f"{workload} at {context_len:,}" for workload in (PREFILL, DECODE)]


def time_llama_cpp(
    llama_cpp: LlamaCpp, model_file: Path, is_batched: bool, context_len: int
) -> Results:
    prompt_lens = [SHORT_PROMPT_LEN, LONG_PROMPT_LEN]
    short, long = llama_cpp.time_requests(model_file, 1, prompt_lens, LONG_DECODE_LEN)
    speeds = {PREFILL: long["speed_pp"], DECODE: short["speed_tg"], REQUEST: long["speed"]}
    if is_batched:
        [batched] = llama_cpp.time_requests(
            model_file, BATCH_SIZE, [SHORT_PROMPT_LEN], SHORT_DECODE_LEN
        )
        speeds[BATCHED_DECODE] = batched["speed_tg"]
    if context_len:
        long_context_speeds = llama_cpp.time_long_context(
            model_file, context_len, LONG_PROMPT_LEN, SHORT_DECODE_LEN
        )
        speeds |= zip(list_long_context_workloads(context_len), long_context_speeds, strict=True)
    return {"llama.cpp": speeds}


def time_transformers() -> Results:
    """Times prefill with the faster of transformers' expert implementations."""
    durations = []
    for implementation in ("eager", "grouped_mm"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            GRANITE, dtype=torch.bfloat16, experts_implementation=implementation
        )
        tokens = torch.randint(model.config.vocab_size, (1, LONG_PROMPT_LEN))
        run_prefill = torch.inference_mode()(functools.partial(model, tokens, logits_to_keep=1))
        _, warm_seconds = timeit.repeat(run_prefill, number=1, repeat=2)
        durations.append(warm_seconds)
    return {"transformers": {PREFILL: LONG_PROMPT_LEN / min(durations)}}


def time_first_output(*python_arguments: str) -> float:
    start_time = time.perf_counter()
    command = [sys.executable, *python_arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.read(1), process.communicate()[1]
        seconds = time.perf_counter() - start_time
        process.communicate()
    return seconds


def time_startup() -> Results:
    generate = ["-m", "moejax", "generate", GRANITE, "Why is the sky blue?", "--max-tokens", "2"]
    time_first_output(*generate)  # fills the compilation cache
    commands = {
        "moejax generate, to the first token": generate,
        "moejax --help": ["-m", "moejax", "--help"],
        "import moejax": ["-uc", "import moejax; print()"],
        "import moejax, and Engine": ["-uc", "from moejax import Engine; print()"],
        "import its dependencies": ["-uc", "import flax.nnx, tensorstore, tokenizers; print()"],
    }
    durations = {name: time_first_output(*command) for name, command in commands.items()}
    return {DETAILS: {f"{name}, seconds": seconds for name, seconds in durations.items()}}


def prepare_model_file(llama_cpp: LlamaCpp, work_directory: Path, model_key: str) -> Path:
    model_file = work_directory / f"{model_key}.gguf"
    partial_file = model_file.with_suffix(".partial")
    if model_file.exists():
        return model_file
    if model_key == "20b":
        run_in_subprocess(write_random_gguf, model_file, moejax.GptOssConfig())
        return model_file
    if model_key == "bf16":
        llama_cpp.convert_checkpoint(Path(snapshot_download(GRANITE)), partial_file)
    else:
        llama_cpp.quantize_file(prepare_model_file(llama_cpp, work_directory, "bf16"), partial_file)
    return partial_file.rename(model_file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=MODEL_NAMES, default=list(MODEL_NAMES))
    parser.add_argument("--depth", type=int, default=8192, help="the 20b's long context, or 0")
    options = parser.parse_args()
    work_directory = options.directory.resolve()
    llama_cpp = LlamaCpp(work_directory)
    report = Report()
    for model_key in options.models:
        model_file = prepare_model_file(llama_cpp, work_directory, model_key)
        add_results = functools.partial(report.add_results, MODEL_NAMES[model_key])
        # The engines alternate, because a shared machine's speed drifts.
        for round_index in range(options.rounds):
            is_20b = model_key == "20b"
            context_len = options.depth if is_20b and round_index == 0 else 0
            add_results(time_llama_cpp(llama_cpp, model_file, is_20b, context_len))
            add_results(run_in_subprocess(time_moejax, model_file, is_20b, context_len))
            if model_key == "bf16":
                add_results(run_in_subprocess(time_transformers))
                add_results(time_startup())
    print(report.format_table())
    report.save_plot(work_directory / "performance.png")


if __name__ == "__main__":
    main()
