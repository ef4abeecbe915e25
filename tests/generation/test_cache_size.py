"""The size of the KV cache, and the token buckets."""

import pytest

import moejax
from moejax.generation.cache_size import CacheSize, CacheSizer, plan_cache_growth
from moejax.generation.config import EngineConfig
from moejax.generation.step import StaticModelSpec
from moejax.generation.token_buckets import TokenBuckets
from tests.support.generation import make_sequence


@pytest.mark.parametrize("max_tokens", [1, 100])
def test_cache_is_within_15_percent_of_what_mixed_lengths_need(max_tokens):
    model = moejax.abstract_model(moejax.GptOssConfig(), mesh="data=1")
    config = EngineConfig(batch_size=64).build_scheduler_config(
        model.context.mesh_layout, 131072, 0
    )
    lengths = [32_000, *[500] * 63]
    sequences = [
        make_sequence([index] * length, max_tokens=max_tokens)
        for index, length in enumerate(lengths)
    ]
    model_spec, _ = StaticModelSpec.flatten_modules(model)
    sizer = CacheSizer(model_spec, config)
    cache_bytes = sizer.estimate_memory(sizer.get_required_size(sequences)).cache
    bytes_per_position = 12 * 2 * 8 * 64 * 2  # layers of one kind, K and V, heads, head_dim, bytes
    required_bytes = bytes_per_position * sum(length + max_tokens + 128 for length in lengths)
    assert required_bytes <= cache_bytes <= 1.15 * required_bytes


def test_cache_at_least_doubles_and_never_shrinks():
    current = CacheSize(num_slots=8, num_tokens=5000)
    assert plan_cache_growth(current, CacheSize(4, 4096)) == current
    assert plan_cache_growth(current, CacheSize(16, 5120)) == CacheSize(16, 10_000)


@pytest.mark.parametrize(
    ("token_budget", "expected"),
    [
        (2, [1, 2]),
        (100, [1, 4, 16, 64, 100]),
        (512, [1, 4, 16, 64, 128, 256, 512]),
        (2048, [1, 4, 16, 64, 128, 256, 512, 1024, 2048]),
        (16384, [1, 4, 16, 64, 512, 1024, 2048, 4096, 8192, 16384]),
    ],
)
def test_there_are_at_most_ten_buckets(token_budget, expected):
    assert TokenBuckets(token_budget).sizes == expected
