"""DFlash: a small dense network that proposes a block of draft tokens in one forward pass.

The keys and values of the context are computed from the target model's hidden states, and not from
the network's own.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moejax.errors import MoejaxError
from moejax.files.io import drop_nulls
from moejax.layers.attention import Attention
from moejax.layers.context import ModelContext
from moejax.layers.kv_cache import AttentionMetadata, get_attention_group, remove_rank_axis
from moejax.layers.linear import Embedding, Linear, apply_linear_layers
from moejax.layers.mlp import GatedMlp
from moejax.layers.norm import RmsNorm
from moejax.layers.rope import Rope
from moejax.models.base import LanguageModel
from moejax.models.config import ATTENTION_LAYER_TYPES, FULL_ATTENTION, SLIDING_ATTENTION
from moejax.models.config_validation import (
    validate_config_fields,
    validate_layer_types,
    validate_supported_values,
)
from moejax.models.draft import DraftNetwork
from moejax.models.quantization_config import validate_quantization
from moejax.models.rope_config import read_rope, validate_rope
from moejax.ops.attention import paged_attention, resolve_sinks
from moejax.ops.cached_attention import CacheAddresses, KVPages, write_keys_and_values
from moejax.ops.operands import PagedAttentionOperands
from moejax.utils.validation import (
    Bounds,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    validate_integer,
)

_MAX_BLOCK_SIZE = 64
_MAX_LAYERS = 256
# Keys that `config.json` must set, and that are fields with the same name.
_REQUIRED_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "block_size",
    "mask_token_id",
)
# Keys of z-lab's, vLLM's and llama.cpp's implementations, with the values that change nothing.
_SUPPORTED_VALUES: dict[str, tuple] = {
    "hidden_act": ("silu",),
    "input_embedding_scale": (1,),
    "output_multiplier": (1,),
    "final_logit_softcapping": (0,),
    "attention_value_scale": (1,),
    "feature_tap_mode": ("hc_mean",),
    "use_swa": (False,),
    "swa_window_size": (),
    "per_layer_config": ({}, []),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlashConfig:
    """The hyperparameters of a DFlash network. Those not listed here are as in `Config`.

    Attributes:
        vocab_size: The size of the target's vocabulary.
        draft_vocab_size: The number of tokens that the network can propose.
        sliding_windows: Each layer's window, or None for full attention.
        is_causal: For each layer, whether attention within a block is causal.
        window_follows_query: Whether each query's window is relative to that query. Otherwise
            every window starts where the anchor token's does.
        target_layer_ids: The target layers whose inputs the network reads.
        block_size: The number of positions in a block: the anchor token, then mask tokens.
        mask_token_id: The input token at every position after the anchor.
        sample_from_anchor: Whether each position predicts the next token instead of its own.
    """

    vocab_size: PositiveInt
    draft_vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    rope: Rope
    rms_norm_eps: PositiveFloat
    attention_bias: bool
    sliding_windows: tuple[PositiveInt | None, ...]
    is_causal: tuple[bool, ...]
    window_follows_query: bool
    target_layer_ids: tuple[NonNegativeInt, ...]
    block_size: Annotated[int, Bounds(ge=2, le=_MAX_BLOCK_SIZE)]
    mask_token_id: NonNegativeInt
    sample_from_anchor: bool

    def __post_init__(self) -> None:
        validate_config_fields(self)
        validate_rope(self.rope)
        validate_integer(
            "config: mask_token_id", self.mask_token_id, minimum=0, maximum=self.vocab_size - 1
        )
        if self.window_follows_query and any(
            window and window < self.block_size and not is_causal
            for window, is_causal in zip(self.sliding_windows, self.is_causal, strict=True)
        ):
            raise MoejaxError(
                f"config: with is_causal=False, sliding_window must be at least "
                f"block_size={self.block_size}"
            )

    @classmethod
    def from_dict(cls, hf_config: Mapping[str, Any]) -> Self:
        """Parses a `config.json` in the format of the speculators library or of z-lab."""
        is_speculators = hf_config.get("speculators_model_type") == "dflash"
        section = hf_config.get("transformer_layer_config" if is_speculators else "dflash_config")
        if not isinstance(section, dict):
            raise MoejaxError("its config.json does not describe a DFlash draft")
        values = drop_nulls(hf_config) | drop_nulls(section)
        layer_ids_key = "aux_hidden_state_layer_ids" if is_speculators else "target_layer_ids"
        required_keys = (*_REQUIRED_FIELDS, "num_hidden_layers", layer_ids_key)
        if missing_keys := [key for key in required_keys if key not in values]:
            raise MoejaxError(
                f"its config.json is missing the required keys {', '.join(missing_keys)}"
            )
        validate_supported_values(_SUPPORTED_VALUES, values)
        validate_quantization(values)
        sliding_windows, is_causal = _read_attention_masks(values, is_speculators=is_speculators)
        # speculators identifies a hidden state by the layer that reads it, and z-lab by the layer
        # that produces it.
        layer_offset = 0 if is_speculators else 1
        layer_ids = _parse_layer_ids(layer_ids_key, values[layer_ids_key])
        # The defaults are those of transformers' Qwen3.
        return cls(
            **{name: values[name] for name in _REQUIRED_FIELDS},
            draft_vocab_size=values.get("draft_vocab_size", values["vocab_size"]),
            num_key_value_heads=values.get("num_key_value_heads", values["num_attention_heads"]),
            head_dim=values.get("head_dim", 128),
            rope=read_rope(values, default=Rope(10000.0)),
            rms_norm_eps=values.get("rms_norm_eps", 1e-6),
            attention_bias=values.get("attention_bias", False),
            sliding_windows=sliding_windows,
            is_causal=is_causal,
            window_follows_query=not is_speculators,
            target_layer_ids=tuple(layer_id + layer_offset for layer_id in layer_ids),
            sample_from_anchor=values.get("sample_from_anchor", False),
        )

    @property
    def num_draft_tokens(self) -> int:
        return self.block_size if self.sample_from_anchor else self.block_size - 1

    @property
    def axis_sizes(self) -> dict[str, int]:
        return {
            "mlp": self.intermediate_size,
            "heads": self.num_attention_heads,
            "kv_heads": self.num_key_value_heads,
            "vocabulary": math.gcd(self.vocab_size, self.draft_vocab_size),
        }


def _parse_layer_ids(key: str, layer_ids: Any) -> list[int]:
    if not isinstance(layer_ids, list) or not layer_ids:
        raise MoejaxError(f"config: {key} must list layer indices, got {layer_ids!r:.80}")
    return [validate_integer(key, layer_id, minimum=0) for layer_id in layer_ids]


def _read_attention_masks(
    hf_config: Mapping[str, Any], *, is_speculators: bool
) -> tuple[tuple[int | None, ...], tuple[bool, ...]]:
    """Returns each layer's sliding window, and whether it is causal within a block."""
    num_layers = validate_integer(
        "num_hidden_layers", hf_config["num_hidden_layers"], minimum=1, maximum=_MAX_LAYERS
    )
    layer_types = hf_config.get("layer_types", [FULL_ATTENTION] * num_layers)
    validate_layer_types("layer_types", layer_types, ATTENTION_LAYER_TYPES, num_layers)
    sliding_flags = [layer_type == SLIDING_ATTENTION for layer_type in layer_types]
    # z-lab's config is transformers' Qwen3Config, which clears the window without this flag.
    window = None
    if any(sliding_flags) and (is_speculators or hf_config.get("use_sliding_window")):
        window = validate_integer("sliding_window", hf_config.get("sliding_window"), minimum=1)
    sliding_windows = tuple(window if is_sliding else None for is_sliding in sliding_flags)

    causal_override = hf_config.get("is_causal", hf_config.get("causal"))
    if causal_override is not None:
        return sliding_windows, (bool(causal_override),) * num_layers
    is_non_causal = hf_config.get("sliding_window_non_causal")
    return sliding_windows, tuple(is_sliding and not is_non_causal for is_sliding in sliding_flags)


class DFlashAttention(Attention):
    """Attends from a block of draft positions to the context and to the block itself.

    The cache stores every position, also in a sliding layer, whose window is applied as a mask.
    """

    def __init__(self, config: DFlashConfig, layer_index: int, context: ModelContext) -> None:
        super().__init__(
            config.hidden_size,
            context,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            rope=config.rope,
            scale=config.head_dim**-0.5,
            bias=config.attention_bias,
            qk_norm_epsilon=config.rms_norm_eps,
        )
        self.context_window = config.sliding_windows[layer_index]
        self.is_causal = config.is_causal[layer_index]
        self.window_follows_query = config.window_follows_query

    def cache_context(
        self,
        context_states: Float[Array, "batch seq_len hidden_size"],
        metadata: AttentionMetadata,
        cache: KVPages,
    ) -> KVPages:
        """Writes the keys and values of the target's projected hidden states to `cache`."""
        token_mask = metadata.get_token_mask(context_states.shape[1])
        keys, values = apply_linear_layers([self.k_proj, self.v_proj], context_states, token_mask)
        return self._write_cache(cache, metadata, keys, values)

    def attend_blocks(
        self,
        x: Float[Array, "dp_size num_tokens hidden_size"],
        metadata: AttentionMetadata,
        cache: KVPages,
    ) -> tuple[Float[Array, "dp_size num_tokens hidden_size"], KVPages]:
        """Returns the output for rows of one block each, and `cache` with their keys and values."""
        dp_size, num_tokens, _ = x.shape
        token_mask = metadata.get_token_mask(num_tokens)
        query, keys, values = self.project_qkv(x, token_mask)
        query = self.split_heads_and_apply_rope(query, self.q_norm, metadata)
        cache = self._write_cache(cache, metadata, keys, values)

        mesh_layout = self.context.mesh_layout
        query_spec = mesh_layout.get_spec("batch", None, "heads")
        in_specs = (
            mesh_layout.get_spec("batch", "heads"),
            mesh_layout.get_spec("batch"),
            query_spec,
        )
        attend = mesh_layout.shard_map(self._attend_local_heads, in_specs, query_spec)
        addresses = metadata.get_addresses(get_attention_group())
        output = attend(cache, addresses, query.astype(self.context.dtype))
        return self.o_proj(output.reshape(dp_size, num_tokens, -1), token_mask), cache

    def _write_cache(
        self, cache: KVPages, metadata: AttentionMetadata, keys: Array, values: Array
    ) -> KVPages:
        def write_local_heads(pages: KVPages, addresses: CacheAddresses, kv: tuple) -> KVPages:
            return write_keys_and_values(pages, remove_rank_axis(addresses), *remove_rank_axis(kv))

        mesh_layout = self.context.mesh_layout
        pages_spec = mesh_layout.get_spec("batch", "heads")
        kv_spec = mesh_layout.get_spec("batch", None, "heads")
        in_specs = (pages_spec, mesh_layout.get_spec("batch"), kv_spec)
        write = mesh_layout.shard_map(write_local_heads, in_specs, pages_spec)
        addresses = metadata.get_addresses(get_attention_group())
        return write(cache, addresses, self.prepare_kv(keys, values, metadata))

    def _attend_local_heads(
        self,
        pages: KVPages,
        addresses: CacheAddresses,
        query: Float[Array, "1 num_tokens num_heads head_dim"],
    ) -> Float[Array, "1 num_tokens num_heads head_dim"]:
        """Computes one device's share of the attention.

        The attention op is causal, so each query becomes a row with its own position. A query at
        the last position of its block attends to the whole block.
        """
        addresses = remove_rank_axis(addresses)
        _, num_tokens, num_heads, _ = query.shape
        num_rows = len(addresses.q_offset)
        block_size = num_tokens // num_rows
        block_starts = addresses.q_offset[:, None]
        block_offsets = jnp.arange(block_size, dtype=jnp.int32)
        query_offsets = block_offsets
        if not self.is_causal:
            query_offsets = jnp.full_like(block_offsets, block_size - 1)

        kv_start = jnp.zeros((num_rows, block_size), jnp.int32)
        if self.context_window:
            window_ends = jnp.zeros_like(block_offsets)
            if self.window_follows_query:
                window_ends = block_offsets + 1
            kv_start = jnp.maximum(block_starts + window_ends - self.context_window, 0)

        operands = PagedAttentionOperands(
            query=query[0],
            pages=pages,
            sinks=resolve_sinks(None, num_heads),
            block_tables=jnp.repeat(addresses.block_tables, block_size, axis=0),
            query_starts=jnp.arange(num_tokens, dtype=jnp.int32),
            query_lens=(addresses.row_ids >= 0).astype(jnp.int32),
            q_offset=(block_starts + query_offsets).ravel(),
            kv_start=kv_start.ravel(),
            scale=self.scale,
        )
        return paged_attention(operands, self.context.kernels)[None]


class DFlashLayer(nnx.Module):
    """A pre-norm transformer layer over the blocks of all rows."""

    def __init__(self, config: DFlashConfig, layer_index: int, context: ModelContext) -> None:
        self.input_layernorm = RmsNorm(config.hidden_size, config.rms_norm_eps, context)
        self.self_attn = DFlashAttention(config, layer_index, context)
        self.post_attention_layernorm = RmsNorm(config.hidden_size, config.rms_norm_eps, context)
        self.mlp = GatedMlp(config.hidden_size, config.intermediate_size, context)

    def __call__(
        self,
        x: Float[Array, "dp_size num_tokens hidden_size"],
        metadata: AttentionMetadata,
        cache: KVPages,
    ) -> tuple[Float[Array, "dp_size num_tokens hidden_size"], KVPages]:
        attention_output, cache = self.self_attn.attend_blocks(
            self.input_layernorm(x), metadata, cache
        )
        x += attention_output
        x += self.mlp(self.post_attention_layernorm(x))
        return x, cache


class DFlash(DraftNetwork):
    """The DFlash network. It uses the target's embedding and LM head unless it has its own.

    Attributes:
        d2t: With a reduced vocabulary, the offset from each draft token id to the target's.
        t2d: With a reduced vocabulary, whether it contains each of the target's tokens.
    """

    def __init__(
        self, config: DFlashConfig, context: ModelContext, *, has_embedding: bool, has_lm_head: bool
    ) -> None:
        hidden_size = config.hidden_size
        self.embed_tokens = (
            Embedding(config.vocab_size, hidden_size, context) if has_embedding else None
        )
        concatenated_size = len(config.target_layer_ids) * hidden_size
        self.fc = Linear(concatenated_size, hidden_size, (None, None), context, bias=False)
        self.hidden_norm = RmsNorm(hidden_size, config.rms_norm_eps, context)
        num_layers = len(config.sliding_windows)
        self.layers = nnx.List([DFlashLayer(config, index, context) for index in range(num_layers)])
        self.norm = RmsNorm(hidden_size, config.rms_norm_eps, context)
        self.lm_head = (
            Linear(hidden_size, config.draft_vocab_size, (None, "vocabulary"), context, bias=False)
            if has_lm_head
            else None
        )

        def create_vocabulary_table(size: int, dtype: DTypeLike) -> nnx.Variable | None:
            if config.draft_vocab_size == config.vocab_size:
                return None
            replicated = context.mesh_layout.get_sharding()
            return nnx.Variable(jax.ShapeDtypeStruct((size,), dtype, sharding=replicated))

        self.d2t = create_vocabulary_table(config.draft_vocab_size, jnp.int32)
        self.t2d = create_vocabulary_table(config.vocab_size, bool)
        self.config = config
        self.context = context
        self.target_layer_ids = config.target_layer_ids
        self.num_draft_tokens = config.num_draft_tokens
        self.block_size = config.block_size

    def get_cache_spec(self) -> list[KVPages]:
        return [layer.self_attn.get_cache_spec() for layer in self.layers]

    def update_cache(
        self,
        target: LanguageModel,
        target_hidden_states: Sequence[Float[Array, "batch seq_len hidden_size"]],
        metadata: AttentionMetadata,
        cache: Sequence[KVPages],
    ) -> list[KVPages]:
        concatenated = jnp.concatenate(target_hidden_states, axis=-1)
        token_mask = metadata.get_token_mask(concatenated.shape[1])
        context_states = self.hidden_norm(self.fc(concatenated, token_mask))
        return [
            layer.self_attn.cache_context(context_states, metadata, layer_cache)
            for layer, layer_cache in zip(self.layers, cache, strict=True)
        ]

    def __call__(
        self,
        target: LanguageModel,
        anchor_tokens: Int[Array, "dp_size num_rows"],
        metadata: AttentionMetadata,
        cache: Sequence[KVPages],
    ) -> tuple[Float[Array, "dp_size num_rows num_draft_tokens draft_vocab_size"], list[KVPages]]:
        config = self.config
        embed_tokens = self.embed_tokens or target.model.embed_tokens
        compute_logits = self.lm_head or target.compute_logits
        dp_size, num_rows = anchor_tokens.shape
        block_shape = (dp_size, num_rows, config.block_size)
        token_ids = jnp.full(block_shape, config.mask_token_id).at[..., 0].set(anchor_tokens)
        x = embed_tokens(token_ids.reshape(dp_size, -1))
        new_cache = []
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, layer_cache = layer(x, metadata, layer_cache)
            new_cache.append(layer_cache)
        draft_states = x.reshape(*block_shape, -1)[:, :, -config.num_draft_tokens :]
        return compute_logits(self.norm(draft_states)), new_cache

    def to_target_ids(self, draft_token_ids: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        if self.d2t is None:
            return draft_token_ids
        return draft_token_ids + self.d2t[...][draft_token_ids]
