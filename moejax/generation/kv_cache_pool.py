"""Holds the KV cache's pages on the devices, and executes the copies that the scheduler plans."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from moejax.generation.kv_cache_manager import CopyPages
from moejax.generation.step import StaticModelSpec, StepCache
from moejax.layers.kv_cache import CacheGroup
from moejax.parallel.sharding import MeshLayout


class KVCachePool:
    """The cache arrays, each of shape `[num_pages, num_heads, entries_per_page, entry_size]`.

    Attributes:
        arrays: The cache, which is None before the first resize. A step donates these arrays, and
            its caller replaces them.
    """

    def __init__(self, model_spec: StaticModelSpec) -> None:
        self.arrays: StepCache | None = None
        self._model_spec = model_spec
        self._layout = model_spec.mesh_layout

    def grow_arrays(self, abstract_cache: StepCache) -> None:
        """Appends zeroed pages on every rank. One array at a time is copied, and then freed."""
        targets, structure = jax.tree.flatten(abstract_cache)
        arrays = jax.tree.leaves(self.arrays) or [None] * len(targets)
        self.arrays = None
        with self._layout.use_mesh():
            for index, target in enumerate(targets):
                if arrays[index] is None:
                    arrays[index] = _build_allocate_function(target)()
                elif arrays[index].shape != target.shape:
                    arrays[index] = _build_grow_function(self._layout, target)(arrays[index])
                jax.block_until_ready(arrays[index])
        self.arrays = jax.tree.unflatten(structure, arrays)

    def copy_pages(self, page_copies: Sequence[CopyPages]) -> None:
        """Dispatches `page_copies` in order, without waiting for them."""
        for page_copy in page_copies:
            page_ids = make_noop_page_copy(self._model_spec)
            for group, source_and_target in page_copy.page_ids.items():
                page_ids[group][page_copy.dp_rank] = source_and_target
            with self._layout.use_mesh():
                self.arrays = build_copy_function(self._model_spec)(self.arrays, page_ids)


def make_noop_page_copy(model_spec: StaticModelSpec) -> dict[CacheGroup, np.ndarray]:
    """Returns the source and target for each group and rank, which copy page 0 to itself."""
    return {group: np.zeros((model_spec.dp_size, 2), np.int32) for group in model_spec.cache_groups}


@functools.lru_cache(maxsize=32)
def build_copy_function(model_spec: StaticModelSpec) -> Callable:
    """Returns a jitted function that copies one page of every array, on every rank."""
    layout = model_spec.mesh_layout
    cache_spec = model_spec.get_cache_spec()

    def copy_pages(cache: StepCache, page_ids: dict[CacheGroup, Int[Array, "1 2"]]) -> StepCache:
        def copy_page(spec: Any, pages: Array) -> Array:
            [(source_id, target_id)] = page_ids[spec.group]
            page = lax.dynamic_index_in_dim(pages, source_id)
            return lax.dynamic_update_index_in_dim(pages, page, target_id, axis=0)

        return jax.tree.map(copy_page, cache_spec, cache)

    shardings = model_spec.get_cache_shardings()
    specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
    sharded_copy = layout.shard_map(copy_pages, (specs, layout.get_spec("batch")), specs)
    return jax.jit(sharded_copy, out_shardings=shardings, donate_argnums=0)


@functools.lru_cache(maxsize=32)
def _build_allocate_function(target: jax.ShapeDtypeStruct) -> Callable:
    def allocate_pages() -> Array:
        return jnp.zeros(target.shape, target.dtype)

    return jax.jit(allocate_pages, out_shardings=target.sharding)


@functools.lru_cache(maxsize=32)
def _build_grow_function(layout: MeshLayout, target: jax.ShapeDtypeStruct) -> Callable:
    num_local_pages = target.shape[0] // layout.get_shard_count("batch")

    def append_pages(pages: Array) -> Array:
        return jnp.pad(pages, [(0, num_local_pages - len(pages)), (0, 0), (0, 0), (0, 0)])

    spec = target.sharding.spec
    return jax.jit(layout.shard_map(append_pages, spec, spec), out_shardings=target.sharding)
