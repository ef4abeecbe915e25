"""The mask, online softmax and head layout that the attention implementations share."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from moejax.ops.operands import AttentionGradients, AttentionGradOperands, AttentionOperands

MASK_VALUE = -1e30  # Finite, so that a fully masked query still has finite gradients.


def make_causal_mask(
    key_index: Array, query_index: Array, kv_start: Array, window: int | None
) -> Array:
    """Returns True where the query at `query_index` attends to the key at `key_index`."""
    mask = (key_index <= query_index) & (key_index >= kv_start)
    return mask if window is None else mask & (key_index > query_index - window)


def get_kv_block_range(
    first_query: Array, last_query: Array, kv_start: Array, window: int | None, block_kv: int
) -> tuple[Array, Array]:
    """Returns the first and the last key block, inclusive, that a block of queries attends to."""
    first_key = kv_start if window is None else jnp.maximum(kv_start, first_query - window + 1)
    first_key = jnp.minimum(jnp.maximum(first_key, 0), last_query)
    return lax.div(first_key, jnp.int32(block_kv)), lax.div(last_query, jnp.int32(block_kv))


def update_online_softmax(
    running_max: Array,
    running_sum: Array,
    scores: Float[Array, "*rows block_kv"],
    mask: Bool[Array, "*rows block_kv"],
) -> tuple[Array, Array, Float[Array, "*rows block_kv"], Array]:
    """Updates the online softmax state with one block of attention scores.

    Args:
        running_max: Maximum score of each row so far, `[*rows]` or `[*rows, 1]`.
        running_sum: Sum of `exp(score - running_max)` so far, with the same shape.
        scores: Scaled scores of this block.
        mask: True where the query attends to the key.

    Returns:
        The new `running_max`, the new `running_sum`, the block's unnormalized probabilities, and
        `exp(old_max - new_max)`, which rescales the accumulator.
    """
    keepdims = running_max.ndim == scores.ndim
    scores = jnp.where(mask, scores, MASK_VALUE)
    new_max = jnp.maximum(running_max, scores.max(axis=-1, keepdims=keepdims))
    probs = jnp.where(mask, jnp.exp(scores - broadcast_rows(new_max, scores)), 0)
    rescale = jnp.exp(running_max - new_max)
    new_sum = running_sum * rescale + probs.sum(axis=-1, keepdims=keepdims)
    return new_max, new_sum, probs, rescale


def broadcast_rows(row_values: Array, target: Array) -> Array:
    """Broadcasts one value per row to the shape of `target`."""
    return lax.broadcast_in_dim(row_values, target.shape, range(row_values.ndim))


def group_query_heads(
    query: Float[Array, "batch query_len num_heads head_dim"], num_kv_heads: int
) -> Float[Array, "batch num_kv_heads num_rows head_dim"]:
    """Makes the queries that share a KV head the rows of one matmul, ordered by position."""
    batch, query_len, _, head_dim = query.shape
    grouped = query.reshape(batch, query_len, num_kv_heads, -1, head_dim)
    return grouped.swapaxes(1, 2).reshape(batch, num_kv_heads, -1, head_dim)


def ungroup_query_heads(
    rows: Float[Array, "batch num_kv_heads num_rows head_dim"], query_len: int
) -> Float[Array, "batch query_len num_heads head_dim"]:
    """Inverts `group_query_heads`."""
    batch, num_kv_heads, _, head_dim = rows.shape
    grouped = rows.reshape(batch, num_kv_heads, query_len, -1, head_dim)
    return grouped.swapaxes(1, 2).reshape(batch, query_len, -1, head_dim)


def group_sinks(
    sinks: Float[Array, " num_heads"], num_kv_heads: int, query_len: int
) -> Float[Array, "num_kv_heads num_rows"]:
    """Returns the sink logit of each row of `group_query_heads`."""
    return jnp.tile(sinks.reshape(num_kv_heads, -1), query_len)


def bitcast_to_float(bits: Array, dtype: DTypeLike) -> Array:
    """Reinterprets cached integer bits as `dtype`, unless they have that dtype already."""
    return bits if bits.dtype == dtype else lax.bitcast_convert_type(bits, dtype)


def get_differentiable_operands(operands: AttentionOperands) -> AttentionGradients:
    """Returns the operands that have gradients, in the structure of those gradients."""
    return AttentionGradients(
        operands.query, operands.keys, operands.values, operands.sinks, operands.relative_bias
    )


def compute_vjp(
    attention: Callable[[AttentionOperands], Array], operands: AttentionGradOperands
) -> AttentionGradients:
    """Recomputes a differentiable `attention` implementation to obtain its gradients."""

    def run_forward(differentiable_operands: AttentionGradients) -> Array:
        return attention(dataclasses.replace(operands.forward, **differentiable_operands._asdict()))

    _, vjp = jax.vjp(run_forward, get_differentiable_operands(operands.forward))
    return vjp(operands.d_output)[0]
