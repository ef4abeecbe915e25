"""Attention in XLA, block by block with an online softmax.

Einsum letters: b batch, t query, s key, k KV head, g query head within a KV head, d head
dimension, r the rank of the relative position bias.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moejax.ops import online_softmax
from moejax.ops.kernel_table import Backend
from moejax.ops.operands import (
    AttentionGradients,
    AttentionGradOperands,
    AttentionOperands,
    PagedAttentionOperands,
)
from moejax.ops.query_tiles import run_on_query_tiles
from moejax.ops.xla.matmul import get_precision
from moejax.utils.math import ceil_div

_MAX_BLOCK_Q = 128
_MAX_BLOCK_KV = 256
_MAX_SCORES_PER_HEAD = 1 << 16
# On a GPU the host synchronizes on each loop condition. A decode step therefore reads this many
# keys at once over all rows, and has no loop if its block tables hold no more.
_GPU_DECODE_KEYS = 1 << 16
_MAX_DECODE_QUERY_LEN = 8


def attention(
    operands: AttentionOperands, backend: Backend | None, *, static_trip_count: bool = False
) -> Float[Array, "batch query_len num_heads head_dim"]:
    """Computes attention in float32.

    Args:
        operands: The op's operands.
        backend: The backend that the call is lowered for.
        static_trip_count: Whether the key loop skips masked blocks instead of ending early, which
            makes it differentiable.
    """
    window = operands.window
    relative_bias = operands.relative_bias
    dtype = operands.query.dtype
    batch, query_len, num_heads, head_dim = operands.query.shape
    _, num_kv_heads, page_size, _ = operands.keys.shape
    kv_len = operands.kv_len
    page_table = operands.page_table
    group_size = num_heads // num_kv_heads
    block_q = min(query_len, _MAX_BLOCK_Q)
    block_kv = min(kv_len, _MAX_BLOCK_KV)
    if page_table:  # whose query tiles are all scored at once
        block_kv = min(block_kv, max(_MAX_SCORES_PER_HEAD // (batch * block_q), page_size))
    if backend == "gpu" and query_len <= _MAX_DECODE_QUERY_LEN:
        block_kv = min(kv_len, max(block_kv, _GPU_DECODE_KEYS // batch))
    if page_table:
        block_kv -= block_kv % page_size
    elif window:
        block_kv = min(block_kv, window + block_q - 1)
    einsum = functools.partial(
        jnp.einsum, precision=get_precision(dtype), preferred_element_type=jnp.float32
    )

    def read_kv_block(block_start: Array) -> list[Array]:
        if page_table is None:
            arrays = (operands.keys, operands.values)
            return [lax.dynamic_slice_in_dim(array, block_start, block_kv, 2) for array in arrays]
        page_indices = block_start.reshape(-1, 1) // page_size + jnp.arange(block_kv // page_size)
        page_ids = page_table.block_tables[page_table.table_ids[:, None], page_indices]
        pages = operands.keys[page_ids[:, None], jnp.arange(num_kv_heads)[:, None]]
        bits = pages.reshape(batch, num_kv_heads, block_kv, 2 * head_dim)
        return jnp.split(online_softmax.bitcast_to_float(bits, dtype), 2, axis=-1)

    def attend_query_block(queries: Array, q_start: Array) -> Array:
        def slice_query_block(per_query: Array) -> Array:
            return per_query.at[:, q_start + jnp.arange(block_q)].get(mode="clip")

        query_index = (operands.q_offset[:, None] + q_start + jnp.arange(block_q))[..., None]
        if operands.kv_start.ndim == 2:
            kv_start = slice_query_block(operands.kv_start)
        else:
            kv_start = operands.kv_start[:, None]
        first_key = jnp.int32(0)
        if window and page_table:  # each row has its own position, and starts at its own page
            first_key = jnp.maximum(query_index[:, :1] - window + 1, 0) // page_size * page_size
        elif window:
            first_key = jnp.maximum(query_index.min() - window + 1, 0)
        if relative_bias:
            bias_queries = slice_query_block(relative_bias.queries)
            bias_queries = bias_queries.reshape(*queries.shape[:-1], -1)
        num_kv_blocks = ceil_div((jnp.minimum(query_index + 1, kv_len) - first_key).max(), block_kv)

        def add_kv_block(block_index: Array, state: tuple) -> tuple:
            running_max, running_sum, accumulator = state
            # The last block is shifted back to fit, and the keys that it repeats are masked.
            first_new_key = first_key + block_index * block_kv
            block_start = jnp.minimum(first_new_key, kv_len - block_kv)
            key_index = block_start + jnp.arange(block_kv)
            mask_start = jnp.maximum(kv_start[..., None], first_new_key)
            mask = online_softmax.make_causal_mask(key_index, query_index, mask_start, window)
            keys, values = read_kv_block(block_start)
            scores = operands.scale * einsum("btkgd,bksd->bkgts", queries, keys)
            if relative_bias:
                relative_distance = jnp.abs(query_index - key_index)
                table = relative_bias.table.T.at[relative_distance].get(mode="fill", fill_value=0)
                scores += jnp.einsum("btkgr,btsr->bkgts", bias_queries, table, precision="highest")
            running_max, running_sum, probs, rescale = online_softmax.update_online_softmax(
                running_max, running_sum, scores, mask[:, None, None]
            )
            block_output = einsum("bkgts,bksd->bkgtd", probs.astype(dtype), values)
            return running_max, running_sum, accumulator * rescale + block_output

        def add_unmasked_kv_block(block_index: Array, state: tuple) -> tuple:
            is_unmasked = block_index < num_kv_blocks
            return lax.cond(is_unmasked, add_kv_block, lambda _, state: state, block_index, state)

        # The sink is the softmax's first term: a score with no value vector.
        row_shape = (batch, num_kv_heads, group_size, block_q)
        state = (
            jnp.broadcast_to(operands.sinks.reshape(num_kv_heads, -1, 1, 1), (*row_shape, 1)),
            jnp.ones((*row_shape, 1), jnp.float32),
            jnp.zeros((*row_shape, head_dim), jnp.float32),
        )
        if block_kv == kv_len:
            state = add_kv_block(jnp.int32(0), state)
        elif static_trip_count:
            state = lax.fori_loop(0, ceil_div(kv_len, block_kv), add_unmasked_kv_block, state)
        else:
            state = lax.fori_loop(0, num_kv_blocks, add_kv_block, state)
        _, running_sum, accumulator = state
        output = jnp.moveaxis(accumulator / running_sum, 3, 1)
        return output.reshape(batch, block_q, num_heads, head_dim)

    queries = operands.query.reshape(batch, query_len, num_kv_heads, group_size, head_dim)
    if query_len == block_q:
        return attend_query_block(queries, jnp.int32(0))
    q_starts = jnp.arange(0, query_len, block_q)
    queries = jnp.pad(queries, [(0, 0), (0, -query_len % block_q), (0, 0), (0, 0), (0, 0)])
    query_blocks = queries.reshape(batch, len(q_starts), block_q, *queries.shape[2:]).swapaxes(0, 1)
    output = lax.map(
        lambda arguments: jax.checkpoint(attend_query_block)(*arguments), (query_blocks, q_starts)
    )
    return output.swapaxes(0, 1).reshape(batch, -1, num_heads, head_dim)[:, :query_len]


def paged_attention(
    operands: PagedAttentionOperands, backend: Backend | None
) -> Float[Array, "num_tokens num_heads head_dim"]:
    return run_on_query_tiles(functools.partial(attention, backend=backend), operands)


def attention_grad(operands: AttentionGradOperands, backend: Backend | None) -> AttentionGradients:
    """Computes the gradients of `attention` by automatic differentiation."""
    forward = functools.partial(attention, backend=backend, static_trip_count=True)
    return online_softmax.compute_vjp(forward, operands)
