"""Exposes a model's parameters as lazy tensors that are read from its devices."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from moejax.checkpoint.tensor import LazyTensor, Weight
from moejax.models.base import LanguageModel
from moejax.parallel.distributed import broadcast_object, is_main_process
from moejax.parallel.transfer import read_from_shards
from moejax.quant.tensor import PART_NAMES, QuantizedTensor
from moejax.utils.indexing import Index, make_full_index
from moejax.utils.pytree import get_variables


@contextlib.contextmanager
def stream_device_weights(model: LanguageModel) -> Iterator[dict[str, Weight] | None]:
    """Yields the weights by path in the main process, and None in the others.

    The main process broadcasts the index of each array that it needs, and all processes then
    replicate that array. The others yield only after the main process has left its block.
    """
    values = {path: variable.get_value() for path, variable in get_variables(model).items()}
    arrays, structure = jax.tree.flatten(values)
    mesh = model.mesh
    replicated = model.context.mesh_layout.get_sharding()

    if not is_main_process(mesh):
        while (requested_index := broadcast_object(None, mesh)) is not None:
            jax.device_put(arrays[requested_index], replicated).block_until_ready()
        yield None
        return

    @functools.lru_cache(maxsize=len(PART_NAMES))  # reads alternate between a weight's parts
    def fetch_array(array_index: int) -> jax.Array:
        if arrays[array_index].is_fully_addressable:
            return arrays[array_index]
        broadcast_object(array_index, mesh)
        return jax.device_put(arrays[array_index], replicated)

    tensors = [
        _make_lazy_tensor(f"array {index}", array, functools.partial(fetch_array, index))
        for index, array in enumerate(arrays)
    ]
    weights = jax.tree.unflatten(structure, tensors)
    yield {path: _remove_padding(weight) for path, weight in weights.items()}
    broadcast_object(None, mesh)


def _make_lazy_tensor(
    name: str, array: jax.Array, fetch_array: Callable[[], jax.Array]
) -> LazyTensor:
    """Returns a tensor for `array`, whose values `fetch_array` makes addressable."""

    def read_slice(index: Index) -> np.ndarray:
        # One replica of each shard is enough.
        shards = {str(shard.index): shard for shard in fetch_array().addressable_shards}
        return read_from_shards(array, shards.values(), index)

    return LazyTensor.from_function(name, array.shape, array.dtype, read_slice, (1,) * array.ndim)


def _remove_padding(weight: Weight) -> Weight:
    """Crops the padding that aligns a quantized weight's groups with its shards."""
    if not isinstance(weight, QuantizedTensor):
        return weight

    def crop_part(name: str, part: LazyTensor) -> LazyTensor:
        return part.select_region(make_full_index(weight.get_part_shape(name, weight.matrix_shape)))

    return weight.map_parts(crop_part)
