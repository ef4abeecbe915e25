"""The log-probabilities of given tokens, and the load-balancing loss."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from moejax.layers.kv_cache import PackedSequences
from moejax.models.base import LanguageModel, validate_model
from moejax.parallel import distributed
from moejax.tuning.batches import convert_token_array
from moejax.utils.math import ceil_div, get_bucket_length

_MAX_CHUNK_LOGITS = 1 << 24  # per device
_MIN_CHUNK_SIZE = 128  # in tokens; with fewer, the LM head is bound by memory bandwidth


def token_logprobs(
    model: LanguageModel,
    tokens: Int[ArrayLike, "batch seq_len"],
    mask: Bool[ArrayLike, "batch seq_len"] | None = None,
    *,
    segments: Int[ArrayLike, "batch seq_len"] | None = None,
    remat: bool = False,
) -> Float[Array, "batch seq_len"]:
    """Computes the log-probability of each token, given the preceding tokens.

    The function is differentiable, and works under `jax.jit`. It computes the logits in chunks,
    so they are never all in memory.

    Args:
        model: The model.
        tokens: The token ids, `[batch, seq_len]`.
        mask: Booleans, or 0 and 1, that select the tokens to score. The default selects all.
            Padding on the right needs only this mask.
        segments: Integer segment ids. 0 marks padding at any position, and each run of another
            id is a sequence that attends to no other.
        remat: Whether to recompute each layer in the backward pass, which saves memory.

    Returns:
        The log-probabilities, `[batch, seq_len]`. They are 0 where `mask` is false, and at the
        first token of a sequence. They are NaN if a traced `mask` or `segments`, which cannot be
        validated, has an invalid value.

    Raises:
        MoejaxError: If an array has an invalid shape or value, or the model is abstract.
    """
    validate_model(model)
    tokens = model.config.validate_tokens(tokens, ndim=2)
    mask, is_mask_valid = convert_token_array("mask", mask, tokens.shape, np.bool_)
    segments, are_segments_valid = convert_token_array("segments", segments, tokens.shape, np.int32)
    distributed.assert_equal_across_processes(
        model.mesh, tokens=tokens, mask=mask, segments=segments
    )
    seq_len = tokens.shape[1]
    arrays: list[Any] = [tokens, mask, segments]
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in [*arrays, *jax.tree.leaves(model)]):
        padding = ((0, 0), (0, get_bucket_length(seq_len) - seq_len))
        arrays = [np.pad(array, padding) for array in arrays]
    is_valid = is_mask_valid & are_segments_valid
    with model.context.mesh_layout.use_mesh():
        logprobs = _compute_logprobs(model, *arrays, remat)[:, :seq_len]
        if isinstance(is_valid, jax.core.Tracer):
            # A product, unlike a selection, makes the gradient NaN too.
            logprobs *= jnp.where(is_valid, 1.0, jnp.nan)
    return logprobs


def score_tokens(
    model: LanguageModel,
    tokens: Int[Array, "batch seq_len"],
    mask: Bool[Array, "batch seq_len"],
    segments: Int[Array, "batch seq_len"],
    *,
    remat: bool = False,
    frozen_head: bool = False,
) -> tuple[Float[Array, "batch seq_len"], Float[Array, ""]]:
    """Returns the log-probabilities, as in `token_logprobs`, and the load-balancing loss.

    With `frozen_head`, the LM head gets no gradient, so the backward pass does not compute the
    logits again.
    """
    sequences = PackedSequences.from_segment_ids(segments)
    output = model.model(tokens, sequences, capture=("router_logits", "experts"), remat=remat)
    loss_mask = mask & (sequences.get_positions(tokens.shape[1]) > 0)
    previous_states = jnp.roll(output.hidden_states, 1, axis=1)
    logprobs = _compute_chunked_logprobs(model, previous_states, tokens, loss_mask, frozen_head)
    return logprobs, _compute_load_balancing_loss(output.intermediates, sequences.token_mask)


@jax.jit(static_argnames="remat")
def _compute_logprobs(
    model: LanguageModel, tokens: Array, mask: Array, segments: Array, remat: bool
) -> Array:
    # Tokens after a row's last scored token affect nothing, so they are treated as padding.
    is_needed = jax.lax.cummax(mask.astype(jnp.int32), axis=1, reverse=True)
    logprobs, _ = score_tokens(model, tokens, mask, jnp.where(is_needed, segments, 0), remat=remat)
    return logprobs


def _compute_chunked_logprobs(
    model: LanguageModel,
    hidden_states: Float[Array, "batch seq_len hidden_size"],
    targets: Int[Array, "batch seq_len"],
    loss_mask: Bool[Array, "batch seq_len"],
    frozen_head: bool,
) -> Float[Array, "batch seq_len"]:
    """Applies the LM head to one chunk of tokens at a time, and gathers the targets' logprobs.

    Each data-parallel shard sorts its scored tokens first, so that chunks with none are skipped.
    """
    mesh_layout = model.context.mesh_layout
    num_logits = model.config.num_logits
    dp_size = mesh_layout.get_shard_count(mesh_layout.get_batch_axis(len(hidden_states)))
    tokens_per_shard = loss_mask.size // dp_size
    max_chunk_logits = _MAX_CHUNK_LOGITS * mesh_layout.get_shard_count("vocabulary")
    num_chunks = ceil_div(tokens_per_shard, max(max_chunk_logits // num_logits, _MIN_CHUNK_SIZE))
    chunk_size = ceil_div(tokens_per_shard, num_chunks)
    permutation = jnp.argsort(~loss_mask.reshape(dp_size, tokens_per_shard), axis=1)

    def split_rows_into_chunks(x: Array) -> Float[Array, "num_chunks dp_size chunk_size features"]:
        x = x.reshape(dp_size, tokens_per_shard, -1)
        x = jax.vmap(lambda shard, indices: shard[indices])(x, permutation)
        x = jnp.pad(x, ((0, 0), (0, num_chunks * chunk_size - tokens_per_shard), (0, 0)))
        return x.reshape(dp_size, num_chunks, chunk_size, -1).swapaxes(0, 1)

    def score_chunk(states: Array, token_ids: Array, mask: Array) -> Array:
        logits = model.compute_logits(states, mask[..., 0])
        target_logits = jnp.where(jnp.arange(num_logits) == token_ids, logits, 0).sum(axis=-1)
        logprobs = target_logits - jax.nn.logsumexp(logits, axis=-1)
        is_in_range = (token_ids >= 0) & (token_ids < num_logits)  # traced ids are not validated
        logprobs = jnp.where(is_in_range[..., 0], logprobs, jnp.nan)
        return jnp.where(mask[..., 0], logprobs, 0)

    def score_chunk_with_grads(states: Array, token_ids: Array, mask: Array) -> tuple[Array, Array]:
        logprobs, compute_vjp = jax.vjp(lambda x: score_chunk(x, token_ids, mask), states)
        [hidden_grads] = compute_vjp(jnp.ones_like(logprobs))
        return logprobs, hidden_grads

    state_chunks = split_rows_into_chunks(hidden_states)
    target_chunks = split_rows_into_chunks(targets)
    mask_chunks = split_rows_into_chunks(loss_mask)
    if frozen_head:
        constant_states = jax.lax.stop_gradient(state_chunks)
        logprobs, hidden_grads = _map_chunks(
            score_chunk_with_grads, constant_states, target_chunks, mask_chunks
        )
        # This term is zero, and its gradient with respect to the hidden states is `hidden_grads`.
        logprobs += (hidden_grads * (state_chunks - constant_states)).sum(axis=-1)
    else:
        logprobs = _map_chunks(score_chunk, state_chunks, target_chunks, mask_chunks)
    logprobs = logprobs.swapaxes(0, 1).reshape(dp_size, -1)
    inverse_permutation = jnp.argsort(permutation, axis=1)
    return jnp.take_along_axis(logprobs, inverse_permutation, axis=1).reshape(loss_mask.shape)


def _map_chunks(function: Callable, states: Array, targets: Array, masks: Array) -> Any:
    """Maps `function` over the leading axis, with zeros for a chunk whose mask is all false."""

    def process_chunk(operands: tuple[Array, Array, Array]) -> Any:
        _, _, mask = operands
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *operands))
        return jax.lax.cond(mask.any(), function, lambda *_: zeros, *operands)

    return jax.lax.map(jax.checkpoint(process_chunk), (states, targets, masks))


def _compute_load_balancing_loss(
    intermediates: Sequence[dict[str, Array]], token_mask: Bool[Array, "batch seq_len"]
) -> Float[Array, ""]:
    """Computes Switch Transformer's auxiliary loss, averaged over the MoE layers.

    It is 1 if tokens are routed uniformly, and for a dense model, and grows with the imbalance.
    """

    def compute_layer_loss(router_logits: Array, topk_ids: Array) -> Array:
        num_experts = router_logits.shape[-1]
        num_tokens = jnp.maximum(token_mask.sum(), 1)
        assignments = jax.nn.one_hot(topk_ids, num_experts, dtype=jnp.float32).mean(axis=2)
        token_counts = assignments.sum(axis=(0, 1))
        router_probs = jnp.where(token_mask[..., None], jax.nn.softmax(router_logits), 0)
        prob_sums = router_probs.sum(axis=(0, 1))
        return num_experts * (token_counts / num_tokens * prob_sums / num_tokens).sum()

    layer_losses = [
        compute_layer_loss(layer["router_logits"], layer["experts"])
        for layer in intermediates
        if layer
    ]
    return jnp.stack(layer_losses).mean() if layer_losses else jnp.float32(1)
