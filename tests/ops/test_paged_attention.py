"""Every implementation of `paged_attention` matches the reference on contiguous keys."""

import functools

import jax
import jax.numpy as jnp
import pytest

from moejax.ops.attention import paged_attention
from moejax.ops.testing import get_expected_paged_attention_kernel, make_paged_attention_case
from moejax.ops.xla import attention as xla_attention
from tests.support.helpers import INTERPRETED_KERNELS
from tests.support.kernels import (
    ACCELERATOR_KERNELS,
    assert_close,
    expect_kernels,
    skip_unsupported_case,
)

DECODE_ROWS = [(599, 1), (0, 1), (64, 1), (0, 0)]  # context length, query length
MIXED_ROWS = [(63, 1), (0, 0), (130, 4), (300, 27)]


@pytest.mark.parametrize(
    "kernels", ["cpu", "portable", *INTERPRETED_KERNELS, *ACCELERATOR_KERNELS], indirect=True
)
@pytest.mark.parametrize(
    ("dtype", "rows", "head_sizes", "num_tokens", "window"),
    [
        (jnp.bfloat16, DECODE_ROWS, (16, 2, 64), 4, None),
        (jnp.float32, DECODE_ROWS, (6, 3, 10), 4, 5),
        (jnp.bfloat16, MIXED_ROWS, (16, 2, 64), 36, 128),
        (jnp.float32, MIXED_ROWS, (2, 1, 80), 32, None),
    ],
    ids=["decode", "odd-window", "mixed-window", "mixed"],
)
def test_paged_attention_matches_reference(kernels, dtype, rows, head_sizes, num_tokens, window):
    operands, expected = make_paged_attention_case(
        dtype, rows, head_sizes, num_tokens=num_tokens, window=window
    )
    expected_kernel = get_expected_paged_attention_kernel(kernels, operands)
    with expect_kernels(paged_attention=expected_kernel):
        actual = jax.jit(functools.partial(paged_attention, kernels=kernels))(operands)
    # In bfloat16, each probability is rounded by up to 2 ** -8 of its value.
    assert_close(actual, expected, 1e-5 if dtype == jnp.float32 else 2**-8)
    skip_unsupported_case(kernels, expected_kernel)


@pytest.mark.parametrize("window", [None, 128])
def test_xla_fallback_matches_reference_when_specialized_for_gpu_decode(window):
    operands, expected = make_paged_attention_case(
        jnp.float32, DECODE_ROWS, (4, 2, 16), num_tokens=4, window=window
    )
    actual = jax.jit(xla_attention.paged_attention, static_argnums=1)(operands, "gpu")
    assert_close(actual, expected, 1e-5)
