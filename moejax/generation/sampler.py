"""Selects each row's next token: greedily, or by sampling after top-k and top-p filtering.

The sampling parameters are arrays, so changing them compiles nothing. No function branches on them,
because on a GPU the host waits for every predicate. The host chooses which functions run instead.

Reductions over the vocabulary have two levels: they select a block of tokens, and then a token.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt8, UInt32

from moejax.generation.sampling_params import MAX_LOGPROBS
from moejax.ops.logit_threshold import logit_threshold
from moejax.ops.operands import LogitThresholdOperands
from moejax.ops.registry import Kernels

# The logit of a token id in the padding of the LM head. It is finite so that JSON can hold it.
_PADDING_LOGIT = -1e30
_BLOCK_SIZE = 128  # tokens


class SamplingMetadata(NamedTuple):
    """The sampling parameters for each row of a step's logits.

    Attributes:
        temperature: The temperature, where 0 is greedy.
        top_k: The number of tokens to keep, where 0 keeps all.
        top_p: The probability mass to keep.
        key: The data of the PRNG key for this one sample.
    """

    temperature: Float[Array | np.ndarray, " batch"]
    top_k: Int[Array | np.ndarray, " batch"]
    top_p: Float[Array | np.ndarray, " batch"]
    key: UInt32[Array | np.ndarray, "batch 2"]

    @classmethod
    def make_greedy_metadata(cls, num_rows: int) -> SamplingMetadata:
        """Returns writable host arrays that select the greedy token in every row."""
        return cls(
            temperature=np.zeros(num_rows, np.float32),
            top_k=np.zeros(num_rows, np.int32),
            top_p=np.ones(num_rows, np.float32),
            key=np.zeros((num_rows, 2), np.uint32),
        )

    def pack(self) -> Int[np.ndarray, "batch columns"]:
        """Returns the bits of all fields in one array, which needs only one transfer."""
        return np.column_stack([field.view(np.int32) for field in self])

    @classmethod
    def unpack(cls, packed: Int[Array, "batch columns"]) -> SamplingMetadata:
        temperature, top_k, top_p, *key_words = packed.T
        key = jnp.stack(key_words, axis=1).view(jnp.uint32)
        return cls(temperature.view(jnp.float32), top_k, top_p.view(jnp.float32), key)


def plan_filter_passes(metadata: SamplingMetadata) -> list[SamplingMetadata]:
    """Returns the metadata for each `find_min_logits` call that is needed. It runs on the host.

    A row with both filters takes two passes. Top-k comes first, as in transformers.
    """
    has_top_k = metadata.top_k > 0
    has_top_p = metadata.top_p < 1
    if (has_top_k & has_top_p).any():
        top_p_pass = metadata._replace(
            top_k=np.zeros_like(metadata.top_k), top_p=np.where(has_top_k, metadata.top_p, 1)
        )
        return [metadata, top_p_pass]
    return [metadata] if (has_top_k | has_top_p).any() else []


def argmax(scores: Float[Array, "batch vocab_size"]) -> Int[Array, " batch"]:
    """Returns the index of each row's first maximum. On a CPU, `jnp.argmax` is far slower."""
    block_indices = _find_first_maximum(_reduce_blocks(scores, -jnp.inf, lax.max))
    return _select_within_block(block_indices, scores, noise=0)


def find_min_logits(
    logits: Float[Array, "batch vocab_size"],
    metadata: SamplingMetadata,
    min_logits: Float[Array, " batch"],
    kernels: Kernels = "auto",
) -> Float[Array, " batch"]:
    """Raises `min_logits` so that a row keeps its top-k tokens if it has `top_k`, or else top-p."""
    operands = LogitThresholdOperands(
        logits=logits,
        min_logits=min_logits,
        temperature=jnp.where(metadata.temperature > 0, metadata.temperature, 1),
        top_k=jnp.asarray(metadata.top_k),
        top_p=jnp.asarray(metadata.top_p),
    )
    return logit_threshold(operands, kernels)


def sample_tokens(
    logits: Float[Array, "batch vocab_size"],
    metadata: SamplingMetadata,
    min_logits: Float[Array, " batch"],
) -> Int[Array, " batch"]:
    """Samples among the tokens whose logits reach `min_logits`.

    It selects a block and then a token in it with Gumbel noise, which needs few random numbers.
    """
    is_kept = logits >= min_logits[:, None]
    scores = jnp.where(is_kept, _apply_temperature(logits, metadata), -jnp.inf)
    block_scores = jnp.log(_reduce_blocks(jnp.exp(scores), 0.0, lax.add))
    keys = jax.random.wrap_key_data(jnp.asarray(metadata.key), impl="threefry2x32")
    noise_shape = (_BLOCK_SIZE + block_scores.shape[1],)
    noise = jax.vmap(lambda key: jax.random.gumbel(key, noise_shape, jnp.float32))(keys)
    block_indices = _find_first_maximum(block_scores + noise[:, _BLOCK_SIZE:])
    token_ids = _select_within_block(block_indices, scores, noise[:, :_BLOCK_SIZE])
    return jnp.where(metadata.temperature > 0, token_ids, argmax(logits))


def apply_grammar_bitmask(
    logits: Float[Array, "batch vocab_size"], bitmask: UInt8[Array, "batch num_bytes"]
) -> Float[Array, "batch vocab_size"]:
    """Masks the tokens whose bit in `bitmask` is 0."""
    is_allowed = jnp.unpackbits(bitmask, axis=1, count=logits.shape[1], bitorder="little") > 0
    return jnp.where(is_allowed, logits, -jnp.inf)


def compute_top_logprobs(
    logits: Float[Array, "batch vocab_size"], token_ids: Int[Array, " batch"]
) -> tuple[Float[Array, " batch"], Float[Array, "batch top"], Int[Array, "batch top"]]:
    """Returns the log-probabilities of `token_ids` and of the most likely tokens, and their ids."""
    top_count = min(MAX_LOGPROBS, logits.shape[1])
    block_maxima = _reduce_blocks(logits, -jnp.inf, lax.max)
    _, top_blocks = lax.top_k(block_maxima, min(top_count, block_maxima.shape[1]))
    top_blocks = jnp.sort(top_blocks)  # so that a tie goes to the lowest token id
    candidate_ids = _BLOCK_SIZE * top_blocks[..., None] + jnp.arange(_BLOCK_SIZE)
    candidate_ids = candidate_ids.reshape(len(logits), -1)
    top_logits, top_indices = lax.top_k(_gather_scores(logits, candidate_ids), top_count)
    top_token_ids = jnp.take_along_axis(candidate_ids, top_indices, axis=1)

    log_normalizer = jax.nn.logsumexp(logits, axis=1, keepdims=True)
    token_logits = jnp.take_along_axis(
        logits, token_ids[:, None], axis=1, fill_value=_PADDING_LOGIT
    )
    return (token_logits - log_normalizer)[:, 0], top_logits - log_normalizer, top_token_ids


def _apply_temperature(logits: Array, metadata: SamplingMetadata) -> Array:
    """Returns the logits shifted to a maximum of 0, and divided by the temperature."""
    temperature = jnp.where(metadata.temperature > 0, metadata.temperature, 1)[:, None]
    return (logits - logits.max(axis=-1, keepdims=True)) / temperature


def _reduce_blocks(
    scores: Float[Array, "batch vocab_size"], identity: float, operation: Callable
) -> Float[Array, "batch num_blocks"]:
    window = (1, _BLOCK_SIZE)
    padding = [(0, 0), (0, _BLOCK_SIZE - 1)]
    return lax.reduce_window(scores, identity, operation, window, window, padding)


def _select_within_block(
    block_indices: Int[Array, " batch"], scores: Array, noise: Array | float
) -> Int[Array, " batch"]:
    """Returns the token with the highest score plus `noise` in each row's block."""
    token_ids = _BLOCK_SIZE * block_indices[:, None] + jnp.arange(_BLOCK_SIZE, dtype=jnp.int32)
    offsets = _find_first_maximum(_gather_scores(scores, token_ids) + noise)
    return jnp.minimum(token_ids[:, 0] + offsets, scores.shape[1] - 1)


def _gather_scores(scores: Array, token_ids: Array) -> Array:
    """Returns the scores of `token_ids`, with negative infinity beyond the vocabulary."""
    return jnp.take_along_axis(scores, token_ids, axis=1, mode="fill", fill_value=-jnp.inf)


def _find_first_maximum(scores: Array) -> Array:
    indices = jnp.arange(scores.shape[-1], dtype=jnp.int32)
    is_maximum = scores == scores.max(axis=-1, keepdims=True)
    return jnp.where(is_maximum, indices, indices[-1]).min(axis=-1)
