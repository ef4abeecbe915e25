"""Attention whose mask is known at compile time, through JAX's splash attention kernel."""

import functools
import math
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moejax.ops.online_softmax import compute_vjp
from moejax.ops.operands import AttentionGradients, AttentionGradOperands, AttentionOperands
from moejax.ops.tiling import pad_array_to_shape
from moejax.utils.math import round_up

_MIN_BLOCK_SIZE = 128
_MAX_BLOCK_SIZE = 512
_MAX_WINDOW_BLOCK_SIZE = 256


def is_supported(operands: AttentionOperands) -> bool:
    has_full_block = operands.query.shape[1] >= _MIN_BLOCK_SIZE
    return not operands.bidirectional and has_full_block and operands.relative_bias is None


def attention(
    operands: AttentionOperands, *, interpret: bool
) -> Float[Array, "batch query_len num_heads head_dim"]:
    """Computes attention for queries that align with the last keys."""
    query = operands.query
    window = operands.window
    _, query_len, num_heads, head_dim = query.shape
    kv_len = operands.keys.shape[2]
    padded_query_len = round_up(query_len, _MIN_BLOCK_SIZE)
    padded_kv_len = round_up(kv_len, _MIN_BLOCK_SIZE)

    left_window = None if window is None else window - 1  # Splash excludes the query's own key.
    mask = splash.LocalMask(
        (padded_query_len, padded_kv_len), (left_window, 0), offset=kv_len - query_len
    )
    max_block_size = _MAX_BLOCK_SIZE if window is None else _MAX_WINDOW_BLOCK_SIZE
    block_q = math.gcd(padded_query_len, max_block_size)
    block_kv = math.gcd(padded_kv_len, max_block_size)
    block_sizes = splash.BlockSizes(
        block_q=block_q,
        block_kv=block_kv,
        block_q_dkv=block_q,
        block_kv_dkv=block_kv,
        block_q_dq=block_q,
        block_kv_dq=block_kv,
    )
    call_kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * num_heads), block_sizes=block_sizes, interpret=interpret
    )
    # Splash takes prescaled queries. In bfloat16, only scaling by a power of two is exact.
    is_power_of_two = math.frexp(operands.scale)[0] == 0.5
    kernel_dtype = query.dtype if is_power_of_two else jnp.float32

    def attend_batch_row(queries: Array, keys: Array, values: Array, kv_start: Array) -> Array:
        if kv_start.ndim:
            segment_ids = splash.SegmentIds(
                q=pad_array_to_shape(kv_start, padded_query_len),
                kv=pad_array_to_shape(kv_start, padded_kv_len),
            )
        else:
            key_mask = (jnp.arange(padded_kv_len) >= kv_start).astype(jnp.int32)
            segment_ids = splash.SegmentIds(q=jnp.ones(padded_query_len, jnp.int32), kv=key_mask)
        return call_kernel(queries, keys, values, segment_ids, operands.sinks)

    def prepare_operand(array: Array, padded_len: int) -> Array:
        array = array.astype(kernel_dtype)
        return pad_array_to_shape(array, padded_len, head_dim)

    queries = prepare_operand(query.swapaxes(1, 2), padded_query_len) * operands.scale
    keys = prepare_operand(operands.keys, padded_kv_len)
    values = prepare_operand(operands.values, padded_kv_len)
    with _set_matmul_precision(query.dtype):
        output = jax.vmap(attend_batch_row)(queries, keys, values, operands.kv_start)
    return output[:, :, :query_len].swapaxes(1, 2).astype(jnp.float32)


def attention_grad(operands: AttentionGradOperands, *, interpret: bool) -> AttentionGradients:
    """Computes the gradients of `attention` with splash's backward kernels."""
    with _set_matmul_precision(operands.forward.query.dtype):
        return compute_vjp(functools.partial(attention, interpret=interpret), operands)


def _set_matmul_precision(dtype: DTypeLike) -> AbstractContextManager:
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default")
