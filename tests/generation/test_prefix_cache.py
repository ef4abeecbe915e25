"""Prompts that start from a cached prefix give the results of an uncached forward pass."""

import pytest

import moejax
from moejax.layers.kv_cache import get_attention_group
from tests.support.cases import TINY_DIRECTORY
from tests.support.generation import (
    SHORT_RUN,
    assert_matches_uncached_forward,
    generate_verified_completion,
    get_cache_managers,
    make_random_prompt,
)


def test_prefix_cache_continues_previous_turn_beyond_window(tiny_model):
    engine = moejax.Engine(tiny_model)
    first_prompt = make_random_prompt(0, 150)
    answer = generate_verified_completion(engine, first_prompt).tokens
    second_prompt = first_prompt + answer + make_random_prompt(1, 9)
    assert generate_verified_completion(engine, second_prompt).reused == 155
    assert engine.statistics.reused == 155
    assert engine.statistics.prefill.tokens == 10


def test_prefix_cache_resumes_from_earlier_prompt_after_reasoning_is_dropped(tiny_model):
    """The reasoning spans two tool calls, each of which has its own prompt."""
    engine = moejax.Engine(tiny_model)
    question = make_random_prompt(0, 150)
    prompt = question
    for seed in (1, 2, 3):
        reasoning = generate_verified_completion(engine, prompt, max_tokens=40).tokens
        prompt = prompt + reasoning + make_random_prompt(seed, 9)
    assert generate_verified_completion(engine, question + make_random_prompt(7, 12)).reused == 150


def test_prefix_cache_resumes_where_windows_were_kept(tiny_model):
    engine = moejax.Engine(tiny_model, chunk_size=64)
    prompts = [make_random_prompt(0, 100) + make_random_prompt(seed, 220) for seed in (1, 2, 3)]
    reused_counts = [generate_verified_completion(engine, prompt).reused for prompt in prompts]
    assert reused_counts == [0, 100, 100]


@pytest.mark.slow
def test_prefix_cache_reuses_any_prefix_without_window(make_checkpoint):
    engine = moejax.Engine.load(make_checkpoint("granite"), mesh="data=1", dtype="float32")
    prompts = [
        [token % 99 for token in make_random_prompt(0, 100) + make_random_prompt(seed, 40)]
        for seed in (1, 2)
    ]
    prompts.append(prompts[0][:50])
    assert [generate_verified_completion(engine, prompt).reused for prompt in prompts] == [
        0,
        100,
        49,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["data=1", "data=2,tensor=2"])
def test_prompts_of_one_call_prefill_common_prefix_once(tiny_model, mesh):
    engine = moejax.Engine.load(TINY_DIRECTORY / "hf", mesh=mesh, dtype="float32")
    prompts = [make_random_prompt(0, 300) + make_random_prompt(seed, 10) for seed in (1, 2, 3, 4)]
    completions = engine.generate(prompts, logprobs=0, **SHORT_RUN)
    for prompt, completion in zip(prompts, completions, strict=True):
        assert_matches_uncached_forward(tiny_model, prompt, completion)
    assert engine.statistics.prefill.tokens == 340


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 70])
def test_eight_completions_share_one_prefill(tiny_model, length):
    engine = moejax.Engine(tiny_model, batch_size=4)
    prompt = make_random_prompt(0, length)
    settings = {"temperature": 1.5, "seed": 3, **SHORT_RUN}
    completions = engine.generate([prompt], n=8, **settings)
    assert engine.statistics.prefill.tokens == length
    assert len({tuple(completion.tokens) for completion in completions}) == 8
    assert completions == moejax.Engine(tiny_model, batch_size=1).generate([prompt] * 8, **settings)
    assert completions[:1] == moejax.Engine(tiny_model).generate([prompt], **settings)


@pytest.mark.slow
def test_repeated_call_skips_prefill_and_is_identical_in_bfloat16():
    engine = moejax.Engine.load(TINY_DIRECTORY / "hf", mesh="data=1", dtype="bfloat16")
    prompts = [make_random_prompt(0, 90)]
    settings = {"max_tokens": 30, "temperature": 1.0, "seed": 0, "logprobs": 2}
    expected = engine.generate(prompts, **settings)
    assert engine.generate(prompts, **settings) == expected
    assert engine.statistics.reused == 90
    assert engine.statistics.prefill.tokens == 0


@pytest.mark.slow
def test_alternating_conversations_each_keep_their_prefix(tiny_model):
    engine = moejax.Engine(tiny_model)
    prompts = [make_random_prompt(0, 40), make_random_prompt(1, 50)]
    for prompt in prompts:
        prompt += generate_verified_completion(engine, prompt).tokens + make_random_prompt(2, 5)
    assert [generate_verified_completion(engine, prompt).reused for prompt in prompts] == [45, 55]


def test_requests_that_share_a_prompt_store_it_once(tiny_model):
    engine = moejax.Engine(tiny_model, batch_size=64, chunk_size=128)
    shared_prompt = make_random_prompt(0, 2000)
    prompts = [[*shared_prompt, index, index] for index in range(64)]
    stream = engine.stream(prompts, max_tokens=20, ignore_eos=True)
    started = set()
    while len(started) < 64:
        started.add(next(stream).index)
    [manager] = get_cache_managers(engine)
    allocator = manager.allocators[get_attention_group()]
    assert manager.num_running == 64
    # The prompt's 31 full pages are shared, and each sequence has its own copy of the last.
    assert allocator.num_pages - allocator.count_unpinned() == 31 + 64
    assert allocator.num_pages < 1.05 * (31 + 64)
    assert engine.statistics.prefill.tokens == 2000 + 64 * 2
