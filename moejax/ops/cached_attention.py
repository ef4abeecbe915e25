"""The KV cache's layout, and the fused op `attend_with_cache`: RoPE, cache write and attention."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt

from moejax.ops.attention import paged_attention, resolve_sinks
from moejax.ops.operands import (
    PagedAttentionOperands,
    RelativePositionBias,
    declare_static_field,
    define_record,
)
from moejax.ops.registry import Kernels, define_fused_op
from moejax.ops.rope import RopeParameters, apply_rope

# One layer's keys and values. Each position has its key followed by its value, so heads of size 64
# fill a TPU's 128 lanes. The array holds the floats' bits as integers, because XLA on the CPU
# rewrites a whole bfloat16 array to update part of it.
type KVPages = UInt[Array, "num_pages num_kv_heads page_size 2*head_dim"]


class CacheAddresses(NamedTuple):
    """Locates the tokens of one data-parallel rank's step in one layer's pages.

    A row is consecutive tokens of one sequence. A *key index* counts positions from the start of
    the first page in the row's block table, which for a sliding window is not position 0.

    Attributes:
        block_tables: The pages of each row.
        query_starts: The index of each row's first token.
        query_lens: The number of each row's tokens, which is 0 for a padding row.
        q_offset: The key index of each row's first token.
        kv_start: The first key index that each row attends to.
        row_ids: The row of each token, or -1 for padding.
        key_indices: The key index of each token.
    """

    block_tables: Int[Array, "num_rows table_width"]
    query_starts: Int[Array, " num_rows"]
    query_lens: Int[Array, " num_rows"]
    q_offset: Int[Array, " num_rows"]
    kv_start: Int[Array, " num_rows"]
    row_ids: Int[Array, " num_tokens"]
    key_indices: Int[Array, " num_tokens"]

    def locate_tokens(
        self, pages: Array, distance: int = 0
    ) -> tuple[Int[Array, " num_tokens"], Int[Array, " num_tokens"]]:
        """Returns the page and the offset in it of the position `distance` before each token.

        The page of a padding token is out of range.
        """
        num_pages, _, page_size, _ = pages.shape
        page_indices, offsets = jnp.divmod(self.key_indices - distance, page_size)
        page_ids = self.block_tables[self.row_ids, page_indices]
        return jnp.where(self.row_ids < 0, num_pages, page_ids), offsets


@define_record
class CachedAttentionOperands:
    """The operands of `attend_with_cache`.

    Attributes:
        query: The new tokens' queries, before RoPE.
        keys: The new tokens' keys, before RoPE.
        values: The new tokens' values.
        pages: The cache before this step.
        addresses: The pages and key indices of the tokens.
        positions: The position of each token, for RoPE.
        sinks: An extra softmax logit for each head.
        relative_bias: An optional bias on the scores.
        rope: The rotation of queries and keys, or None.
        scale: The factor of the scores.
        window: The number of keys that a query attends to, or None for no limit.
        compute_dtype: The dtype of both matmuls, and of the floats in the cache.
        out_dtype: The dtype of the attention output.
    """

    query: Float[Array, "num_tokens num_heads head_dim"]
    keys: Float[Array, "num_tokens num_kv_heads head_dim"]
    values: Float[Array, "num_tokens num_kv_heads head_dim"]
    pages: KVPages
    addresses: CacheAddresses
    positions: Int[Array, " num_tokens"]
    sinks: Float[Array, " num_heads"] | None = None
    relative_bias: RelativePositionBias | None = None
    rope: RopeParameters | None = declare_static_field(default=None)
    scale: float = declare_static_field()
    window: int | None = declare_static_field(default=None)
    compute_dtype: DTypeLike = declare_static_field()
    out_dtype: DTypeLike = declare_static_field(default=jnp.float32)


def write_pages(
    pages: UInt[Array, "num_pages num_heads page_size entry_size"],
    addresses: CacheAddresses,
    entries: Float[Array, "num_tokens num_heads entry_size"],
) -> UInt[Array, "num_pages num_heads page_size entry_size"]:
    """Returns `pages` with the bits of each token's entry written at its position."""
    page_ids, offsets = addresses.locate_tokens(pages)
    index = (page_ids[:, None], jnp.arange(pages.shape[1]), offsets[:, None])
    return pages.at[index].set(entries.view(pages.dtype), mode="drop")


def write_keys_and_values(
    pages: KVPages,
    addresses: CacheAddresses,
    keys: Float[Array, "num_tokens num_kv_heads head_dim"],
    values: Float[Array, "num_tokens num_kv_heads head_dim"],
) -> KVPages:
    """Returns `pages` with the tokens' keys and values written at their positions.

    A non-finite value is stored as zero, and its key as NaN. That still makes the output of every
    query that attends to it NaN. But a mask removes a NaN key, whereas a NaN value would survive
    its zero probability, and reach the next sequence that is given the page.
    """
    is_finite = jnp.isfinite(values)
    entries = [jnp.where(is_finite, keys, jnp.nan), jnp.where(is_finite, values, 0)]
    return write_pages(pages, addresses, jnp.concatenate(entries, axis=-1))


def reference_attend_with_cache(
    operands: CachedAttentionOperands, kernels: Kernels
) -> tuple[Float[Array, "num_tokens num_heads head_dim"], KVPages]:
    """Rotates the queries and keys, and returns the attention output and the updated pages."""
    addresses = operands.addresses
    dtype = operands.compute_dtype
    query = operands.query
    keys = operands.keys
    if operands.rope:
        query = apply_rope(query, operands.positions, operands.rope)
        keys = apply_rope(keys, operands.positions, operands.rope)
    pages = write_keys_and_values(
        operands.pages, addresses, keys.astype(dtype), operands.values.astype(dtype)
    )
    attention_operands = PagedAttentionOperands(
        query=query.astype(dtype),
        pages=pages,
        sinks=resolve_sinks(operands.sinks, query.shape[1]),
        block_tables=addresses.block_tables,
        query_starts=addresses.query_starts,
        query_lens=addresses.query_lens,
        q_offset=addresses.q_offset,
        kv_start=addresses.kv_start,
        relative_bias=operands.relative_bias,
        scale=operands.scale,
        window=operands.window,
        out_dtype=operands.out_dtype,
    )
    return paged_attention(attention_operands, kernels), pages


attend_with_cache = define_fused_op("attend_with_cache", reference_attend_with_cache)
