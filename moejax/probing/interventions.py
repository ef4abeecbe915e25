"""Interventions: functions that return a model in which one activation is modified.

The new model shares its arrays with the original, which is left unchanged.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import ArrayLike, Float, Int

from moejax.errors import MoejaxError
from moejax.layers.hooks import ActivationPatch
from moejax.models.base import LanguageModel, validate_model
from moejax.probing.trace import resolve_layer_indices

Indices = int | Iterable[int]
Positions = Indices | slice | None

_SELECTION_POINT = "ranking"  # the scores from which the top-k experts are selected
_ROUTER_POINTS = ("router_logits", _SELECTION_POINT, "weights")
_MIN_INDEX_TABLE_LENGTH = 128


def mask_experts[Model: LanguageModel](
    model: Model, layers: Indices | None, experts: Indices, *, positions: Positions = None
) -> Model:
    """Returns a model whose router never selects `experts`, and selects the next best instead.

    Args:
        model: The original model, which is left unchanged.
        layers: A layer index, several, or None for every MoE layer.
        experts: An expert index, or several.
        positions: A token position, several, a slice, or None for all. Positions count from a
            sequence's first token, and continue through the generated tokens.

    Returns:
        A model that shares its weights with `model`.

    Raises:
        MoejaxError: If an index is out of range, a layer is dense, an expert is also forced, or
            fewer than `num_experts_per_tok` experts would remain.
    """
    return _offset_selection_scores(model, layers, experts, -np.inf, positions)


def force_experts[Model: LanguageModel](
    model: Model, layers: Indices | None, experts: Indices, *, positions: Positions = None
) -> Model:
    """Returns a model whose router always selects `experts`.

    The routing weights are still computed from the router's unmodified logits.

    Args:
        model: The original model, which is left unchanged.
        layers: A layer index, several, or None for every MoE layer.
        experts: An expert index, or several.
        positions: A token position, several, a slice, or None for all. Positions count from a
            sequence's first token, and continue through the generated tokens.

    Returns:
        A model that shares its weights with `model`.

    Raises:
        MoejaxError: If an index is out of range, a layer is dense, an expert is also masked, or
            more than `num_experts_per_tok` experts would be forced.
    """
    return _offset_selection_scores(model, layers, experts, np.inf, positions)


def steer[Model: LanguageModel](
    model: Model,
    layers: Indices | None,
    vector: Float[ArrayLike, " size"],
    *,
    positions: Positions = None,
    point: str = "residual",
) -> Model:
    """Returns a model that adds a steering vector to an activation.

    Args:
        model: The original model, which is left unchanged.
        layers: A layer index, several, or None for all.
        vector: The vector to add. Its size is that of the activation's last axis.
        positions: A token position, several, a slice, or None for all. Positions count from a
            sequence's first token, and continue through the generated tokens.
        point: The activation: `residual` (after the layer), `attention_output`, `experts_output`,
            `router_logits` or `weights`.

    Returns:
        A model that shares its weights with `model`.

    Raises:
        MoejaxError: If `point` is unknown or absent from a layer, `vector` has the wrong shape, or
            an index is out of range.
    """
    if np.ndim(vector) != 1:
        raise MoejaxError(f"vector must have one axis, got shape {list(np.shape(vector))}")
    patch_values = _validate_patch_values(model, point, vector)
    return _add_patch(model, layers, point, patch_values, positions, replaces=False)


def patch[Model: LanguageModel](
    model: Model,
    layers: Indices | None,
    values: Float[ArrayLike, "*batch_and_positions size"],
    *,
    positions: Positions = None,
    point: str = "residual",
) -> Model:
    """Returns a model that replaces an activation with `values` (activation patching).

    Args:
        model: The original model, which is left unchanged.
        layers: A layer index, several, or None for all.
        values: One vector for every position, or `[num_positions, size]` or
            `[batch, num_positions, size]`, whose vectors are assigned to `positions` in order.
        positions: A token position, several, or a slice. The default is every position for one
            vector, and otherwise the first `num_positions`.
        point: The activation: `residual` (after the layer), `attention_output`, `experts_output`,
            `router_logits` or `weights`.

    Returns:
        A model that shares its weights with `model`.

    Raises:
        MoejaxError: If `point` is unknown or absent from a layer, the shape of `values` does not
            match the activation or `positions`, or an index is out of range.
    """
    if positions is None and np.ndim(values) > 1:
        positions = range(np.shape(values)[-2])
    patch_values = _validate_patch_values(model, point, values)
    return _add_patch(model, layers, point, patch_values, positions, replaces=True)


def _validate_patch_values(
    model: LanguageModel, point: str, values: ArrayLike
) -> Float[jax.Array, "#batch num_vectors size"]:
    """Validates `values` against the activation at `point`, and returns them with three axes."""
    validate_model(model)
    config = model.config
    sizes = {
        "residual": config.hidden_size,
        "attention_output": config.hidden_size,
        "experts_output": config.hidden_size,
        "router_logits": config.num_local_experts,
        "weights": config.num_experts_per_tok,
    }
    if point not in sizes:
        raise MoejaxError(f"cannot modify point={point!r}; accepted: {', '.join(sizes)}")
    array = jnp.asarray(values, jnp.float32)
    if not 1 <= array.ndim <= 3 or array.shape[-1] != sizes[point] or not array.size:
        raise MoejaxError(
            f"values for point={point!r} must be non-empty, with 1 to 3 axes and a last axis of "
            f"size {sizes[point]}, got shape {list(array.shape)}"
        )
    return jnp.array(array, ndmin=3)


def _offset_selection_scores[Model: LanguageModel](
    model: Model, layers: Indices | None, experts: Indices, offset: float, positions: Positions
) -> Model:
    """Returns a model that adds `offset` to the selection scores of `experts`."""
    validate_model(model)
    num_experts = model.config.num_local_experts
    if not num_experts:
        raise MoejaxError("the model is dense, so it has no router")
    offsets = np.zeros((1, 1, num_experts), np.float32)
    offsets[..., _validate_indices("experts", experts, num_experts)] = offset
    patched_model = _add_patch(model, layers, _SELECTION_POINT, offsets, positions, replaces=False)
    top_k = model.config.num_experts_per_tok
    for layer_index, layer in enumerate(patched_model.model.layers):
        _validate_selection_patches(layer.patches, layer_index, num_experts, top_k)
    return patched_model


def _validate_selection_patches(
    layer_patches: Sequence[ActivationPatch], layer_index: int, num_experts: int, top_k: int
) -> None:
    """Raises `MoejaxError` if a layer's masked and forced experts conflict at any position."""
    patches = [patch for patch in layer_patches if patch.point == _SELECTION_POINT]
    if not patches or isinstance(patches[0].values[...], jax.core.Tracer):
        return
    index_tables = [np.asarray(patch.value_indices[...]) for patch in patches]
    positions = np.arange(max(len(table) for table in index_tables))
    is_active = np.stack([np.take(table, positions, mode="clip") >= 0 for table in index_tables])
    # Each row is a distinct set of patches that are active at the same position.
    combinations = np.unique(is_active, axis=1).T
    offsets = np.stack([np.asarray(patch.values[...])[0, 0] for patch in patches])
    is_masked = combinations @ (offsets < 0)
    is_forced = combinations @ (offsets > 0)
    if (is_masked & is_forced).any():
        raise MoejaxError(f"an expert of layer {layer_index} would be both masked and forced")
    if is_forced.sum(axis=1).max() > top_k or is_masked.sum(axis=1).max() > num_experts - top_k:
        raise MoejaxError(
            f"layer {layer_index} selects {top_k} of {num_experts} experts, so at most {top_k} can "
            f"be forced and {num_experts - top_k} masked"
        )


def _add_patch[Model: LanguageModel](
    model: Model,
    layers: Indices | None,
    point: str,
    values: Float[jax.Array | np.ndarray, "#batch num_vectors size"],
    positions: Positions,
    *,
    replaces: bool,
) -> Model:
    """Returns a shallow copy of `model` with an `ActivationPatch` appended to each of `layers`."""
    max_length = model.config.max_position_embeddings
    value_indices = _build_value_indices(positions, values.shape[1], max_length)
    mesh_layout = model.context.mesh_layout
    with mesh_layout.use_mesh():
        arrays = jax.device_put((values, value_indices), mesh_layout.get_sharding())
    patched_model = jax.tree.map(lambda array: array, model)
    for layer_index in _select_layers(model, layers, point):
        layer = patched_model.model.layers[layer_index]
        new_patch = ActivationPatch(point, *arrays, replaces=replaces)
        layer.patches = nnx.data((*layer.patches, new_patch))
    return patched_model


def _select_layers(model: LanguageModel, layers: Indices | None, point: str) -> list[int]:
    """Returns the layers to patch. With `layers=None`, a router's point skips dense layers."""
    layer_indices = resolve_layer_indices(model, layers)
    if point not in _ROUTER_POINTS:
        return layer_indices
    moe_indices = [index for index in layer_indices if index in model.model.moe_layers]
    dense_indices = [index for index in layer_indices if index not in moe_indices]
    if dense_indices and (layers is not None or not moe_indices):
        raise MoejaxError(f"layer {dense_indices[0]} is dense, so it has no router")
    return moe_indices


def _build_value_indices(
    positions: Positions, vector_count: int, max_length: int
) -> Int[np.ndarray, " table_length"]:
    """Returns the `value_indices` table of an `ActivationPatch` with `vector_count` vectors.

    The table's length is a power of two, which limits the number of shapes that are compiled.
    """
    if positions is None:
        positions = slice(None)
    is_open_ended = False
    if isinstance(positions, slice):
        is_open_ended = positions.stop is None and positions.step is None
        bounds = [bound for bound in (positions.start, positions.stop) if bound]
        _validate_indices("positions", bounds, max_length + 1)
        position_range = range(max_length)[positions]
        positions = position_range[:vector_count] if is_open_ended else position_range
    position_array = _validate_indices("positions", positions, max_length)
    if vector_count not in (1, len(position_array)):
        raise MoejaxError(f"values has {vector_count} vectors for {len(position_array)} positions")
    last_position = int(position_array.max(initial=0))
    table_length = max(_MIN_INDEX_TABLE_LENGTH, 2 << last_position.bit_length())
    value_indices = np.full(table_length, -1, np.int32)
    value_indices[position_array] = np.arange(len(position_array)) if vector_count > 1 else 0
    if is_open_ended and vector_count == 1:
        value_indices[last_position:] = 0  # the table's last entry applies to all later positions
    return value_indices


def _validate_indices(name: str, indices: Any, stop: int) -> np.ndarray:
    """Returns the argument `name` as a flat int32 array, if every index is in `range(stop)`."""
    array = np.ravel(list(indices) if isinstance(indices, set | frozenset) else indices)
    if array.size and (array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= stop):
        raise MoejaxError(
            f"each of {name} must be an integer from 0 to {stop - 1}, got {indices!r:.80}"
        )
    return array.astype(np.int32)
