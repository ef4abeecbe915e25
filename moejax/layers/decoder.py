"""A stack of pre-norm transformer decoder layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from moejax.layers.attention import Attention
from moejax.layers.hooks import ActivationHooks, ActivationPatch
from moejax.layers.kv_cache import BatchMetadata, LayerCache, get_positions, get_token_mask
from moejax.layers.linear import Embedding
from moejax.layers.mlp import GatedMlp, Mlp
from moejax.layers.moe import MixtureOfExperts
from moejax.layers.norm import RmsNorm, add_residual_and_normalize


class DecoderLayer(nnx.Module):
    """Self-attention and a feed-forward network, each added to the residual stream.

    Args:
        attention: The self-attention module.
        mlp: The feed-forward module.
        make_norm: Creates each of the layer's norms.
        parallel: Whether attention and the MLP read the same input, through a single norm.
        residual_scale: The factor of each sublayer's output.
    """

    def __init__(
        self,
        attention: Attention,
        mlp: MixtureOfExperts | GatedMlp | Mlp,
        make_norm: Callable[[], RmsNorm],
        *,
        parallel: bool = False,
        residual_scale: float = 1.0,
    ) -> None:
        self.input_layernorm = make_norm()
        self.self_attn = attention
        self.post_attention_layernorm = None if parallel else make_norm()
        self.mlp = mlp
        self.residual_scale = residual_scale
        self.patches: tuple[ActivationPatch, ...] = nnx.data(())

    def get_cache_spec(self) -> LayerCache:
        """Returns the pytree of this layer's cache, with a `CacheSpec` for each array."""
        return self.self_attn.get_cache_spec()

    def __call__(
        self,
        x: Float[Array, "batch seq_len hidden_size"],
        metadata: BatchMetadata = None,
        cache: LayerCache = None,
        capture: tuple[str, ...] = (),
        output_mask: Bool[Array, "batch seq_len"] | None = None,
    ) -> tuple[Float[Array, "batch seq_len hidden_size"], LayerCache, dict[str, Array]]:
        """Runs the layer.

        Args:
            x: The residual stream.
            metadata: The positions and padding of the tokens.
            cache: This layer's cache, or None.
            capture: The hook points whose activations are returned.
            output_mask: The tokens whose outputs are used. The MLP may skip the others.

        Returns:
            The residual stream, the updated cache, and the captured activations by hook point.
        """
        seq_len = x.shape[1]
        if output_mask is None:
            output_mask = get_token_mask(metadata, seq_len)
        positions = get_positions(metadata, seq_len) if self.patches else None
        hooks = ActivationHooks(capture, self.patches, positions)
        with jax.named_scope("attention"):
            normalized = self.input_layernorm(x)
            attention_output, cache = self.self_attention(normalized, metadata, cache, hooks)
            attention_output = hooks("attention_output", attention_output)
        with jax.named_scope("experts"):
            if self.post_attention_layernorm is None:
                x = x + self.residual_scale * attention_output
            else:
                x, normalized = add_residual_and_normalize(
                    self.post_attention_layernorm, x, attention_output, self.residual_scale
                )
            mlp_output, cache = self.feed_forward(normalized, metadata, cache, hooks, output_mask)
            x = x + self.residual_scale * hooks("experts_output", mlp_output)
        return hooks("residual", x), cache, hooks.intermediates

    def self_attention(
        self, x: Array, metadata: BatchMetadata, cache: LayerCache, hooks: ActivationHooks
    ) -> tuple[Array, LayerCache]:
        """Returns the attention sublayer's output and the cache. A family may override it."""
        return self.self_attn(x, metadata, cache, hooks)

    def feed_forward(
        self,
        x: Array,
        metadata: BatchMetadata,
        cache: LayerCache,
        hooks: ActivationHooks,
        output_mask: Array | None,
    ) -> tuple[Array, LayerCache]:
        """Returns the feed-forward sublayer's output and the cache. A family may override it."""
        if isinstance(self.mlp, MixtureOfExperts):
            return self.mlp(x, output_mask, hooks), cache
        return self.mlp(x, output_mask), cache


class MultimodalEmbeddings(NamedTuple):
    """Encoder outputs that replace the token embeddings wherever `mask` is True."""

    inputs_embeds: Float[ArrayLike, "batch seq_len hidden_size"]
    mask: Bool[ArrayLike, "batch seq_len"]


class DecoderOutput(NamedTuple):
    """The normalized final hidden states, and each layer's cache and captured activations."""

    hidden_states: Float[Array, "batch seq_len hidden_size"]
    cache: list[LayerCache]
    intermediates: list[dict[str, Array]]


class Decoder(nnx.Module):
    """The token embedding, the decoder layers and the final norm."""

    def __init__(
        self,
        layers: Sequence[DecoderLayer],
        embedding: Embedding,
        norm: RmsNorm,
        *,
        embedding_scale: float = 1.0,
        embedding_norm: RmsNorm | None = None,
    ) -> None:
        self.embed_tokens = embedding
        self.embed_norm = embedding_norm
        self.layers = nnx.List(layers)
        self.norm = norm
        self.embedding_scale = embedding_scale

    @property
    def moe_layers(self) -> dict[int, MixtureOfExperts]:
        """The MoE modules by layer index. Dense layers are omitted."""
        return {
            layer_index: layer.mlp
            for layer_index, layer in enumerate(self.layers)
            if isinstance(layer.mlp, MixtureOfExperts)
        }

    def get_cache_spec(self) -> list[LayerCache]:
        """Returns the pytree of every layer's cache, with a `CacheSpec` for each array."""
        return [layer.get_cache_spec() for layer in self.layers]

    def embed_inputs(
        self,
        token_ids: Int[Array, "batch seq_len"],
        multimodal: MultimodalEmbeddings | None = None,
    ) -> Float[Array, "batch seq_len hidden_size"]:
        """Returns the input of the first layer."""
        x = self.embedding_scale * self.embed_tokens(token_ids)
        if self.embed_norm:
            x = self.embed_norm(x)
        if multimodal:
            x = jnp.where(jnp.expand_dims(multimodal.mask, -1), multimodal.inputs_embeds, x)
        return x

    def __call__(
        self,
        token_ids: Int[Array, "batch seq_len"],
        metadata: BatchMetadata = None,
        cache: Sequence[LayerCache] | None = None,
        *,
        multimodal: MultimodalEmbeddings | None = None,
        capture: Mapping[int, tuple[str, ...]] | tuple[str, ...] = (),
        remat: bool = False,
        output_mask: Bool[Array, "batch seq_len"] | None = None,
    ) -> DecoderOutput:
        """Runs the forward pass, on whole sequences or on tokens that continue a cache.

        Args:
            token_ids: The input tokens.
            metadata: The positions and padding of the tokens.
            cache: The cache of each layer, or None.
            multimodal: Embeddings that replace those of placeholder tokens.
            capture: The hook points to return, for every layer or by layer index.
            remat: Whether the backward pass saves only each layer's input and recomputes the rest.
            output_mask: The tokens whose outputs are used. The last layer may skip its MLP for
                the others.
        """
        x = self.embed_inputs(token_ids, multimodal)
        token_mask = get_token_mask(metadata, token_ids.shape[1])
        updated_cache = []
        intermediates = []
        for layer_index, layer in enumerate(self.layers):
            points = capture.get(layer_index, ()) if isinstance(capture, Mapping) else capture
            is_last_layer = layer is self.layers[-1]
            layer_mask = output_mask if is_last_layer and output_mask is not None else token_mask
            layer_cache = cache[layer_index] if cache else None
            x, layer_cache, layer_intermediates = run_decoder_layer(
                layer, x, metadata, layer_cache, layer_mask, points, remat
            )
            updated_cache.append(layer_cache)
            intermediates.append(layer_intermediates)
        return DecoderOutput(self.norm(x), updated_cache, intermediates)


@jax.jit(static_argnames=("capture", "remat"))
def run_decoder_layer(
    layer: DecoderLayer,
    x: Array,
    metadata: BatchMetadata,
    cache: LayerCache,
    output_mask: Array | None,
    capture: tuple[str, ...],
    remat: bool,
) -> tuple[Array, LayerCache, dict[str, Array]]:
    """Calls `layer` under its own `jit`, so that layers of the same structure are traced once."""

    def call_layer(layer: DecoderLayer, x: Array) -> tuple[Array, LayerCache, dict[str, Array]]:
        return layer(x, metadata, cache, capture, output_mask)

    return (jax.checkpoint(call_layer) if remat else call_layer)(layer, x)
