"""Converts the ragged rows of `paged_attention` to the equal-sized rows that `attention` takes.

A *tile* is up to `tile_size` consecutive queries of one sequence. The number of tiles has a static
bound, so one kernel call serves any mixture of decode rows and prefill chunks.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from moejax.ops.operands import AttentionOperands, PagedAttentionOperands, PageTable
from moejax.utils.math import ceil_div, next_power_of_two

_MAX_TILE_SIZE = 128
# Each tile reads its keys again, so a step that may hold a long prefill chunk needs larger tiles.
_MAX_TOKENS_FOR_UNIT_TILES = 16
_MIN_TILE_SIZE = 8


def run_on_query_tiles(
    attend: Callable[[AttentionOperands], Array], operands: PagedAttentionOperands
) -> Float[Array, "num_tokens num_heads head_dim"]:
    """Computes `paged_attention` with one call of `attend`, in which each batch row is a tile."""
    num_tokens = len(operands.query)
    num_rows = len(operands.query_lens)
    tile_size = _select_tile_size(num_tokens, num_rows)
    num_tiles = (num_tokens + num_rows * (tile_size - 1)) // tile_size

    tile_counts = ceil_div(operands.query_lens, tile_size)
    # `cumsum` would be a loop in the program for a GPU.
    tile_stops = jnp.where(jnp.tri(num_rows, dtype=bool), tile_counts, 0).sum(axis=1)
    tile_starts = tile_stops - tile_counts
    tile_ids = jnp.arange(num_tiles, dtype=jnp.int32)
    row_ids = (tile_ids[:, None] >= tile_stops[:-1]).sum(axis=1, dtype=jnp.int32)
    offsets = (tile_ids - tile_starts[row_ids]) * tile_size
    is_padding = tile_ids >= tile_stops[-1]
    token_indices = (operands.query_starts[row_ids] + offsets)[:, None] + jnp.arange(tile_size)

    def gather_tiles(per_token: Array) -> Array:
        return per_token.at[token_indices].get(mode="clip")

    relative_bias = operands.relative_bias
    if relative_bias:
        relative_bias = relative_bias._replace(queries=gather_tiles(relative_bias.queries))
    tile_operands = AttentionOperands(
        query=gather_tiles(operands.query),
        keys=operands.pages,
        values=operands.pages,
        sinks=operands.sinks,
        q_offset=jnp.where(is_padding, 0, operands.q_offset[row_ids] + offsets),
        kv_start=jnp.where(is_padding, 0, operands.kv_start[row_ids]),
        page_table=PageTable(operands.block_tables, row_ids),
        relative_bias=relative_bias,
        scale=operands.scale,
        window=operands.window,
    )
    output = attend(tile_operands).reshape(num_tiles * tile_size, *operands.query.shape[1:])

    offsets_in_row = jnp.arange(num_tokens)[:, None] - operands.query_starts
    is_in_row = (offsets_in_row >= 0) & (offsets_in_row < operands.query_lens)
    output_indices = jnp.where(is_in_row, tile_starts * tile_size + offsets_in_row, 0).sum(axis=1)
    return jnp.where(is_in_row.any(axis=1)[:, None, None], output[output_indices], 0)


def _select_tile_size(num_tokens: int, num_rows: int) -> int:
    tile_size = next_power_of_two(num_tokens // num_rows)
    if num_tokens > _MAX_TOKENS_FOR_UNIT_TILES:
        tile_size = max(tile_size, _MIN_TILE_SIZE)
    return min(tile_size, _MAX_TILE_SIZE)
