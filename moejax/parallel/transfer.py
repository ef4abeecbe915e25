"""Copies a region of a sharded array to the host."""

from collections.abc import Iterable

import jax
import numpy as np

from moejax.utils.indexing import Index, get_index_shape, get_relative_index, intersect_indices


def read_from_shards(array: jax.Array, shards: Iterable[jax.Shard], index: Index) -> np.ndarray:
    """Returns `array[index]` from its addressable `shards`, with zeros where they have no value."""
    values = np.zeros(get_index_shape(index), array.dtype)
    for shard in shards:
        shard_index = tuple(
            slice(*axis_slice.indices(size)[:2])
            for axis_slice, size in zip(shard.index, array.shape, strict=True)
        )
        overlap = intersect_indices(shard_index, index)
        if overlap is not None:
            # A CPU array is viewed without a copy. An accelerator transfers only the slice.
            data = np.asarray(shard.data) if shard.device.platform == "cpu" else shard.data
            overlap_values = data[get_relative_index(overlap, shard_index)]
            values[get_relative_index(overlap, index)] = overlap_values
    return values
