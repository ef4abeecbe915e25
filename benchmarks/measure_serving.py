"""Times n-gram speculative decoding, prefix reuse, and the server beside an offline batch.

python -m benchmarks.measure_serving [drafts] [turns] [turns-20b] [server] [--rounds 3]

It needs the dev dependency group, and 16 GB of memory for the 20b.
"""

import argparse
import asyncio
import colorsys
import inspect
import re
import shlex
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import numpy as np
import openai

import moejax

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CODE_EDITS: dict[str, Callable] = {
    "Rename the variable `maxc` to `brightest`": colorsys.rgb_to_hsv,
    "Rename the parameter `prefix` to `margin`": textwrap.indent,
    "Rename the function to `shell_quote`": shlex.quote,
}
PROSE_PROMPTS = [
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "Explain why the Roman Republic became an empire.",
    "Write a letter to a friend about a walk in the mountains.",
]
TOPICS = "bees tides maps bread glass chess comets rivers clocks silk owls salt rain ink moss jazz"
HISTORY_LEN = 2000
REASONING_LEN = 500
ANSWER_LEN = 40
QUESTION_LEN = 20
DECODE_LEN = 128


def make_messages(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def print_ratios(name: str, ratios: Sequence[float], details: str) -> None:
    print(f"{name}: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); {details}")


def measure_speculation(rounds: int) -> None:
    """The two engines alternate, because a shared machine's speed drifts."""
    baseline_engine = moejax.Engine.load(GRANITE, progress=False)
    draft_engine = moejax.Engine(baseline_engine.model, baseline_engine.tokenizer, draft="lookup")
    baseline_engine.warm_up()
    draft_engine.warm_up()
    edit_prompts = [
        f"{task}. Reply with the whole function.\n\n```python\n{inspect.getsource(function)}```"
        for task, function in CODE_EDITS.items()
    ]

    def measure_decode_speed(engine: moejax.Engine, prompt: str) -> float:
        engine.chat(make_messages(prompt), max_tokens=256)
        return engine.statistics.decode.tokens_per_second

    engines = baseline_engine, draft_engine
    for prompt in edit_prompts + PROSE_PROMPTS:
        pairs = [
            [measure_decode_speed(engine, prompt) for engine in engines] for _ in range(rounds)
        ]
        statistics = draft_engine.statistics
        details = (
            f"{np.median(pairs, axis=0).round(1)} tokens/s; "
            f"{statistics.accepted} of {statistics.drafted} draft tokens were accepted"
        )
        ratios = [draft_speed / baseline_speed for baseline_speed, draft_speed in pairs]
        print_ratios(f"lookup, {prompt[:36]}", ratios, details)


def time_first_token(engine: moejax.Engine, prompt: list[int]) -> float:
    start_time = time.perf_counter()
    engine.generate([prompt], max_tokens=1)
    return time.perf_counter() - start_time


def measure_prefix_reuse(model: moejax.LanguageModel, rounds: int, reasoning_len: int) -> None:
    """The second turn's prompt has the first turn's answer, without its reasoning."""
    engine = moejax.Engine(model)
    generator = np.random.default_rng(0)

    def time_second_turn() -> tuple[float, float]:
        history = generator.integers(40_000, size=HISTORY_LEN).tolist()
        question = generator.integers(40_000, size=QUESTION_LEN).tolist()
        [reply] = engine.generate([history], max_tokens=reasoning_len + ANSWER_LEN, ignore_eos=True)
        prompt = history + reply.tokens[reasoning_len:] + question
        warm_seconds = time_first_token(engine, prompt)
        engine.clear()
        return time_first_token(engine, prompt), warm_seconds

    time_second_turn()  # compiles
    pairs = [time_second_turn() for _ in range(rounds)]
    details = f"{np.median(pairs, axis=0).round(2)} seconds, cold and warm"
    ratios = [cold_seconds / warm_seconds for cold_seconds, warm_seconds in pairs]
    print_ratios(f"second turn, {model.config.model_type}", ratios, details)


def measure_granite_prefix_reuse(rounds: int) -> None:
    measure_prefix_reuse(moejax.load(GRANITE, progress=False), rounds, reasoning_len=0)


def measure_20b_prefix_reuse(rounds: int) -> None:
    model = moejax.random_model(moejax.GptOssConfig(), quantize="mxfp4")
    measure_prefix_reuse(model, rounds, REASONING_LEN)


async def stream_replies(base_url: str, conversations: list) -> None:
    async def stream_reply(client: openai.AsyncOpenAI, messages: Any) -> None:
        stream = await client.chat.completions.create(
            model="",
            messages=messages,
            stream=True,
            max_tokens=DECODE_LEN,
            temperature=0,
            extra_body={"ignore_eos": True},
        )
        async for _ in stream:
            pass

    async with openai.AsyncOpenAI(base_url=base_url, api_key="none") as client:
        await asyncio.gather(*(stream_reply(client, messages) for messages in conversations))


def measure_server(rounds: int) -> None:
    """Sixteen streaming clients run in this process, so they share the server's cores."""
    engine = moejax.Engine.load(GRANITE, progress=False)

    def measure_speeds(base_url: str, round_index: int) -> tuple[float, float]:
        texts = [f"{topic.title()}: write essay {round_index}." for topic in TOPICS.split()]
        conversations = list(map(make_messages, texts))
        token_count = len(conversations) * DECODE_LEN
        start_time = time.perf_counter()
        engine.generate(conversations, max_tokens=DECODE_LEN, ignore_eos=True)
        offline_end_time = time.perf_counter()
        asyncio.run(stream_replies(base_url, conversations))
        server_seconds = time.perf_counter() - offline_end_time
        return token_count / (offline_end_time - start_time), token_count / server_seconds

    command = [sys.executable, "-m", "moejax", "serve", GRANITE, "--port=0"]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = process.stderr or ()
            base_url = next(url for line in lines for url in re.findall(r"http://\S+", line))
            startup_seconds = time.perf_counter() - start_time
            measure_speeds(base_url, 0)  # compiles the offline engine's steps
            pairs = [measure_speeds(base_url, index) for index in range(1, rounds + 1)]
        finally:
            process.terminate()
    details = f"{np.median(pairs, axis=0).round(1)} tokens/s; ready in {startup_seconds:.0f} s"
    ratios = [server_speed / offline_speed for offline_speed, server_speed in pairs]
    print_ratios("server over offline", ratios, details)


def main() -> None:
    benchmarks = {
        "drafts": measure_speculation,
        "turns": measure_granite_prefix_reuse,
        "turns-20b": measure_20b_prefix_reuse,
        "server": measure_server,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=benchmarks, help="by default, all of them")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.names or benchmarks:
        benchmarks[name](options.rounds)


if __name__ == "__main__":
    main()
