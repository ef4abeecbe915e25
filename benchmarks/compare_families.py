"""Times moondream2's text model beside llama.cpp, and Qwen3-ASR beside transformers.

python -m benchmarks.compare_families DIRECTORY [--rounds 5] [--models moondream2 Qwen3-ASR]

Both have full size and random weights. It needs cmake, a C++ compiler, torch, transformers and
matplotlib, and 5 GB in DIRECTORY.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as GGMLType
lazy import torch
lazy import transformers

import moejax
from benchmarks.compare_generation import time_llama_cpp, time_moejax
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.make_random_gguf import write_random_gguf
from benchmarks.processes import run_in_subprocess
from benchmarks.report import Report, Results
from moejax.media.audio import SAMPLE_RATE

MOONDREAM_CONFIG = moejax.PhiConfig(
    vocab_size=51200,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=24,
    num_attention_heads=32,
    num_key_value_heads=32,
    head_dim=64,
)
ASR_CONFIG = moejax.Qwen3AsrConfig.from_dict(
    {
        "vocab_size": 151936,
        "hidden_size": 512,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "audio_config": {
            "d_model": 640,
            "encoder_layers": 18,
            "encoder_attention_heads": 10,
            "encoder_ffn_dim": 2560,
            "downsample_hidden_size": 336,
        },
    }
)
CLIP_SECONDS = 30
AUDIO_TOKEN_COUNT = 390
TRANSCRIPT_LENS = {"30 s of audio, first token": 1, "30 s of audio, 100 tokens": 100}


def time_transcription(
    transcribe_clip: Callable[[np.ndarray, list[int], int], object],
) -> dict[str, float]:
    """Returns the seconds of audio that are transcribed per second, from samples to tokens."""
    generator = np.random.default_rng()
    speeds = {}
    for _ in range(2):  # the first pass compiles, and the second replaces its results
        for workload, transcript_len in TRANSCRIPT_LENS.items():
            clip = generator.normal(0, 0.1, CLIP_SECONDS * SAMPLE_RATE).astype(np.float32)
            text_tokens = generator.integers(1000, size=15).tolist()
            audio_tokens = [ASR_CONFIG.audio_token_id] * AUDIO_TOKEN_COUNT
            prompt = [*text_tokens[:9], *audio_tokens, *text_tokens[9:]]
            start_time = time.perf_counter()
            transcribe_clip(clip, prompt, transcript_len)
            speeds[workload] = CLIP_SECONDS / (time.perf_counter() - start_time)
    return speeds


def time_moejax_asr(checkpoint_directory: Path) -> Results:
    engine = moejax.Engine(moejax.load(checkpoint_directory, progress=False))

    def transcribe_clip(clip: np.ndarray, prompt: list[int], transcript_len: int) -> object:
        return engine.generate([prompt], audio=clip, max_tokens=transcript_len, ignore_eos=True)

    return {"moejax": time_transcription(transcribe_clip)}


def time_transformers_asr(checkpoint_directory: Path) -> Results:
    """Returns, for each workload, the faster of bfloat16 and float32."""
    extract_features = transformers.Qwen3ASRFeatureExtractor()

    def time_dtype(dtype: torch.dtype) -> dict[str, float]:
        model = transformers.Qwen3ASRForConditionalGeneration.from_pretrained(
            checkpoint_directory, dtype=dtype
        )

        def transcribe_clip(clip: np.ndarray, prompt: list[int], transcript_len: int) -> object:
            features = extract_features(
                clip, sampling_rate=SAMPLE_RATE, padding=True, return_attention_mask=True
            )
            return model.generate(
                input_ids=torch.tensor([prompt]),
                input_features=features.input_features.to(dtype),
                input_features_mask=features.attention_mask,
                min_new_tokens=transcript_len,
                max_new_tokens=transcript_len,
            )

        return time_transcription(transcribe_clip)

    runs = [time_dtype(torch.bfloat16), time_dtype(torch.float32)]
    return {"transformers": {name: max(run[name] for run in runs) for name in TRANSCRIPT_LENS}}


def prepare_moondream_jobs(work_directory: Path) -> list[Callable[[], Results]]:
    llama_cpp = LlamaCpp(work_directory)
    model_file = work_directory / "moondream2.gguf"
    if not model_file.exists():
        float16_file = work_directory / "moondream2-f16.gguf"
        partial_file = model_file.with_suffix(".partial")
        write_random_gguf(float16_file, MOONDREAM_CONFIG, GGMLType.F16)
        llama_cpp.quantize_file(float16_file, partial_file)
        partial_file.rename(model_file)
        float16_file.unlink()
    return [
        functools.partial(time_llama_cpp, llama_cpp, model_file, False, 0),
        functools.partial(run_in_subprocess, time_moejax, model_file, False, 0),
    ]


def prepare_asr_jobs(work_directory: Path) -> list[Callable[[], Results]]:
    checkpoint_directory = work_directory / "qwen3-asr"
    if not checkpoint_directory.exists():
        moejax.save(moejax.random_model(ASR_CONFIG), checkpoint_directory, format="safetensors")
    return [
        functools.partial(run_in_subprocess, time_transformers_asr, checkpoint_directory),
        functools.partial(run_in_subprocess, time_moejax_asr, checkpoint_directory),
    ]


def main() -> None:
    job_factories = {"moondream2": prepare_moondream_jobs, "Qwen3-ASR": prepare_asr_jobs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", nargs="+", choices=job_factories, default=list(job_factories))
    options = parser.parse_args()
    report = Report()
    for model_name in options.models:
        jobs = job_factories[model_name](options.directory.resolve())
        for job in jobs * options.rounds:  # the engines alternate
            report.add_results(model_name, job())
    print(report.format_table())


if __name__ == "__main__":
    main()
