"""Every implementation of `attention` matches the reference implementation."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax.ops.attention import attention, bidirectional_attention, reference_attention
from moejax.ops.operands import RelativePositionBias
from moejax.ops.testing import get_expected_attention_kernel, make_attention_inputs
from tests.support.helpers import INTERPRETED_KERNELS
from tests.support.kernels import (
    ACCELERATOR_KERNELS,
    assert_close,
    expect_kernels,
    skip_unsupported_case,
)

all_backends = pytest.mark.parametrize(
    "kernels", ["cpu", "portable", *INTERPRETED_KERNELS, *ACCELERATOR_KERNELS], indirect=True
)
all_dtypes = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32], ids=["bf16", "f32"])


@all_backends
@all_dtypes
@pytest.mark.parametrize(
    ("sizes", "window", "has_sinks"),  # batch, query_len, kv_len, heads, KV heads, head_dim
    [
        ((2, 1, 1100, 16, 2, 64), None, True),  # Several key blocks, which share one sink.
        ((1, 1, 129, 2, 1, 64), 128, True),
        ((1, 1, 300, 64, 8, 64), None, True),  # gpt-oss's heads in a decode step.
        ((1, 16, 144, 64, 8, 64), 128, True),  # gpt-oss's heads in a prefill chunk.
        ((2, 37, 37, 6, 3, 10), 5, True),
        ((1, 300, 700, 8, 2, 16), None, False),
        ((1, 300, 700, 8, 1, 16), 128, True),
        ((1, 140, 900, 2, 2, 80), 600, False),
    ],
    ids=str,
)
def test_attention_matches_reference(kernels, dtype, sizes, window, has_sinks):
    query, keys, values, sinks = make_attention_inputs(dtype, *sizes)
    options = {"sinks": sinks if has_sinks else None, "scale": 0.3, "window": window}
    op = jax.jit(functools.partial(attention, kernels=kernels, **options))
    expected_kernel = get_expected_attention_kernel(kernels, query, keys)
    with expect_kernels(attention=expected_kernel):
        actual = op(query, keys, values)
    reference = jax.jit(functools.partial(reference_attention, **options))
    expected = reference(query.astype("f4"), keys.astype("f4"), values.astype("f4"))
    # In bfloat16, each probability is rounded by up to 2 ** -8 of its value.
    assert_close(actual, expected, 1e-5 if dtype == jnp.float32 else 2**-8)
    skip_unsupported_case(kernels, expected_kernel)


@all_backends
def test_attention_starts_at_first_key_of_each_row(kernels):
    query, keys, values, sinks = make_attention_inputs(jnp.float32, 2, 4, 600, 4, 2, 16)
    kv_start = np.array([0, 290])
    expected_kernel = get_expected_attention_kernel(kernels, query, keys)
    with expect_kernels(attention=expected_kernel):
        actual = attention(
            query, keys, values, sinks, scale=0.3, kernels=kernels, kv_start=kv_start
        )
    for row, start in enumerate(kv_start):
        index = np.s_[row : row + 1, :, start:]
        expected = reference_attention(
            query[row, None], keys[index], values[index], sinks, scale=0.3
        )
        assert_close(actual[row], expected[0], 1e-5)
    skip_unsupported_case(kernels, expected_kernel)


@all_backends
def test_window_of_128_covers_exactly_128_keys(kernels):
    query, keys, values, sinks = make_attention_inputs(jnp.float32, 1, 200, 200, 2, 1, 8)
    op = functools.partial(attention, scale=0.1, window=128, kernels=kernels)
    changed_values = values.copy()
    changed_values[:, :, 30] += 100
    expected_kernel = get_expected_attention_kernel(kernels, query, keys)
    with expect_kernels(attention=expected_kernel):
        change = np.abs(op(query, keys, changed_values, sinks) - op(query, keys, values, sinks))
    assert np.flatnonzero(change.max(axis=(0, 2, 3))).tolist() == list(range(30, 30 + 128))
    skip_unsupported_case(kernels, expected_kernel)


@all_backends
@pytest.mark.parametrize("has_sinks", [True, False])
def test_fully_masked_query_has_zero_output_and_finite_gradients(kernels, has_sinks):
    query, keys, values, sinks = make_attention_inputs(jnp.float32, 1, 6, 6, 2, 1, 8)
    op = functools.partial(
        attention,
        sinks=sinks if has_sinks else None,
        scale=1.0,
        kv_start=np.array([4]),
        kernels=kernels,
    )
    forward_kernel = get_expected_attention_kernel(kernels, query, keys)
    backward_kernel = get_expected_attention_kernel(kernels, query, keys, is_backward=True)
    with expect_kernels(attention=forward_kernel, attention_grad=backward_kernel):
        output, vjp = jax.vjp(op, query, keys, values)
        gradients = vjp(np.ones_like(output))
    assert (output[0, :4] == 0).all()
    assert (output[0, 4:] != 0).all()
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    skip_unsupported_case(kernels, forward_kernel)


@pytest.mark.slow
@all_backends
@pytest.mark.parametrize("window", [None, 20])
def test_attention_gradients_match_reference(kernels, window):
    inputs = make_attention_inputs(jnp.float32, 1, 300, 300, 4, 2, 8)

    def compute_gradients(op):
        def compute_loss(*inputs):
            return jnp.sin(op(*inputs, scale=0.3, window=window)).sum()

        return jax.jit(jax.grad(compute_loss, (0, 1, 2, 3)))(*inputs)

    forward_kernel = get_expected_attention_kernel(kernels, *inputs[:2])
    backward_kernel = get_expected_attention_kernel(kernels, *inputs[:2], is_backward=True)
    with expect_kernels(attention=forward_kernel, attention_grad=backward_kernel):
        gradients = compute_gradients(functools.partial(attention, kernels=kernels))
    for actual, expected in zip(gradients, compute_gradients(reference_attention), strict=True):
        assert_close(actual, expected, 1e-5)
    skip_unsupported_case(kernels, backward_kernel)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernels", ["cpu", "portable", "tpu-interpreted", *ACCELERATOR_KERNELS], indirect=True
)
@all_dtypes
@pytest.mark.parametrize("window", [None, 20])
def test_packed_sequences_match_separate_outputs_and_gradients(kernels, dtype, window):
    inputs = make_attention_inputs(dtype, 2, 600, 600, 6, 2, 24)
    boundaries = [[0, 7, 8, 600], [0, 140, 600]]  # One sequence is longer than a key block.
    kv_start = np.array([np.repeat(row[:-1], np.diff(row)) for row in boundaries])
    options = {"scale": 0.2, "window": window}

    def attend_each_segment(query, keys, values, sinks):
        def attend_sequence(row, start, stop):
            kv_index = np.s_[row, None, :, start:stop]
            sequence_query = query[row, None, start:stop]
            return reference_attention(
                sequence_query, keys[kv_index], values[kv_index], sinks, **options
            )

        def attend_row(row):
            ranges = itertools.pairwise(boundaries[row])
            return jnp.hstack([attend_sequence(row, start, stop) for start, stop in ranges])

        return jnp.vstack([attend_row(row) for row in range(len(boundaries))])

    @jax.jit(static_argnums=0)
    def compute_output_and_gradients(op, inputs):
        output, vjp = jax.vjp(op, *inputs)
        return output, *vjp(jnp.sin(jnp.arange(output.size)).reshape(output.shape))

    op = functools.partial(attention, kv_start=kv_start, kernels=kernels, **options)
    backward_kernel = get_expected_attention_kernel(kernels, *inputs[:2], is_backward=True)
    # A backend supports packed sequences if and only if it has the gradient kernel.
    forward_kernel = backward_kernel.removesuffix("_grad")
    with expect_kernels(attention=forward_kernel, attention_grad=backward_kernel):
        results = compute_output_and_gradients(op, inputs)
    float32_inputs = [array.astype("f4") for array in inputs]
    expected_results = compute_output_and_gradients(attend_each_segment, float32_inputs)
    for actual, expected in zip(results, expected_results, strict=True):
        # In bfloat16, the probabilities, their gradients and the result are each rounded.
        assert_close(actual, expected, 1e-5 if dtype == jnp.float32 else 2**-6)
    skip_unsupported_case(kernels, forward_kernel)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "expected_kernel"), [("cpu", "cpu_attention_grad"), ("portable", "xla")]
)
def test_attention_gradient_memory_is_linear_in_length(kernels, expected_kernel):
    def measure_temporary_bytes(seq_len):
        inputs = jax.eval_shape(
            lambda: make_attention_inputs(jnp.bfloat16, 1, seq_len, seq_len, 8, 2, 64)
        )
        gradient = jax.grad(lambda inputs: attention(*inputs, scale=0.1, kernels=kernels).sum())
        with expect_kernels(attention_grad=expected_kernel):
            lowered = jax.jit(gradient).lower(inputs)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(8192) < 4.5 * measure_temporary_bytes(2048) < 8 * 8192**2


@all_backends
def test_attention_propagates_nan(kernels):
    query, keys, values, sinks = make_attention_inputs(jnp.bfloat16, 1, 3, 3, 2, 1, 8)
    query[0, 1, 0, 0] = np.nan
    expected_kernel = get_expected_attention_kernel(kernels, query, keys)
    with expect_kernels(attention=expected_kernel):
        output = attention(query, keys, values, sinks, scale=1.0, kernels=kernels)
    assert np.isnan(output[0, 1, 0]).all()
    skip_unsupported_case(kernels, expected_kernel)


@pytest.mark.parametrize("kernels", ["cpu", *INTERPRETED_KERNELS])
def test_relative_bias_is_unsupported_by_every_kernel(kernels):
    inputs = make_attention_inputs(jnp.float32, 1, 128, 128, 2, 1, 8)
    bias = RelativePositionBias(jnp.asarray(inputs[0][..., :2]), jnp.asarray(inputs[1][0, 0, :2]))
    options = {"scale": 0.3, "relative_bias": bias}
    with expect_kernels(attention="xla"):
        actual = jax.jit(functools.partial(attention, kernels=kernels, **options))(*inputs)
    assert_close(actual, jax.jit(functools.partial(reference_attention, **options))(*inputs), 1e-5)


@pytest.mark.parametrize("kernels", INTERPRETED_KERNELS)
def test_bidirectional_attention_is_unsupported_by_accelerator_kernels(kernels):
    query, *_ = make_attention_inputs(jnp.float32, 1, 128, 128, 2, 2, 8)
    op = jax.jit(functools.partial(bidirectional_attention, scale=0.3, kernels=kernels))
    kv_lens = np.array([100], np.int32)
    with expect_kernels(attention="xla"):
        actual = op(query, query, query, kv_lens)
    expected = jax.nn.dot_product_attention(query, query[:, :100], query[:, :100], scale=0.3)
    assert_close(actual, expected, 1e-5)
