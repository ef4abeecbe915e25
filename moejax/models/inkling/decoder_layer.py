"""Inkling's decoder layer: short convolutions and a relative position bias, in place of RoPE."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moejax.layers.attention import Attention
from moejax.layers.context import ModelContext
from moejax.layers.decoder import DecoderLayer
from moejax.layers.hooks import ActivationHooks
from moejax.layers.kv_cache import BatchMetadata, LayerCache, get_positions, get_token_mask
from moejax.layers.linear import Linear
from moejax.layers.mlp import GatedMlp, swiglu
from moejax.layers.moe import Experts, MixtureOfExperts, normalized_sigmoid, select_experts
from moejax.layers.norm import RmsNorm
from moejax.layers.short_conv import ShortConvolution
from moejax.models.inkling.config import InklingConfig
from moejax.ops.operands import RelativePositionBias

# The expert indices and the routing weights of each token.
_Routing = tuple[Int[Array, "*tokens top_k"], Float[Array, "*tokens top_k"]]


class InklingLayerCache(NamedTuple):
    """A layer's KV cache, and the previous inputs of each of its four short convolutions."""

    kv_cache: LayerCache = None
    key_conv: LayerCache = None
    value_conv: LayerCache = None
    attention_conv: LayerCache = None
    mlp_conv: LayerCache = None


class InklingAttention(Attention):
    """Attention with convolved keys and values, and a relative position bias.

    Attributes:
        r_proj: Computes each head's query into the bias table.
        by_age: The bias table, with a column for each relative distance.
    """

    def __init__(self, config: InklingConfig, context: ModelContext, *, is_local: bool) -> None:
        num_heads = config.swa_num_attention_heads if is_local else config.num_attention_heads
        num_kv_heads = config.swa_num_key_value_heads if is_local else config.num_key_value_heads
        head_dim = config.swa_head_dim if is_local else config.head_dim
        super().__init__(
            config.hidden_size,
            context,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            rope=None,
            scale=1 / head_dim,
            bias=False,
            window=config.sliding_window if is_local else None,
            qk_norm_epsilon=config.rms_norm_eps,
        )
        kv_size = num_kv_heads * head_dim
        self.k_sconv = ShortConvolution(kv_size, config.conv_kernel_size, context, "kv_heads")
        self.v_sconv = ShortConvolution(kv_size, config.conv_kernel_size, context, "kv_heads")
        self.r_proj = Linear(
            config.hidden_size, num_heads * config.d_rel, (None, "heads"), context, bias=False
        )
        num_distances = self.window or config.rel_extent
        self.by_age = context.create_param((config.d_rel, num_distances), (None, None))
        self.log_scaling_floor = None if is_local else config.log_scaling_n_floor
        self.log_scaling_alpha = config.log_scaling_alpha

    def __call__(
        self,
        x: Float[Array, "batch seq_len hidden_size"],
        metadata: BatchMetadata = None,
        cache: LayerCache = None,
        hooks: ActivationHooks | None = None,
    ) -> tuple[Float[Array, "batch seq_len hidden_size"], LayerCache]:
        cache = cache or InklingLayerCache()
        seq_len = x.shape[1]
        token_mask = get_token_mask(metadata, seq_len)
        query, keys, values = self.project_qkv(x, token_mask)
        keys, key_conv = self.k_sconv(keys, metadata, cache.key_conv)
        values, value_conv = self.v_sconv(values, metadata, cache.value_conv)
        query = self.split_heads(query, self.q_norm)
        keys = self.split_heads(keys, self.k_norm)
        values = self.split_heads(values, None)
        relative_queries = self.r_proj(x, token_mask).reshape(*query.shape[:3], -1)

        # Beyond the floor, scores grow with the logarithm of the sequence length, which keeps the
        # softmax from flattening.
        if self.log_scaling_floor:
            lengths = get_positions(metadata, seq_len) + 1
            length_ratios = jnp.maximum(lengths / self.log_scaling_floor, 1).astype(jnp.float32)
            gain = 1 + self.log_scaling_alpha * jnp.log(length_ratios)[..., None, None]
            query = gain * query
            relative_queries = gain * relative_queries

        relative_bias = RelativePositionBias(relative_queries, self.by_age[...])
        output, kv_cache = self.compute_attention(
            query, keys, values, metadata, cache.kv_cache, hooks, relative_bias
        )
        return output, cache._replace(kv_cache=kv_cache, key_conv=key_conv, value_conv=value_conv)


class InklingDenseMlp(GatedMlp):
    """A SwiGLU MLP whose output is multiplied by a learned scalar."""

    def __init__(self, config: InklingConfig, context: ModelContext) -> None:
        super().__init__(config.hidden_size, config.intermediate_size, context)
        self.global_scale = context.create_param((1,), (None,))

    def __call__(
        self,
        x: Float[Array, "*tokens hidden_size"],
        token_mask: Bool[Array, " *tokens"] | None = None,
    ) -> Float[Array, "*tokens hidden_size"]:
        return self.global_scale[...] * super().__call__(x, token_mask)


class InklingMoe(MixtureOfExperts):
    """Routed experts, and shared experts that process every token.

    Attributes:
        router: Computes the logits of the routed experts, followed by those of the shared experts.
        ranking_bias: A bias that affects which experts are selected, but not their weights.
        router_scale: A learned multiplier of the routing weights.
    """

    def __init__(self, config: InklingConfig, context: ModelContext) -> None:
        hidden_size = config.hidden_size
        intermediate_size = config.moe_intermediate_size
        num_routed = config.num_local_experts
        num_shared = config.n_shared_experts
        super().__init__(
            hidden_size,
            context,
            num_experts=num_routed,
            top_k=config.num_experts_per_tok,
            intermediate_size=intermediate_size,
        )
        self.router = Linear(
            hidden_size, num_routed + num_shared, (None, None), context, bias=False
        )
        self.ranking_bias = context.create_param((num_routed,), (None,), jnp.float32)
        self.router_scale = context.create_param((1,), (None,), jnp.float32)
        self.shared_experts = Experts(
            num_shared,
            hidden_size,
            intermediate_size,
            swiglu,
            context,
            bias=False,
            axes=(None, "mlp"),
        )
        self.route_scale = config.route_scale

    def route_tokens(
        self,
        x: Float[Array, "*tokens hidden_size"],
        token_mask: Bool[Array, " *tokens"] | None = None,
        hooks: ActivationHooks | None = None,
    ) -> _Routing:
        routing, _ = self._route_tokens_to_all_experts(x, token_mask, hooks)
        return routing

    def __call__(
        self,
        x: Float[Array, "*tokens hidden_size"],
        token_mask: Bool[Array, " *tokens"] | None = None,
        hooks: ActivationHooks | None = None,
    ) -> Float[Array, "*tokens hidden_size"]:
        routing, shared_routing = self._route_tokens_to_all_experts(x, token_mask, hooks)
        return self.experts(x, *routing) + self.shared_experts(x, *shared_routing)

    def _route_tokens_to_all_experts(
        self,
        x: Float[Array, "*tokens hidden_size"],
        token_mask: Bool[Array, " *tokens"] | None,
        hooks: ActivationHooks | None,
    ) -> tuple[_Routing, _Routing]:
        """Returns the routing of the routed and of the shared experts, normalized together."""
        hooks = hooks or ActivationHooks()
        [num_routed] = self.ranking_bias.shape
        logits, shared_logits = jnp.split(self.router(x, token_mask), [num_routed], axis=-1)
        logits = hooks("router_logits", logits)
        selection_scores = jax.nn.sigmoid(logits) + self.ranking_bias[...]
        topk_ids, topk_logits = select_experts(
            logits, selection_scores, self.top_k, token_mask, hooks
        )

        weights = normalized_sigmoid(jnp.concatenate([topk_logits, shared_logits], axis=-1), logits)
        weights = self.route_scale * self.router_scale[...] * weights
        topk_weights, shared_weights = jnp.split(weights, [self.top_k], axis=-1)
        is_padding = topk_ids[..., :1] < 0
        shared_ids = jnp.where(is_padding, -1, jnp.arange(shared_logits.shape[-1]))
        return (topk_ids, hooks("weights", topk_weights)), (shared_ids, shared_weights)


class InklingDecoderLayer(DecoderLayer):
    """A decoder layer with a short convolution after attention, and another after the MLP."""

    self_attn: InklingAttention

    def __init__(
        self, config: InklingConfig, context: ModelContext, *, is_local: bool, is_dense: bool
    ) -> None:
        make_norm = functools.partial(RmsNorm, config.hidden_size, config.rms_norm_eps, context)
        attention = InklingAttention(config, context, is_local=is_local)
        mlp = InklingDenseMlp(config, context) if is_dense else InklingMoe(config, context)
        super().__init__(attention, mlp, make_norm)
        self.attn_sconv = ShortConvolution(config.hidden_size, config.conv_kernel_size, context)
        self.mlp_sconv = ShortConvolution(config.hidden_size, config.conv_kernel_size, context)

    def get_cache_spec(self) -> InklingLayerCache:
        return InklingLayerCache(
            kv_cache=self.self_attn.get_cache_spec(),
            key_conv=self.self_attn.k_sconv.get_cache_spec(),
            value_conv=self.self_attn.v_sconv.get_cache_spec(),
            attention_conv=self.attn_sconv.get_cache_spec(),
            mlp_conv=self.mlp_sconv.get_cache_spec(),
        )

    def self_attention(
        self,
        x: Float[Array, "batch seq_len hidden_size"],
        metadata: BatchMetadata,
        cache: LayerCache,
        hooks: ActivationHooks,
    ) -> tuple[Float[Array, "batch seq_len hidden_size"], LayerCache]:
        output, cache = self.self_attn(x, metadata, cache, hooks)
        output, attention_conv = self.attn_sconv(output, metadata, cache.attention_conv)
        return output, cache._replace(attention_conv=attention_conv)

    def feed_forward(
        self,
        x: Float[Array, "batch seq_len hidden_size"],
        metadata: BatchMetadata,
        cache: LayerCache,
        hooks: ActivationHooks,
        output_mask: Bool[Array, "batch seq_len"] | None,
    ) -> tuple[Float[Array, "batch seq_len hidden_size"], LayerCache]:
        # `output_mask` is ignored: the convolution carries every token's output to later tokens.
        token_mask = get_token_mask(metadata, x.shape[1])
        output, cache = super().feed_forward(x, metadata, cache, hooks, token_mask)
        output, mlp_conv = self.mlp_sconv(output, metadata, cache.mlp_conv)
        return output, cache._replace(mlp_conv=mlp_conv)
