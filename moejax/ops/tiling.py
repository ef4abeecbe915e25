"""Sorts the rows of a grouped matmul into tiles, each of which uses one group's weights."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moejax.utils.math import ceil_div


class Tiles(NamedTuple):
    """An assignment of rows to tiles, sized for the worst-case routing.

    Unused entries hold out-of-range indices.

    Attributes:
        num_used: The number of leading tiles that have rows.
        group_ids: The group of each tile.
        row_indices: The rows of each tile.
        inverse_indices: The index of each row in `row_indices.ravel()`.
    """

    num_used: Int[Array, ""]
    group_ids: Int[Array, " num_tiles"]
    row_indices: Int[Array, "num_tiles block_m"]
    inverse_indices: Int[Array, " num_rows"]

    def permute_rows(
        self, x: Float[Array, "num_tokens in_features"]
    ) -> Float[Array, "num_tiles block_m in_features"]:
        """Gathers the tiles' inputs. Each token has one row for each of its groups."""
        rows_per_token = len(self.inverse_indices) // len(x)
        return take_rows(x, self.row_indices // rows_per_token)

    def unpermute_rows(
        self, tile_outputs: Float[Array, "num_tiles block_m out_features"]
    ) -> Float[Array, "num_rows out_features"]:
        """Restores the row order. It reads no unused row, so a kernel need not write those."""
        return take_rows(tile_outputs.reshape(-1, tile_outputs.shape[-1]), self.inverse_indices)


def select_block_m(num_rows: int, num_groups: int, minimum: int, maximum: int) -> int:
    """Returns the smallest power of two above the mean group size, clamped to the limits."""
    return min(max(1 << (num_rows // num_groups).bit_length(), minimum), maximum)


def count_group_sizes(
    group_ids: Int[Array, " num_rows"], num_groups: int
) -> Int[Array, " num_groups"]:
    return (group_ids[:, None] == jnp.arange(num_groups)).sum(axis=0, dtype=jnp.int32)


def sort_rows_into_tiles(
    group_ids: Int[Array, " num_rows"], num_groups: int, block_m: int
) -> Tiles:
    """Assigns rows to tiles of `block_m` rows. Rows whose group is out of range are omitted."""
    num_rows = len(group_ids)
    max_tiles = min(num_rows, (num_rows + num_groups * (block_m - 1)) // block_m)
    is_in_group = group_ids[:, None] == jnp.arange(num_groups)
    rank_in_group = jnp.cumsum(is_in_group, axis=0, dtype=jnp.int32)
    tile_counts = ceil_div(count_group_sizes(group_ids, num_groups), block_m)
    tile_ends = jnp.cumsum(tile_counts)
    candidate_indices = (tile_ends - tile_counts) * block_m + rank_in_group - 1
    inverse_indices = jnp.where(is_in_group, candidate_indices, max_tiles * block_m).min(axis=1)
    row_indices = jnp.full(max_tiles * block_m, num_rows, jnp.int32)
    row_indices = row_indices.at[inverse_indices].set(
        jnp.arange(num_rows, dtype=jnp.int32), mode="drop"
    )
    tile_group_ids = (tile_ends <= jnp.arange(max_tiles)[:, None]).sum(axis=1, dtype=jnp.int32)
    return Tiles(
        tile_ends[-1], tile_group_ids, row_indices.reshape(max_tiles, block_m), inverse_indices
    )


def take_rows(x: Array, row_indices: Array) -> Array:
    """Gathers rows of `x`. An out-of-range index gives zeros."""
    return x.at[row_indices].get(mode="fill", fill_value=0)


def pad_array_to_shape(x: Array, *trailing_shape: int) -> Array:
    """Appends zeros to the last axes of `x`, up to `trailing_shape`."""
    padded_shape = (*x.shape[: x.ndim - len(trailing_shape)], *trailing_shape)
    sizes = zip(padded_shape, x.shape, strict=True)
    return jnp.pad(x, [(0, padded_size - size) for padded_size, size in sizes])
