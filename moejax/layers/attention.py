"""Grouped-query self-attention."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from moejax.layers.context import ModelContext
from moejax.layers.hooks import ActivationHooks
from moejax.layers.kv_cache import (
    AttentionMetadata,
    BatchMetadata,
    CacheSpec,
    LayerCache,
    PackedSequences,
    get_attention_group,
    get_positions,
    get_storage_dtype,
    get_token_mask,
    remove_rank_axis,
)
from moejax.layers.linear import Linear, apply_linear_layers
from moejax.layers.norm import RmsNorm
from moejax.layers.rope import Rope
from moejax.ops.attention import attention, reference_attention_probs
from moejax.ops.cached_attention import (
    CacheAddresses,
    CachedAttentionOperands,
    KVPages,
    attend_with_cache,
)
from moejax.ops.operands import RelativePositionBias


class Attention(nnx.Module):
    """Causal grouped-query self-attention.

    Args:
        hidden_size: The size of the input and of the output.
        context: The model's mesh, dtype and kernels.
        num_heads: The number of query heads.
        num_kv_heads: The number of key and value heads.
        head_dim: The size of each head.
        rope: The rotary position embedding, or None.
        scale: The factor of the scores.
        bias: Whether the projections have biases.
        sinks: Whether each head has a learned sink logit.
        window: The number of keys that a query attends to, including its own position, or None
            for all earlier keys.
        qk_norm_epsilon: If set, an RMS norm is applied to each head's queries and keys.
    """

    def __init__(
        self,
        hidden_size: int,
        context: ModelContext,
        *,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        rope: Rope | None,
        scale: float,
        bias: bool,
        sinks: bool = False,
        window: int | None = None,
        qk_norm_epsilon: float | None = None,
    ) -> None:
        q_size = num_heads * head_dim
        kv_size = num_kv_heads * head_dim
        self.q_proj = Linear(hidden_size, q_size, (None, "heads"), context, bias=bias)
        self.k_proj = Linear(hidden_size, kv_size, (None, "kv_heads"), context, bias=bias)
        self.v_proj = Linear(hidden_size, kv_size, (None, "kv_heads"), context, bias=bias)
        self.o_proj = Linear(q_size, hidden_size, ("heads", None), context, bias=bias)
        self.sinks = context.create_param((num_heads,), ("heads",)) if sinks else None
        self.q_norm = RmsNorm(head_dim, qk_norm_epsilon, context) if qk_norm_epsilon else None
        self.k_norm = RmsNorm(head_dim, qk_norm_epsilon, context) if qk_norm_epsilon else None
        self.head_dim = head_dim
        self.rope = rope
        self.scale = scale
        self.window = window
        # KV heads are replicated until every device holds whole heads for its queries.
        self.num_cached_heads = math.lcm(num_kv_heads, context.mesh_layout.get_shard_count("heads"))
        self.context = context

    def get_cache_spec(self) -> LayerCache:
        """Returns the spec of this layer's `KVPages`."""
        return CacheSpec(
            group=get_attention_group(self.window),
            num_heads=self.num_cached_heads,
            entry_size=2 * self.head_dim,
            dtype=get_storage_dtype(self.context.dtype),
            sharding=self.context.mesh_layout.get_sharding("batch", "heads"),
        )

    def __call__(
        self,
        x: Float[Array, "batch seq_len hidden_size"],
        metadata: BatchMetadata = None,
        cache: KVPages | None = None,
        hooks: ActivationHooks | None = None,
    ) -> tuple[Float[Array, "batch seq_len hidden_size"], KVPages | None]:
        """Returns the attention output, and the updated cache if there is one."""
        query, keys, values = self.project_qkv(x, get_token_mask(metadata, x.shape[1]))
        query = self.split_heads(query, self.q_norm)
        keys = self.split_heads(keys, self.k_norm)
        values = self.split_heads(values, None)
        return self.compute_attention(query, keys, values, metadata, cache, hooks)

    def project_qkv(
        self,
        x: Float[Array, "batch seq_len hidden_size"],
        token_mask: Bool[Array, "batch seq_len"] | None,
    ) -> tuple[Float[Array, "batch seq_len _"], ...]:
        """Returns the query, key and value projections of `x`."""
        return apply_linear_layers([self.q_proj, self.k_proj, self.v_proj], x, token_mask)

    def split_heads(
        self, projected: Float[Array, "batch seq_len num_heads*head_dim"], norm: RmsNorm | None
    ) -> Float[Array, "batch seq_len num_heads head_dim"]:
        """Splits a projection into heads, and applies `norm` to each."""
        heads = projected.reshape(*projected.shape[:2], -1, self.head_dim)
        return norm(heads) if norm else heads

    def split_heads_and_apply_rope(
        self,
        projected: Float[Array, "batch seq_len num_heads*head_dim"],
        norm: RmsNorm | None,
        metadata: BatchMetadata,
    ) -> Float[Array, "batch seq_len num_heads head_dim"]:
        """Splits projected queries or keys into heads, then normalizes and rotates them."""
        return self._apply_rope(self.split_heads(projected, norm), metadata)

    def prepare_kv(
        self,
        keys: Float[Array, "batch seq_len num_kv_heads*head_dim"],
        values: Float[Array, "batch seq_len num_kv_heads*head_dim"],
        metadata: BatchMetadata,
    ) -> tuple[Array, Array]:
        """Converts projected keys and values to `[batch, seq_len, num_cached_heads, head_dim]`."""
        keys = self.split_heads_and_apply_rope(keys, self.k_norm, metadata)
        values = self.split_heads(values, None)
        dtype = self.context.dtype
        return self._replicate_heads(keys.astype(dtype)), self._replicate_heads(
            values.astype(dtype)
        )

    def compute_attention(
        self,
        query: Float[Array, "batch seq_len num_heads head_dim"],
        keys: Float[Array, "batch seq_len num_kv_heads head_dim"],
        values: Float[Array, "batch seq_len num_kv_heads head_dim"],
        metadata: BatchMetadata,
        cache: KVPages | None,
        hooks: ActivationHooks | None,
        relative_bias: RelativePositionBias | None = None,
    ) -> tuple[Float[Array, "batch seq_len hidden_size"], KVPages | None]:
        """Applies RoPE, attention and the output projection to the results of `split_heads`."""
        batch, seq_len, num_heads, _ = query.shape

        def prepare_qkv() -> tuple[Array, Array, Array]:
            return (
                self._apply_rope(query, metadata).astype(self.context.dtype),
                self._to_head_major_layout(self._apply_rope(keys, metadata)),
                self._to_head_major_layout(values),
            )

        def compute_probs() -> Array:
            rotated_query, rotated_keys, _ = prepare_qkv()
            probs = reference_attention_probs(
                rotated_query.astype(jnp.float32),
                rotated_keys.astype(jnp.float32),
                self._get_sinks(),
                scale=self.scale,
                window=self.window,
                relative_bias=relative_bias,
            )
            return probs.swapaxes(1, 2)

        def compute_sink_probs() -> Array:
            if self.sinks is None:
                return jnp.zeros((batch, num_heads, seq_len), jnp.float32)
            # Values of 1 sum each query's probabilities without materializing them.
            rotated_query, rotated_keys, _ = prepare_qkv()
            probability_sums = self._compute_uncached_attention(
                rotated_query.astype(jnp.float32),
                rotated_keys.astype(jnp.float32),
                jnp.ones_like(rotated_keys, jnp.float32),
                metadata,
                relative_bias,
            )
            return jnp.maximum(1 - probability_sums[..., 0].mT, 0)

        if cache is None:
            output = self._compute_uncached_attention(*prepare_qkv(), metadata, relative_bias)
        else:
            assert isinstance(metadata, AttentionMetadata), "a cache requires AttentionMetadata"
            output, cache = self._compute_cached_attention(
                query, keys, values, metadata, cache, relative_bias
            )
        if hooks:
            hooks.record_lazy_activation("attention", compute_probs)
            hooks.record_lazy_activation("sink_share", compute_sink_probs)
        output = output.reshape(batch, seq_len, -1)
        return self.o_proj(output, get_token_mask(metadata, seq_len)), cache

    def _compute_cached_attention(
        self,
        query: Array,
        keys: Array,
        values: Array,
        metadata: AttentionMetadata,
        cache: KVPages,
        relative_bias: RelativePositionBias | None,
    ) -> tuple[Array, KVPages]:
        """Runs the fused op on each device's heads. `query` and `keys` are not yet rotated."""

        def attend_local_heads(
            qkv: tuple[Array, Array, Array],
            pages: KVPages,
            locations: tuple[CacheAddresses, Array],
            sinks: Array | None,
            relative_bias: RelativePositionBias | None,
        ) -> tuple[Array, KVPages]:
            query, keys, values = remove_rank_axis(qkv)
            addresses, positions = remove_rank_axis(locations)
            if relative_bias:
                bias_table = relative_bias.table.astype(jnp.float32)
                relative_bias = RelativePositionBias(relative_bias.queries[0], bias_table)
            operands = CachedAttentionOperands(
                query=query,
                keys=keys,
                values=values,
                pages=pages,
                addresses=addresses,
                positions=positions,
                sinks=sinks,
                relative_bias=relative_bias,
                rope=self.rope.compute_parameters(self.head_dim) if self.rope else None,
                scale=self.scale,
                window=self.window,
                compute_dtype=self.context.dtype,
            )
            output, pages = attend_with_cache(operands, self.context.kernels)
            return output[None], pages

        query_spec, kv_spec, *other_specs = self._get_partition_specs(len(query), relative_bias)
        sharded_attention = self.context.mesh_layout.shard_map(
            attend_local_heads, (query_spec, kv_spec, *other_specs), (query_spec, kv_spec)
        )
        qkv = (query, self._replicate_heads(keys), self._replicate_heads(values))
        addresses = metadata.get_addresses(get_attention_group(self.window))
        locations = (addresses, metadata.get_positions(query.shape[1]))
        return sharded_attention(qkv, cache, locations, self._get_sinks(), relative_bias)

    def _compute_uncached_attention(
        self,
        query: Array,
        keys: Array,
        values: Array,
        metadata: BatchMetadata,
        relative_bias: RelativePositionBias | None,
    ) -> Array:
        """Runs attention on each device's heads. `keys` and `values` are head-major."""

        def attend_local_heads(
            query: Array,
            kv: tuple[Array, Array],
            kv_start: Array | None,
            sinks: Array | None,
            relative_bias: RelativePositionBias | None,
        ) -> Array:
            return attention(
                query,
                *kv,
                sinks,
                scale=self.scale,
                window=self.window,
                kv_start=kv_start,
                relative_bias=relative_bias,
                kernels=self.context.kernels,
            )

        in_specs = self._get_partition_specs(len(query), relative_bias)
        query_spec, *_ = in_specs
        sharded_attention = self.context.mesh_layout.shard_map(
            attend_local_heads, in_specs, query_spec
        )
        kv_start = metadata.start_indices if isinstance(metadata, PackedSequences) else None
        return sharded_attention(query, (keys, values), kv_start, self._get_sinks(), relative_bias)

    def _get_partition_specs(self, batch: int, relative_bias: RelativePositionBias | None) -> tuple:
        """Returns the specs of the queries, the cache, the metadata, the sinks and the bias."""
        mesh_layout = self.context.mesh_layout
        batch_axis = mesh_layout.get_batch_axis(batch)
        query_spec = mesh_layout.get_spec(batch_axis, None, "heads")
        return (
            query_spec,
            mesh_layout.get_spec(batch_axis, "heads"),
            mesh_layout.get_spec(batch_axis),
            mesh_layout.get_spec("heads"),
            RelativePositionBias._make([query_spec, jax.P()]) if relative_bias else None,
        )

    def _get_sinks(self) -> Array | None:
        return None if self.sinks is None else self.sinks[...]

    def _apply_rope(self, heads: Array, metadata: BatchMetadata) -> Array:
        return self.rope(heads, get_positions(metadata, heads.shape[1])) if self.rope else heads

    def _replicate_heads(
        self, heads: Float[Array, "batch seq_len num_kv_heads head_dim"]
    ) -> Float[Array, "batch seq_len num_cached_heads head_dim"]:
        return jnp.repeat(heads, self.num_cached_heads // heads.shape[2], axis=2)

    def _to_head_major_layout(
        self, heads: Float[Array, "batch seq_len num_kv_heads head_dim"]
    ) -> Float[Array, "batch num_cached_heads seq_len head_dim"]:
        return self._replicate_heads(heads.astype(self.context.dtype)).swapaxes(1, 2)
