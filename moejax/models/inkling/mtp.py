"""Inkling's multi-token prediction (MTP) layers, each of which predicts one token further ahead.

At position p, a layer reads that token's embedding and the previous layer's output at p - 1. The
first layer reads the target's final hidden state instead. Layer k therefore has no input before
position k + 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from moejax.layers.context import ModelContext
from moejax.layers.decoder import run_decoder_layer
from moejax.layers.kv_cache import AttentionMetadata, LayerCache
from moejax.layers.linear import Linear
from moejax.layers.norm import RmsNorm
from moejax.layers.short_conv import ConvState
from moejax.models.base import LanguageModel
from moejax.models.draft import DraftNetwork
from moejax.models.inkling.config import InklingConfig
from moejax.models.inkling.decoder_layer import InklingDecoderLayer


class MtpLayerCache(NamedTuple):
    """The latest outputs of the previous MTP layer, and the cache of this one's decoder layer."""

    previous_hidden_states: LayerCache
    decoder_layer: LayerCache


class MtpLayer(nnx.Module):
    """Projects an embedding and the previous position's hidden state into a dense decoder layer."""

    def __init__(self, config: InklingConfig, context: ModelContext, layer_index: int) -> None:
        hidden_size = config.hidden_size
        is_local = layer_index in config.mtp_local_layer_ids
        self.hidden_norm = RmsNorm(hidden_size, config.rms_norm_eps, context)
        self.embed_norm = RmsNorm(hidden_size, config.rms_norm_eps, context)
        self.input_proj = Linear(2 * hidden_size, hidden_size, (None, None), context, bias=False)
        self.transformer_block = InklingDecoderLayer(
            config, context, is_local=is_local, is_dense=True
        )
        self.input_history = ConvState(hidden_size, 1, context)
        self.first_position = layer_index + 1

    def get_cache_spec(self) -> MtpLayerCache:
        return MtpLayerCache(
            self.input_history.get_cache_spec(),
            self.transformer_block.get_cache_spec(),
        )

    def __call__(
        self,
        hidden_states: Float[Array, "batch seq_len hidden_size"],
        embeddings: Float[Array, "batch seq_len hidden_size"],
        metadata: AttentionMetadata,
        cache: MtpLayerCache,
    ) -> tuple[Float[Array, "batch seq_len hidden_size"], MtpLayerCache]:
        seq_len = hidden_states.shape[1]
        [shifted_states], history_cache = self.input_history.get_previous_inputs(
            hidden_states, metadata, cache.previous_hidden_states
        )
        x = jnp.concatenate([self.hidden_norm(shifted_states), self.embed_norm(embeddings)], -1)
        x = self.input_proj(x, metadata.get_token_mask(seq_len))

        layer_metadata = metadata._replace(first_position=self.first_position)
        x, layer_cache, _ = run_decoder_layer(
            self.transformer_block,
            x,
            layer_metadata,
            cache.decoder_layer,
            layer_metadata.get_token_mask(seq_len),
            capture=(),
            remat=False,
        )
        return x, MtpLayerCache(history_cache, layer_cache)


class MultiTokenPrediction(DraftNetwork):
    """The MTP layers. They read the target's normalized embeddings, as in the authors' code."""

    def __init__(self, config: InklingConfig, context: ModelContext) -> None:
        num_layers = config.num_mtp_layers
        self.layers = nnx.List([MtpLayer(config, context, index) for index in range(num_layers)])
        self.target_layer_ids = (0, config.num_hidden_layers)
        self.num_draft_tokens = num_layers
        self.block_size = num_layers
        self.num_head_passes = num_layers

    def get_cache_spec(self) -> list[MtpLayerCache]:
        return [layer.get_cache_spec() for layer in self.layers]

    def update_cache(
        self,
        target: LanguageModel,
        target_hidden_states: Sequence[Float[Array, "batch seq_len hidden_size"]],
        metadata: AttentionMetadata,
        cache: Sequence[MtpLayerCache],
    ) -> list[MtpLayerCache]:
        embeddings, last_layer_output = target_hidden_states
        hidden_states = target.model.norm(last_layer_output)
        new_cache = []
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            hidden_states, layer_cache = layer(hidden_states, embeddings, metadata, layer_cache)
            new_cache.append(layer_cache)
        return new_cache

    def __call__(
        self,
        target: LanguageModel,
        anchor_tokens: Int[Array, "dp_size num_rows"],
        metadata: AttentionMetadata,
        cache: Sequence[MtpLayerCache],
    ) -> tuple[Float[Array, "dp_size num_rows num_draft_tokens vocab_size"], list[MtpLayerCache]]:
        """Runs each layer on the anchor token and the greedy draft tokens of the earlier layers.

        Layer k predicts from column k of a row, to which the later columns are invisible.
        """
        dp_size, num_rows = anchor_tokens.shape
        block_shape = (dp_size, num_rows, self.block_size)
        token_ids = jnp.broadcast_to(anchor_tokens[..., None], block_shape)
        hidden_states = None
        draft_logits = []
        new_cache = []
        for index, (layer, layer_cache) in enumerate(zip(self.layers, cache, strict=True)):
            embeddings = target.model.embed_inputs(token_ids.reshape(dp_size, -1))
            if hidden_states is None:  # the first layer reads only the cached state of the target
                hidden_states = jnp.zeros_like(embeddings)
            hidden_states, layer_cache = layer(hidden_states, embeddings, metadata, layer_cache)
            logits = target.compute_logits(hidden_states[:, index :: self.block_size])
            token_ids = token_ids.at[..., index + 1 :].set(logits.argmax(axis=-1, keepdims=True))
            draft_logits.append(logits)
            new_cache.append(layer_cache)
        return jnp.stack(draft_logits, axis=2), new_cache
