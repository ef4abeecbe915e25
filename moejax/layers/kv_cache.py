"""How layers declare their caches, and the metadata that locates a batch's tokens."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from moejax.ops.cached_attention import CacheAddresses
from moejax.utils.math import ceil_div

# A pytree, whose structure the layer defines, of arrays that are each described by a `CacheSpec`.
LayerCache = Any

ATTENTION_PAGE_SIZE = 64  # positions, which are one key block of the GPU kernel


class CacheGroup(NamedTuple):
    """Identifies the cache arrays that share page ids and block tables.

    Attributes:
        window: The number of positions that a token reads, including its own, or 0 for all. A
            sequence releases the pages that leave its window, so its state is bounded.
        page_size: The number of positions in a page.
    """

    window: int
    page_size: int

    def get_first_page[IntT: (int, Array)](self, position: IntT) -> IntT:
        """Returns the index of the first page that the token at `position` reads."""
        first_page = (position - self.window + 1) // self.page_size if self.window else 0 * position
        return max(first_page, 0) if isinstance(first_page, int) else jnp.maximum(first_page, 0)

    def count_pages(self, num_tokens: int) -> int:
        """Returns the number of pages that hold positions 0 to `num_tokens`."""
        return ceil_div(num_tokens, self.page_size)

    def count_window_pages(self, num_new_tokens: int) -> int:
        """Returns the most pages that `num_new_tokens` consecutive tokens and their window span."""
        return self.count_pages(self.window + num_new_tokens - 2) + 1


def get_attention_group(window: int | None = None) -> CacheGroup:
    """Returns the group of attention layers with `window`, or with full attention."""
    return CacheGroup(window or 0, ATTENTION_PAGE_SIZE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """Describes one cache array, of shape `[num_pages, num_heads, entries_per_page, entry_size]`.

    A layer's `get_cache_spec` returns the pytree of its cache, with a spec for each array. Pages
    are sharded over the data axis, and each rank numbers its own from 0.

    Attributes:
        group: The group whose block tables address the array.
        num_heads: The size of axis 1.
        entry_size: The size of axis 3.
        dtype: The unsigned integer dtype that holds the floats' bits.
        sharding: The sharding of the array.
        entries_per_page: The size of axis 2, or None for one entry for each position.
    """

    group: CacheGroup
    num_heads: int
    entry_size: int
    dtype: jnp.dtype
    sharding: jax.NamedSharding
    entries_per_page: int | None = None


def build_abstract_cache(specs: Any, num_pages: Mapping[CacheGroup, int]) -> Any:
    """Replaces each `CacheSpec` in the pytree `specs` with its array's `jax.ShapeDtypeStruct`.

    `num_pages` has the number of each group's pages on all ranks.
    """

    def build_abstract_array(spec: CacheSpec) -> jax.ShapeDtypeStruct:
        num_entries = spec.entries_per_page or spec.group.page_size
        shape = (num_pages[spec.group], spec.num_heads, num_entries, spec.entry_size)
        return jax.ShapeDtypeStruct(shape, spec.dtype, sharding=spec.sharding)

    return jax.tree.map(build_abstract_array, specs)


def get_storage_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Returns the unsigned integer dtype in which a cache stores floats of `dtype`."""
    return jnp.dtype(f"uint{8 * jnp.dtype(dtype).itemsize}")


class AttentionMetadata(NamedTuple):
    """Describes a step, in which many sequences continue from the cache.

    The batch axis of the activations is the data-parallel rank. Along the sequence axis, each rank
    has ragged *rows*: one token of a sequence that decodes, or a chunk of a prompt.

    Attributes:
        query_starts: The index of each row's first token. They ascend.
        query_lens: The number of each row's tokens, which is 0 for a padding row.
        context_lens: The number of each row's tokens that are already cached.
        block_tables: For each group, each row's pages from the first that it reads.
        row_ids: The row of each token, or -1 for padding.
        positions: The position of each token in its sequence.
        first_position: A layer treats this position as the start of every sequence, and earlier
            tokens as padding.
    """

    query_starts: Int[Array, "dp_size num_rows"]
    query_lens: Int[Array, "dp_size num_rows"]
    context_lens: Int[Array, "dp_size num_rows"]
    block_tables: dict[CacheGroup, Int[Array, "dp_size num_rows table_width"]]
    row_ids: Int[Array, "dp_size num_tokens"]
    positions: Int[Array, "dp_size num_tokens"]
    first_position: int = 0

    @classmethod
    def from_rows(
        cls,
        *,
        query_starts: Int[Array, "dp_size num_rows"],
        query_lens: Int[Array, "dp_size num_rows"],
        context_lens: Int[Array, "dp_size num_rows"],
        block_tables: dict[CacheGroup, Int[Array, "dp_size num_rows table_width"]],
        num_tokens: int,
    ) -> AttentionMetadata:
        """Derives the row and position of each of `num_tokens` tokens."""
        offsets = jnp.arange(num_tokens, dtype=jnp.int32)[:, None] - query_starts[:, None]
        is_in_row = (offsets >= 0) & (offsets < query_lens[:, None])
        row_indices = jnp.arange(query_lens.shape[1], dtype=jnp.int32)
        row_ids = jnp.where(is_in_row, row_indices, -1).max(axis=-1)
        positions = jnp.where(is_in_row, context_lens[:, None] + offsets, 0).max(axis=-1)
        return cls(query_starts, query_lens, context_lens, block_tables, row_ids, positions)

    def get_positions(self, seq_len: int) -> Int[Array, "dp_size num_tokens"]:
        """Returns each token's position, counted from `first_position`."""
        return self.positions - self.first_position

    def get_token_mask(self, seq_len: int) -> Bool[Array, "dp_size num_tokens"]:
        """Returns False for padding tokens."""
        return (self.row_ids >= 0) & (self.positions >= self.first_position)

    def get_addresses(self, group: CacheGroup) -> CacheAddresses:
        """Returns the addresses in the arrays of `group`, with a leading axis for the rank."""
        table_starts = group.get_first_page(self.context_lens) * group.page_size
        token_table_starts = jnp.take_along_axis(table_starts, self.row_ids, axis=1, mode="clip")
        return CacheAddresses(
            block_tables=self.block_tables[group],
            query_starts=self.query_starts,
            query_lens=self.query_lens,
            q_offset=self.context_lens - table_starts,
            kv_start=jnp.maximum(self.first_position - table_starts, 0),
            row_ids=self.row_ids,
            key_indices=self.positions - token_table_starts,
        )


def remove_rank_axis[TreeT](tree: TreeT) -> TreeT:
    """Returns each array without its leading axis, which has size 1 inside `shard_map`."""
    return jax.tree.map(lambda array: array.squeeze(0), tree)


class PackedSequences(NamedTuple):
    """Describes batch rows that each hold several whole sequences, and use no cache.

    Attributes:
        start_indices: For each token, the index of the first token of its sequence.
        token_mask: False for padding tokens.
    """

    start_indices: Int[Array, "batch seq_len"]
    token_mask: Bool[Array, "batch seq_len"]

    @classmethod
    def from_segment_ids(cls, segment_ids: Int[Array, "batch seq_len"]) -> PackedSequences:
        """Treats each run of equal ids as one sequence, and id 0 as padding."""
        token_indices = jnp.arange(segment_ids.shape[1], dtype=jnp.int32)
        is_start = (segment_ids != jnp.roll(segment_ids, 1, axis=1)) | (segment_ids == 0)
        return cls(jax.lax.cummax(jnp.where(is_start, token_indices, 0), axis=1), segment_ids != 0)

    def get_positions(self, seq_len: int) -> Int[Array, "batch seq_len"]:
        """Returns each token's position in its sequence."""
        return jnp.arange(seq_len) - self.start_indices

    def get_token_mask(self, seq_len: int) -> Bool[Array, "batch seq_len"]:
        """Returns False for padding tokens."""
        return self.token_mask


class PaddedSequences(NamedTuple):
    """Describes batch rows that each hold one whole sequence, followed by padding."""

    lengths: Int[Array, " batch"]

    def get_positions(self, seq_len: int) -> Int[Array, "1 seq_len"]:
        """Returns each token's position in its sequence."""
        return jnp.arange(seq_len)[None]

    def get_token_mask(self, seq_len: int) -> Bool[Array, "batch seq_len"]:
        """Returns False for padding tokens."""
        return jnp.arange(seq_len) < self.lengths[:, None]


# None means that each batch row is one whole sequence, with no padding.
BatchMetadata = AttentionMetadata | PackedSequences | PaddedSequences | None


def get_positions(metadata: BatchMetadata, seq_len: int) -> Int[Array, "#batch seq_len"]:
    """Returns each token's position in its sequence."""
    return metadata.get_positions(seq_len) if metadata else jnp.arange(seq_len)[None]


def get_token_mask(metadata: BatchMetadata, seq_len: int) -> Bool[Array, "batch seq_len"] | None:
    """Returns a mask that is False for padding tokens, or None if there is no metadata."""
    return metadata.get_token_mask(seq_len) if metadata else None
