"""Merges a model's LoRA adapter into its weights, and records the merge in its config."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from moejax.errors import MoejaxError
from moejax.layers.lora import compute_retention_sums, merge_weight
from moejax.lora import retention
from moejax.lora.inject import iter_lora_modules
from moejax.lora.source_samples import get_source_samples, replace_source_samples
from moejax.models.base import CheckpointMetadata, LanguageModel, validate_model
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.memory import check_free_memory, get_required_bytes
from moejax.utils.pytree import get_modules
from moejax.utils.validation import validate_integer

_MERGE_COUNT_KEY = "merged_adapters"  # in config.json


def merge_lora(model: LanguageModel) -> float:
    """Adds a model's adapter to its weights and removes it, in place and one weight at a time.

    Quantized weights that the adapter changes are dequantized. Weights become float32 if rounding
    to their dtype would lose the update.

    Args:
        model: A model that has an adapter.

    Returns:
        The fraction of the adapter's update that the merged weights retain.

    Raises:
        MoejaxError: If the model has no adapter, or the merged weights exceed the free memory.
    """
    validate_model(model)
    module_paths = {id(module): path for path, module in get_modules(model).items()}
    modules = {}
    a_factors = {}
    for module, a_factor in iter_lora_modules(model):
        path = f"{module_paths[id(module)]}/kernel"
        modules[path] = module
        a_factors[path] = a_factor
    if not modules:
        raise MoejaxError("the model has no adapter to merge")
    context = model.context

    def get_operands(path: str) -> tuple:
        module = modules[path]
        lora = module.lora
        return module.kernel.get_value(), a_factors[path][...], lora.b[...], lora.scale

    def measure_weight_retention(path: str, dtype: np.dtype) -> np.ndarray:
        with context.mesh_layout.use_mesh():
            return np.asarray(_compute_retention_sums(*get_operands(path), dtype))

    def get_default_dtype(path: str) -> np.dtype:
        weight = modules[path].kernel.get_value()
        return np.dtype(context.dtype if isinstance(weight, QuantizedTensor) else weight.dtype)

    default_dtypes = {path: get_default_dtype(path) for path in modules}
    dtypes, retained = retention.select_storage_types(default_dtypes, measure_weight_retention)
    new_kernels = _plan_new_kernels(model, modules, dtypes)

    # A shared factor A is removed last, so that an interrupted merge leaves a valid model.
    for path, module in reversed(modules.items()):
        old_kernel = module.kernel
        kernel = new_kernels.get(path, old_kernel)
        sharding = kernel.get_value().sharding
        merge = jax.jit(_merge_weight, static_argnums=(3, 4), out_shardings=sharding)
        with context.mesh_layout.use_mesh():
            kernel.set_value(merge(*get_operands(path), dtypes[path]))
        module.kernel = kernel
        module.lora = nnx.data(None)
        # This frees the old array, even if the caller still refers to its variable.
        old_kernel.set_value(jax.block_until_ready(kernel.get_value()))

    metadata = model.checkpoint_metadata or CheckpointMetadata({}, model.config.to_dict())
    model.checkpoint_metadata = record_merge(metadata, modules)
    return retained.get_retained_fraction()


def record_merge(metadata: CheckpointMetadata, paths: Collection[str]) -> CheckpointMetadata:
    """Returns `metadata` after a merge into the weights at `paths`.

    The config counts the merges, so that an adapter is not applied a second time.
    """
    sources = {
        path: source for path, source in get_source_samples(metadata).items() if path not in paths
    }
    hf_config = {**metadata.hf_config, _MERGE_COUNT_KEY: get_merge_count(metadata.hf_config) + 1}
    return dataclasses.replace(replace_source_samples(metadata, sources), hf_config=hf_config)


def get_merge_count(hf_config: Mapping[str, Any]) -> int:
    """Returns the number of adapters that have been merged into a checkpoint's weights."""
    merge_count = hf_config.get(_MERGE_COUNT_KEY, 0)
    return validate_integer(f"config: {_MERGE_COUNT_KEY}", merge_count, minimum=0)


def _plan_new_kernels(
    model: LanguageModel, modules: Mapping[str, Any], dtypes: Mapping[str, np.dtype]
) -> dict[str, nnx.Variable]:
    """Returns an abstract parameter for each kernel whose type changes, if they fit in memory."""
    new_kernels: dict[str, nnx.Variable] = {}
    for path, module in modules.items():
        weight = module.kernel.get_value()
        if isinstance(weight, QuantizedTensor) or weight.dtype != dtypes[path]:
            axes = module.kernel.axes
            new_kernels[path] = model.context.create_param(weight.shape, axes, dtypes[path])
    old_kernels = [modules[path].kernel for path in new_kernels]
    required_bytes = get_required_bytes(new_kernels) - get_required_bytes(old_kernels)
    advice = "save the adapter, and use moejax convert --adapter"
    check_free_memory("storing the merged weights", required_bytes, model.mesh, advice)
    return new_kernels


def _dequantize_weight(weight: jax.Array | QuantizedTensor) -> jax.Array:
    return weight.dequantize() if isinstance(weight, QuantizedTensor) else weight


def _merge_weight(
    weight: jax.Array | QuantizedTensor, a: jax.Array, b: jax.Array, scale: float, dtype: np.dtype
) -> jax.Array:
    return merge_weight(_dequantize_weight(weight), a, b, scale, dtype)


@jax.jit(static_argnums=(3, 4))
def _compute_retention_sums(
    weight: jax.Array | QuantizedTensor, a: jax.Array, b: jax.Array, scale: float, dtype: np.dtype
) -> jax.Array:
    return compute_retention_sums(_dequantize_weight(weight), a, b, scale, dtype)
