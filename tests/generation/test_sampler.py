"""Greedy selection, top-k and top-p sampling, and top log-probabilities."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax.generation.sampler import (
    SamplingMetadata,
    argmax,
    compute_top_logprobs,
    find_min_logits,
    plan_filter_passes,
    sample_tokens,
)


def test_sampler_has_no_branch_or_loop_on_gpu():
    metadata = SamplingMetadata.unpack(jnp.asarray(SamplingMetadata.make_greedy_metadata(2).pack()))
    arguments = (np.zeros((2, 9), np.float32), metadata, np.zeros(2, np.float32))
    for function in (find_min_logits, sample_tokens):
        module_text = jax.export.export(jax.jit(function), platforms=["cuda"])(
            *arguments
        ).mlir_module()
        assert "stablehlo.maximum" in module_text
        assert not re.search(r"stablehlo\.(while|case|if)\b", module_text)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "num_kept_tokens"),
    [
        (1.0, 0, 1.0, 6),
        (0.5, 0, 1.0, 6),
        (1.0, 3, 1.0, 3),
        (1.0, 0, 0.7, 3),  # the token that crosses top_p is kept
        (1.0, 3, 0.7, 2),  # top_p applies to what top_k kept
        (0.5, 0, 0.7, 2),  # top_p applies after the temperature
    ],
)
def test_samples_follow_filtered_distribution(temperature, top_k, top_p, num_kept_tokens):
    num_samples = 40_000
    probabilities = np.array([0.1, 0.4, 0.04, 0.25, 0.15, 0.06])
    is_kept = probabilities >= np.sort(probabilities)[-num_kept_tokens]
    expected = np.where(is_kept, probabilities ** (1 / temperature), 0)
    metadata = SamplingMetadata(
        temperature=np.full(num_samples, temperature),
        top_k=np.full(num_samples, top_k),
        top_p=np.full(num_samples, top_p),
        key=np.random.default_rng(0).integers(1 << 32, size=(num_samples, 2), dtype=np.uint32),
    )
    token_ids = [0, 5, 127, 128, 200, 259]  # within and across the sampler's blocks
    logits = np.full((num_samples, 260), -np.inf, np.float32)
    logits[:, token_ids] = np.log(probabilities) + 3

    min_logits = np.full(num_samples, -np.inf, np.float32)
    for pass_metadata in plan_filter_passes(metadata):
        min_logits = jax.jit(find_min_logits)(logits, pass_metadata, min_logits)
    samples = jax.jit(sample_tokens)(logits, metadata, min_logits)
    assert np.isin(samples, token_ids).all()
    frequencies = np.bincount(samples, minlength=260)[token_ids] / num_samples
    np.testing.assert_array_equal(frequencies > 0, is_kept)
    # The tolerance is four standard deviations.
    np.testing.assert_allclose(frequencies, expected / expected.sum(), atol=0.01)


@pytest.mark.parametrize("vocab_size", [1, 127, 128, 129, 1000])
def test_argmax_returns_first_maximum(vocab_size):
    scores = np.random.default_rng(0).integers(-200, 0, (20, vocab_size)).astype(np.float32)
    scores[0] = -1
    scores[1, :-1] = -np.inf
    scores[2, -1] = 1
    np.testing.assert_array_equal(jax.jit(argmax)(scores), scores.argmax(axis=1))


@pytest.mark.parametrize("vocab_size", [5, 128, 129, 5000])
def test_top_logprobs_are_most_likely_tokens_in_order(vocab_size):
    logits = np.random.default_rng(0).integers(-40, 0, (9, vocab_size)).astype(np.float32)
    _, _, token_ids = jax.jit(compute_top_logprobs)(logits, np.zeros(9, np.int32))
    expected_ids = np.argsort(-logits, axis=1, kind="stable")[:, :20]
    np.testing.assert_array_equal(
        np.take_along_axis(logits, token_ids, axis=1),
        np.take_along_axis(logits, expected_ids, axis=1),
    )
    np.testing.assert_array_equal(token_ids[:, 0], expected_ids[:, 0])
