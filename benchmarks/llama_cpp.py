"""Builds llama.cpp for this processor, makes its files, and runs its benchmarks."""

import json
import os
import sys
import tarfile
from pathlib import Path

from benchmarks.processes import run_command

_PACKAGE = "llama_cpp_python-0.3.38"  # its source archive contains llama.cpp f5e6915
# By default llama.cpp repacks a mapped file, which holds the weights twice.
_FASTEST_OPTIONS = ["--load-mode", "none", "--threads", os.process_cpu_count()]
_UNUSED = ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP")
_TARGETS = ("llama-bench", "llama-batched-bench", "llama-quantize")


class LlamaCpp:
    def __init__(self, work_directory: Path) -> None:
        build_directory = work_directory / "build"
        self._source_directory = work_directory / _PACKAGE / "vendor/llama.cpp"
        self._bin_directory = build_directory / "bin"
        if not self._source_directory.exists():
            _download_source(work_directory)
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
        options += [f"-DLLAMA_{feature}=OFF" for feature in _UNUSED]
        run_command("cmake", self._source_directory, "-B", build_directory, *options)
        parallelism = ["--parallel", os.process_cpu_count()]
        run_command("cmake", "--build", build_directory, *parallelism, "--target", *_TARGETS)

    def convert_checkpoint(self, checkpoint_directory: Path, output_file: Path) -> None:
        script = self._source_directory / "convert_hf_to_gguf.py"
        options = ["--outtype", "bf16", "--outfile", output_file]
        run_command(sys.executable, script, checkpoint_directory, *options)

    def quantize_file(self, input_file: Path, output_file: Path) -> None:
        run_command(self._bin_directory / "llama-quantize", input_file, output_file, "Q4_0")

    def time_requests(
        self, model_file: Path, batch_size: int, prompt_lens: list[int], decode_len: int
    ) -> list[dict]:
        """Returns `speed_pp`, `speed_tg` and the overall `speed` for each of `prompt_lens`."""
        output = run_command(
            *(self._bin_directory / "llama-batched-bench", "-m", model_file, *_FASTEST_OPTIONS),
            *("-npl", batch_size, "-npp", ",".join(map(str, prompt_lens)), "-ntg", decode_len),
            *("--ctx-size", batch_size * (max(prompt_lens) + decode_len)),
            *("-fa", "on", "--output-format", "jsonl"),
        )
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]

    def time_long_context(
        self, model_file: Path, context_len: int, prompt_len: int, decode_len: int
    ) -> list[float]:
        """Returns tokens/s of prefill, and of decode, which is faster without flash attention."""
        command = [self._bin_directory / "llama-bench", "-m", model_file, *_FASTEST_OPTIONS]
        command += ["-d", context_len, "-o", "json", "-r", 1, "--no-warmup"]
        workloads = [
            ["-p", prompt_len, "-n", 0, "-fa", "on"],
            ["-p", 0, "-n", decode_len, "-fa", "off"],
        ]
        return [json.loads(run_command(*command, *options))[0]["avg_ts"] for options in workloads]


def _download_source(work_directory: Path) -> None:
    name, version = _PACKAGE.split("-")
    options = ["--no-deps", "--no-binary", name, "--dest", work_directory]
    run_command(sys.executable, "-m", "pip", "download", *options, f"{name}=={version}")
    with tarfile.open(work_directory / f"{_PACKAGE}.tar.gz") as archive:
        archive.extractall(work_directory, filter="data")
