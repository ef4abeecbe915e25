"""Grouped-query attention with an optional sliding window, sinks and relative position bias."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moejax.ops.online_softmax import MASK_VALUE, get_differentiable_operands
from moejax.ops.operands import (
    AttentionGradients,
    AttentionGradOperands,
    AttentionOperands,
    PagedAttentionOperands,
    RelativePositionBias,
)
from moejax.ops.registry import Kernels, define_op
from moejax.ops.xla import attention as xla_attention


def reference_attention(
    query: Float[Array, "batch query_len num_heads head_dim"],
    keys: Float[Array, "batch num_kv_heads kv_len head_dim"],
    values: Float[Array, "batch num_kv_heads kv_len head_dim"],
    sinks: Float[Array, " num_heads"] | None,
    *,
    scale: float,
    window: int | None = None,
    relative_bias: RelativePositionBias | None = None,
) -> Float[Array, "batch query_len num_heads head_dim"]:
    """Computes `attention` with the full score matrix. All backends are tested against it.

    The queries align with the last keys.
    """
    probs = reference_attention_probs(
        query, keys, sinks, scale=scale, window=window, relative_bias=relative_bias
    )
    values = jnp.repeat(values, query.shape[2] // values.shape[1], axis=1)
    return jnp.einsum("bths,bhsd->bthd", probs, values, precision="highest")


def reference_attention_probs(
    query: Float[Array, "batch query_len num_heads head_dim"],
    keys: Float[Array, "batch num_kv_heads kv_len head_dim"],
    sinks: Float[Array, " num_heads"] | None,
    *,
    scale: float,
    window: int | None,
    relative_bias: RelativePositionBias | None = None,
) -> Float[Array, "batch query_len num_heads kv_len"]:
    """Computes the softmax probabilities. Each row sums to 1 minus the sink's probability."""
    _, query_len, num_heads, _ = query.shape
    _, num_kv_heads, kv_len, _ = keys.shape
    keys = jnp.repeat(keys, num_heads // num_kv_heads, axis=1)
    scores = scale * jnp.einsum("bthd,bhsd->bths", query, keys, precision="highest")
    distance = jnp.arange(kv_len - query_len, kv_len)[:, None, None] - jnp.arange(kv_len)
    if relative_bias:
        table = relative_bias.table.at[:, distance[:, 0]].get(mode="fill", fill_value=0)
        scores += jnp.einsum("bthr,rts->bths", relative_bias.queries, table, precision="highest")
    scores = jnp.where((distance >= 0) & (distance < (window or kv_len)), scores, -jnp.inf)
    sink_scores = jnp.broadcast_to(-jnp.inf if sinks is None else sinks, scores.shape[:-1])
    return jax.nn.softmax(jnp.concatenate([scores, sink_scores[..., None]], axis=-1))[..., :-1]


def attention(
    query: Float[Array, "batch query_len num_heads head_dim"],
    keys: Float[Array, "batch num_kv_heads kv_len head_dim"],
    values: Float[Array, "batch num_kv_heads kv_len head_dim"],
    sinks: Float[Array, " num_heads"] | None,
    *,
    scale: float,
    window: int | None = None,
    kv_start: Int[Array, " batch"] | Int[Array, "batch query_len"] | None = None,
    relative_bias: RelativePositionBias | None = None,
    out_dtype: DTypeLike = jnp.float32,
    kernels: Kernels = "auto",
) -> Float[Array, "batch query_len num_heads head_dim"]:
    """Computes causal attention over the unmasked key blocks, without the full score matrix.

    Args:
        query: The queries, which align with the last keys.
        keys: The keys, in the query's dtype.
        values: The values, in the query's dtype.
        sinks: An extra softmax logit for each head, which has no value vector.
        scale: The factor of the scores.
        window: The number of keys that a query attends to, including its own position.
        kv_start: The first unmasked key index of each batch row. For packed sequences, it has
            one entry per query: the index at which that query's sequence starts.
        relative_bias: An optional bias on the scores.
        out_dtype: The dtype of the result.
        kernels: Which kernels may be selected.
    """
    batch, query_len, num_heads, _ = query.shape
    if kv_start is None:
        kv_start = jnp.zeros(batch)
    operands = AttentionOperands(
        query=query,
        keys=keys,
        values=values,
        sinks=resolve_sinks(sinks, num_heads),
        q_offset=jnp.full(batch, keys.shape[2] - query_len, jnp.int32),
        kv_start=kv_start.astype(jnp.int32),
        relative_bias=jax.tree.map(lambda array: array.astype(jnp.float32), relative_bias),
        scale=scale,
        window=window,
        out_dtype=out_dtype,
    )
    return _compute_differentiable_attention(operands, kernels)


def bidirectional_attention(
    query: Float[Array, "batch seq_len num_heads head_dim"],
    keys: Float[Array, "batch seq_len num_heads head_dim"],
    values: Float[Array, "batch seq_len num_heads head_dim"],
    kv_lens: Int[Array, " batch"],
    *,
    scale: float,
    kernels: Kernels = "auto",
) -> Float[Array, "batch seq_len num_heads head_dim"]:
    """Computes attention in which every query attends to the first `kv_lens` keys of its row."""
    # The queries are positioned after the keys, so the causal mask hides nothing. The keys are
    # reversed, so that `kv_start` skips their padding.
    batch, seq_len, num_heads, _ = query.shape
    operands = AttentionOperands(
        query=query,
        keys=keys[:, ::-1].swapaxes(1, 2),
        values=values[:, ::-1].swapaxes(1, 2),
        sinks=resolve_sinks(None, num_heads),
        q_offset=jnp.full(batch, seq_len - 1, jnp.int32),
        kv_start=(seq_len - kv_lens).astype(jnp.int32),
        scale=scale,
        bidirectional=True,
    )
    return _compute_differentiable_attention(operands, kernels)


def resolve_sinks(
    sinks: Float[Array, " num_heads"] | None, num_heads: int
) -> Float[Array, " num_heads"]:
    """Returns the float32 sink logits, which have no effect if `sinks` is None."""
    if sinks is None:
        return jnp.full(num_heads, MASK_VALUE, jnp.float32)
    return sinks.astype(jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _compute_differentiable_attention(operands: AttentionOperands, kernels: Kernels) -> Array:
    return _dispatch_attention(operands, kernels)


def _attention_fwd(
    operands: AttentionOperands, kernels: Kernels
) -> tuple[Array, AttentionOperands]:
    return _compute_differentiable_attention(operands, kernels), operands


def _attention_bwd(kernels: Kernels, operands: AttentionOperands, d_output: Array) -> tuple:
    forward = dataclasses.replace(operands, out_dtype=jnp.float32)
    grad_operands = AttentionGradOperands(forward=forward, d_output=d_output.astype(jnp.float32))
    gradients = _dispatch_attention_grad(grad_operands, kernels)

    def cast_gradient(operand: Array, gradient: Array) -> Array:
        return gradient.astype(operand.dtype)

    gradients = jax.tree.map(cast_gradient, get_differentiable_operands(operands), gradients)
    no_gradients = jax.tree.map(lambda _: None, operands)
    return (dataclasses.replace(no_gradients, **gradients._asdict()),)


def _infer_output_type(
    operands: AttentionOperands | PagedAttentionOperands,
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(operands.query.shape, operands.out_dtype)


def _infer_gradients(operands: AttentionGradOperands) -> AttentionGradients:
    return jax.tree.map(
        lambda operand: jax.ShapeDtypeStruct(operand.shape, jnp.float32),
        get_differentiable_operands(operands.forward),
    )


_compute_differentiable_attention.defvjp(_attention_fwd, _attention_bwd)

_dispatch_attention = define_op("attention", _infer_output_type, xla_attention.attention)
_dispatch_attention_grad = define_op(
    "attention_grad", _infer_gradients, xla_attention.attention_grad
)
paged_attention = define_op("paged_attention", _infer_output_type, xla_attention.paged_attention)
