"""Seeded inputs for testing the ops, and the kernel that each backend is expected to select.

The expectations restate the kernels' coverage independently of their `is_supported` functions, so
that `moejax check` and the tests fail if a kernel starts to reject calls that it should run.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import ml_dtypes
import numpy as np
from jax.typing import DTypeLike

from moejax.ops.attention import reference_attention
from moejax.ops.operands import PagedAttentionOperands
from moejax.ops.registry import Kernels
from moejax.quant.scheme import MXFP4, Scheme
from moejax.quant.tensor import FLOAT4_MAGNITUDES, QuantizedTensor
from moejax.utils.math import ceil_div, round_up

WeightLayout = Literal["unquantized", "transposed"] | Scheme

_PAGE_SIZE = 64


def make_matmul_inputs(
    layout: WeightLayout,
    dtype: DTypeLike,
    num_tokens: int,
    top_k: int,
    num_groups: int,
    in_features: int,
    out_features: int,
) -> tuple[Any, Any, Any, Any]:
    """Returns the activations, the weights in `layout`, their float values, and the group ids."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((num_tokens, in_features), np.float32).astype(dtype)
    group_ids = rng.integers(-1, num_groups + 1, (num_tokens, top_k))  # Some are out of range.
    group_ids[0, 0] = 0
    shape = (num_groups, in_features, out_features)
    if isinstance(layout, Scheme):
        return x, *make_quantized_weights(layout, shape), group_ids
    float_weights = rng.standard_normal(shape, np.float32).astype(dtype)
    weights = float_weights.swapaxes(1, 2) if layout == "transposed" else float_weights
    return x, weights, float_weights, group_ids


def make_quantized_weights(
    scheme: Scheme, shape: tuple[int, int, int], scale_dtype: DTypeLike = ml_dtypes.bfloat16
) -> tuple[QuantizedTensor, np.ndarray]:
    """Returns random quantized weights and their float32 values.

    The values come from a lookup table, so they share no arithmetic with the kernels.
    """
    rng = np.random.default_rng(1)
    num_groups, in_features, out_features = shape
    padded_features = round_up(in_features, scheme.alignment)
    codes_shape = (num_groups, padded_features, out_features)
    codes = rng.integers(1 << scheme.bits, size=codes_shape, dtype=np.uint8)

    scales_shape = (num_groups, scheme.count_groups(padded_features), out_features)
    divisors = None
    code_values = np.array([*FLOAT4_MAGNITUDES, *np.negative(FLOAT4_MAGNITUDES)], np.float32)
    if scheme.mode == "mxfp4":
        scales = rng.integers(120, 130, scales_shape, np.uint8)
        float_scales = np.exp2(scales - np.float32(127))
    elif scheme.mode == "nvfp4":
        scales = rng.integers(0, 40, scales_shape, np.uint8)
        divisors = rng.uniform(1, 9, (num_groups, 1, out_features)).astype(np.float32)
        float_scales = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32) / divisors
    else:
        code_values = np.arange(1 << scheme.bits, dtype=np.float32) - scheme.zero_point
        # Some of these scales are subnormal in float16.
        scales = rng.normal(0, 1e-4, scales_shape).astype(scale_dtype)
        float_scales = scales.astype(np.float32)
    float_weights = code_values[codes].reshape(num_groups, -1, scheme.group, out_features)
    float_weights *= float_scales[:, :, None]
    biases = None
    if not scheme.symmetric:
        biases = rng.normal(0, 1e-4 * scheme.bits**2, scales_shape).astype(scale_dtype)
        float_weights += biases[:, :, None].astype(np.float32)
    words = _pack_codes(codes, scheme)
    weights = QuantizedTensor(words, scales, biases, divisors, shape=shape, scheme=scheme)
    return weights, float_weights.reshape(num_groups, -1, out_features)[:, :in_features]


def _pack_codes(codes: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Packs each output column's codes into a stream of uint32 words, lowest bits first."""
    num_groups, in_features, out_features = codes.shape
    words = np.zeros((num_groups, scheme.count_words(in_features) + 1, out_features), np.uint32)
    for code_index in range(in_features):
        word_index, shift = divmod(code_index * scheme.bits, 32)
        shifted_codes = codes[:, code_index].astype(np.uint64) << shift
        words[:, word_index] |= shifted_codes.astype(np.uint32)
        words[:, word_index + 1] |= (shifted_codes >> 32).astype(np.uint32)
    return words[:, :-1]


def make_attention_inputs(
    dtype: DTypeLike,
    batch: int,
    query_len: int,
    kv_len: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
) -> tuple[Any, Any, Any, Any]:
    """Returns the query, keys, values and sinks."""
    rng = np.random.default_rng(0)
    query = rng.normal(size=(batch, query_len, num_heads, head_dim)).astype(dtype)
    keys, values = rng.normal(size=(2, batch, num_kv_heads, kv_len, head_dim)).astype(dtype)
    sinks = rng.normal(2, 4, num_heads).astype(np.float32)
    return query, keys, values, sinks


def compute_relative_error(actual: Any, expected: Any) -> float:
    """Returns `max(abs(actual - expected)) / max(abs(expected))`, or NaN if either has a NaN."""
    actual = np.asarray(actual, np.float32)
    expected = np.asarray(expected, np.float32)
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def get_expected_matmul_kernel(
    kernels: Kernels,
    layout: WeightLayout,
    shape: tuple[int, int, int],
    *,
    is_backward: bool = False,
) -> str:
    """Returns the implementation that `grouped_matmul` should select, or "xla" if unsupported.

    Args:
        kernels: A value from `list_backends`, or an interpreted backend.
        layout: The layout of the weights.
        shape: `(num_groups, in_features, out_features)`.
        is_backward: Whether the call computes the gradient of `x`, which transposes the weights.
    """
    num_groups, in_features, out_features = shape
    scheme = layout if isinstance(layout, Scheme) else None
    is_transposed = (layout == "transposed") != is_backward
    is_mxfp4 = scheme == MXFP4 and not is_transposed
    has_unquantized_experts = scheme is None and num_groups > 1
    backend = _get_backend(kernels)
    if backend == "cpu" and (scheme is None or scheme.group % 16 == 0):
        return "cpu_matmul"
    if backend == "gpu":
        if layout == "transposed":
            in_features, out_features = out_features, in_features
        is_aligned = in_features % 8 == 0 and out_features % 64 == 0
        is_tileable = is_aligned or in_features * out_features <= 1 << 18
        if is_mxfp4 or (has_unquantized_experts and is_tileable and not is_transposed):
            return "gpu_matmul"
    if backend == "tpu" and is_mxfp4 and kernels != "auto":
        return "tpu_mxfp4_matmul"
    if backend == "tpu" and has_unquantized_experts:
        return "tpu_ragged_dot"
    return "xla"


def get_expected_attention_kernel(
    kernels: Kernels, query: Any, keys: Any, *, is_backward: bool = False
) -> str:
    """Returns the implementation that `attention` should select, or "xla" if unsupported.

    Args:
        kernels: A value from `list_backends`, or an interpreted backend.
        query: The queries of the call.
        keys: The keys of the call.
        is_backward: Whether to answer for `attention_grad`.
    """
    _, query_len, num_heads, head_dim = query.shape
    backend = _get_backend(kernels)
    if backend == "cpu" and num_heads // keys.shape[1] <= 96:
        if not is_backward and head_dim <= 512:
            return "cpu_attention"
        if is_backward and head_dim <= 96:
            return "cpu_attention_grad"
    if backend == "gpu" and not is_backward and head_dim * query.dtype.itemsize <= 512:
        return "gpu_attention"
    if backend == "tpu" and query_len >= 128:
        return "tpu_splash_attention_grad" if is_backward else "tpu_splash_attention"
    if backend == "tpu" and not is_backward and kernels != "auto":
        return "tpu_attention"
    return "xla"


def get_expected_paged_attention_kernel(kernels: Kernels, operands: PagedAttentionOperands) -> str:
    """Returns the implementation that `paged_attention` should select, or "xla" if unsupported."""
    # The kernels are those of `attention`, except for splash attention, which needs long rows.
    dense_kernel = get_expected_attention_kernel(kernels, operands.query[None, :1], operands.pages)
    return dense_kernel.replace("_attention", "_paged_attention")


def make_paged_attention_case(
    dtype: DTypeLike,
    rows: Sequence[tuple[int, int]],
    head_sizes: tuple[int, int, int],
    *,
    num_tokens: int,
    window: int | None = None,
) -> tuple[PagedAttentionOperands, np.ndarray]:
    """Returns random operands in shuffled pages, and the result of `reference_attention`.

    Args:
        dtype: The dtype of the queries, keys and values.
        rows: The context length and query length of each row.
        head_sizes: The number of heads, the number of KV heads, and `head_dim`.
        num_tokens: The number of tokens, including padding.
        window: The sliding window, or None.
    """
    num_heads, num_kv_heads, head_dim = head_sizes
    context_lens, query_lens = np.array(rows, np.int32).T
    query_starts = np.cumsum(query_lens, dtype=np.int32) - query_lens
    table_width = ceil_div(int(max(context_lens + query_lens)), _PAGE_SIZE) + 1
    query, keys, values, sinks = make_attention_inputs(
        dtype, len(rows), num_tokens, table_width * _PAGE_SIZE, *head_sizes
    )
    query = query[0]
    keys = keys.copy()
    scale = head_dim**-0.5
    run_reference = jax.jit(functools.partial(reference_attention, scale=scale, window=window))
    expected = np.zeros((num_tokens, num_heads, head_dim), np.float32)
    for row, (context_len, query_len) in enumerate(rows):
        kv_len = context_len + query_len
        keys[row, :, kv_len:] = np.nan  # as an earlier sequence may have left them
        if query_len:
            tokens = slice(query_starts[row], query_starts[row] + query_len)
            arrays = (query[tokens], keys[row, :, :kv_len], values[row, :, :kv_len])
            expected[tokens] = run_reference(*(x[None].astype(np.float32) for x in arrays), sinks)

    entries = np.concatenate([keys, values], axis=-1).view(f"u{keys.itemsize}")
    entries = entries.reshape(len(rows), num_kv_heads, table_width, _PAGE_SIZE, -1).swapaxes(1, 2)
    page_ids = np.random.default_rng(0).permutation(len(rows) * table_width).astype(np.int32)
    operands = PagedAttentionOperands(
        query=query,
        pages=jax.device_put(entries.reshape(-1, *entries.shape[2:])[np.argsort(page_ids)]),
        sinks=sinks,
        block_tables=jax.device_put(page_ids.reshape(len(rows), table_width)),
        query_starts=query_starts,
        query_lens=query_lens,
        q_offset=context_lens,
        kv_start=np.zeros_like(context_lens),
        scale=scale,
        window=window,
    )
    return jax.device_put(operands), expected


def _get_backend(kernels: Kernels) -> str | None:
    """Returns the backend whose kernels are enabled. `list_backends` has "auto" on accelerators."""
    if kernels == "auto":
        return "tpu" if jax.default_backend() == "tpu" else None
    return None if kernels == "portable" else kernels.removesuffix("-interpreted")
