"""The op behind top-k and top-p: the lowest logit that each row keeps. Ties are all kept."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt32

from moejax.ops.kernel_table import Backend
from moejax.ops.operands import LogitThresholdOperands
from moejax.ops.registry import define_op

_SIGN_BIT = 1 << 31
# A GPU's rounds are few enough to unroll, so the host never waits for a loop condition.
_GPU_BITS_PER_ROUND = 4


def search_threshold_bits(
    operands: LogitThresholdOperands, backend: Backend | None
) -> Float[Array, " batch"]:
    """Finds the threshold from its highest bits down, which is far faster than sorting."""
    logits = operands.logits
    has_top_k = operands.top_k > 0
    is_included = logits >= operands.min_logits[:, None]
    scores = (logits - logits.max(axis=-1, keepdims=True)) / operands.temperature[:, None]
    weights = jnp.where(has_top_k[:, None], 1, jnp.exp(scores))
    weights = jnp.where(is_included, weights, 0)
    target_weight = jnp.where(has_top_k, operands.top_k, operands.top_p * weights.sum(axis=-1))
    keys = _to_ordered_bits(logits)
    bits_per_round = _GPU_BITS_PER_ROUND if backend == "gpu" else 1
    digits = jnp.arange(1, 1 << bits_per_round, dtype=jnp.uint32)

    def resolve_digit(round_index: Array, threshold: Array) -> Array:
        shift = jnp.uint32(32 - bits_per_round * (round_index + 1))
        candidates = threshold[:, None] | (digits << shift)
        is_kept = keys[:, None] >= candidates[..., None]
        kept_weights = jnp.where(is_kept, weights[:, None], 0).sum(axis=-1)
        is_sufficient = (kept_weights >= target_weight[:, None]) & (kept_weights > 0)
        return jnp.where(is_sufficient, candidates, threshold[:, None]).max(axis=-1)

    lowest = jnp.zeros(len(logits), jnp.uint32)
    num_rounds = 32 // bits_per_round
    threshold = lax.fori_loop(0, num_rounds, resolve_digit, lowest, unroll=backend == "gpu")
    # If no candidate has enough weight, the bits are a NaN's, and every token is kept.
    min_logits = jnp.fmax(_from_ordered_bits(threshold), operands.min_logits)
    return jnp.where(has_top_k | (operands.top_p < 1), min_logits, operands.min_logits)


def _to_ordered_bits(values: Float[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Maps floats to unsigned integers that have the same order."""
    bits = lax.bitcast_convert_type(values, jnp.uint32)
    sign_bit = jnp.uint32(_SIGN_BIT)
    return jnp.where(bits >= sign_bit, ~bits, bits | sign_bit)


def _from_ordered_bits(keys: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    sign_bit = jnp.uint32(_SIGN_BIT)
    bits = jnp.where(keys >= sign_bit, keys ^ sign_bit, ~keys)
    return lax.bitcast_convert_type(bits, jnp.float32)


def _infer_output_type(operands: LogitThresholdOperands) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(operands.min_logits.shape, jnp.float32)


logit_threshold = define_op("logit_threshold", _infer_output_type, search_threshold_bits)
