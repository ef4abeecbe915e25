"""Estimates the memory that a model and its KV cache need per device, without reading weights."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from moejax.errors import MoejaxError
from moejax.generation.cache_size import CacheSize, CacheSizer
from moejax.generation.config import CPU_CHUNK_SIZE, EngineConfig
from moejax.generation.step import StaticModelSpec
from moejax.layers.kv_cache import get_attention_group
from moejax.loading.abstract import abstract_model, get_quantized_weights
from moejax.loading.memory import format_flags, list_memory_reduction_options
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.models.base import LanguageModel
from moejax.parallel.devices import warn_if_accelerator_unused
from moejax.parallel.sharding import format_mesh_shape, get_default_mesh_shape, make_abstract_mesh
from moejax.utils.math import ceil_div, next_power_of_two, round_up
from moejax.utils.memory import count_bytes, count_device_bytes, get_min_free_bytes
from moejax.utils.pytree import get_variables

_DEFAULT_CONTEXT_LENGTH = 4096
_MIN_SUGGESTED_CONTEXT = 1024
_MAX_SUGGESTED_DEVICES = 256
_CATEGORY_BY_PATH_PART = {
    "/experts/": "experts",
    "/self_attn/": "attention",
    "/embed_tokens/": "embedding_and_head",
    "/lm_head/": "embedding_and_head",
}


@dataclasses.dataclass(frozen=True)
class _Workload:
    """An abstract model and the sequences that it serves.

    Attributes:
        model: The abstract model.
        batch_size: The number of concurrent sequences.
        context: The length of each sequence.
        is_memory_shared: Whether to count the bytes of a host, whose CPU devices share its memory,
            instead of those of one device.
    """

    model: LanguageModel
    batch_size: int
    context: int
    is_memory_shared: bool

    def count_weight_bytes(self) -> dict[str, int]:
        """Returns the bytes of the weights, by category."""
        sizes = dict.fromkeys([*_CATEGORY_BY_PATH_PART.values(), "other"], 0)
        for path, variable in get_variables(self.model).items():
            categories = (x for part, x in _CATEGORY_BY_PATH_PART.items() if part in f"/{path}")
            sizes[next(categories, "other")] += self._count_bytes(variable)
        return sizes

    def plan_cache(self) -> tuple[CacheSizer, CacheSize]:
        """Returns the cache that an engine allocates for the sequences, if they share no prefix."""
        chunk_size = CPU_CHUNK_SIZE if self.is_memory_shared else None  # the mesh is abstract
        config = EngineConfig(
            batch_size=self.batch_size, chunk_size=chunk_size
        ).build_scheduler_config(self.model.context.mesh_layout, self.context, num_draft_tokens=0)
        model_spec, _ = StaticModelSpec.flatten_modules(self.model)
        sizer = CacheSizer(model_spec, config)
        num_sequences = ceil_div(self.batch_size, config.dp_size)
        length = round_up(self.context, get_attention_group().page_size)
        return sizer, sizer.round_size(num_sequences, num_sequences * length)

    def estimate_bytes(self) -> dict[str, int]:
        """Returns the bytes of the weights, of the parts of `CacheMemory`, and their total."""
        weight_bytes = self._count_bytes(self.model)
        sizer, cache_size = self.plan_cache()
        cache_memory = sizer.estimate_memory(cache_size, self._count_bytes)
        total_bytes = weight_bytes + cache_memory.total
        return {"weights": weight_bytes, **cache_memory._asdict(), "total": total_bytes}

    def fits_in_memory(self, free_bytes: int, **changes: Any) -> bool:
        """Returns whether the workload fits after replacing the fields in `changes`."""
        return dataclasses.replace(self, **changes).estimate_bytes()["total"] <= free_bytes

    def _count_bytes(self, tree: Any) -> int:
        return count_bytes(tree) if self.is_memory_shared else count_device_bytes(tree)


def estimate_footprint(
    checkpoint: ModelCheckpoint,
    *,
    mesh: str | None,
    devices: int | None,
    device_memory: int | None,
    batch_size: int,
    context: int | None,
    **load_options: Any,
) -> dict[str, Any]:
    """Estimates the memory for serving `checkpoint`, and suggests options if it does not fit.

    Args:
        checkpoint: A checkpoint, or a directory that has only a config.
        mesh: The mesh, or None for the default mesh of `devices`.
        devices: The number of devices, or None for the mesh's size or the available devices.
        device_memory: The bytes per device, or None for the free memory of the local devices.
        batch_size: The number of concurrent sequences.
        context: The length of each sequence, or None for the default.
        **load_options: The `dtype`, `quantize` and `kernels` of `load`.

    Returns:
        The "footprint" of `moejax inspect --json`.
    """
    config = checkpoint.config
    max_context = config.max_position_embeddings
    context = context or min(_DEFAULT_CONTEXT_LENGTH, max_context)
    if context > max_context:
        raise MoejaxError(
            f"--context {context} exceeds the model's context length of {max_context}"
        )
    if device_memory is None or not (mesh or devices):
        warn_if_accelerator_unused()
    abstract_mesh = make_abstract_mesh(mesh or devices or jax.device_count(), config.axis_sizes)
    if devices not in (None, abstract_mesh.size):
        raise MoejaxError(f"the mesh has {abstract_mesh.size} devices, but --devices is {devices}")
    free_bytes = device_memory
    is_memory_shared = False
    if not device_memory:
        free_bytes, is_memory_shared = _get_free_memory(abstract_mesh.size)

    build_model = functools.partial(_build_model, checkpoint, mesh=abstract_mesh, **load_options)
    model = build_model()
    workload = _Workload(model, batch_size, context, is_memory_shared)
    _, cache_size = workload.plan_cache()
    fits = None
    longest_context = None
    suggestions = []
    if free_bytes is not None:
        fits = workload.fits_in_memory(free_bytes)
        longest_context = _find_longest_context(workload, free_bytes)
        if not fits:
            suggestions = list(_suggest_memory_options(workload, free_bytes, build_model))
    return {
        "model_type": config.model_type,
        "dtype": model.context.dtype.name,
        "packed": _list_scheme_names(model),
        "devices": abstract_mesh.size,
        "mesh": format_mesh_shape(abstract_mesh.shape),
        "batch_size": batch_size,
        "context": context,
        "cache_tokens": abstract_mesh.shape["data"] * cache_size.num_tokens,
        "bytes_of": "host" if is_memory_shared else "device",
        "weights": workload.count_weight_bytes(),
        "bytes": workload.estimate_bytes(),
        "memory": free_bytes,
        "fits": fits,
        "longest_context": longest_context,
        "would_fit": suggestions,
    }


def _build_model(
    checkpoint: ModelCheckpoint, *, dtype: Any, quantize: Any, **options: Any
) -> LanguageModel:
    """Builds the abstract model, with the dtypes of the stored tensors or else of the config."""
    if checkpoint.reader.format:
        return checkpoint.build_abstract_model(dtype=dtype, quantize=quantize, **options)
    hf_config = checkpoint.hf_config
    stored_dtype = hf_config.get("dtype") or hf_config.get("torch_dtype")
    dtype = dtype or ("float32" if stored_dtype in ("float32", "float16") else "bfloat16")
    quantization_config = hf_config.get("quantization_config")
    if isinstance(quantization_config, dict) and quantization_config.get("quant_method") == "mxfp4":
        quantize = quantize or "mxfp4"
    return abstract_model(checkpoint.config, dtype=dtype, quantize=quantize or None, **options)


def _get_free_memory(device_count: int) -> tuple[int | None, bool]:
    """Returns the free bytes of the local devices, and whether they share that memory.

    The bytes are None on a CPU host that has fewer than `device_count` devices.
    """
    devices = jax.local_devices()
    is_cpu = devices[0].platform == "cpu"
    if is_cpu and device_count > len(devices):
        return None, False
    return get_min_free_bytes(devices), is_cpu


def _find_longest_context(workload: _Workload, free_bytes: int) -> int:
    max_context = workload.model.config.max_position_embeddings
    context = 0
    while context < max_context:
        next_context = min(max(next_power_of_two(context + 1), _MIN_SUGGESTED_CONTEXT), max_context)
        if not workload.fits_in_memory(free_bytes, context=next_context):
            break
        context = next_context
    return context


def _suggest_memory_options(
    workload: _Workload, free_bytes: int, build_model: Callable[..., LanguageModel]
) -> Iterator[str]:
    """Yields command-line options, each of which makes the workload fit on its own."""
    smaller_options = list_memory_reduction_options(workload.model)
    for options in smaller_options:
        if workload.fits_in_memory(free_bytes, model=build_model(**options)):
            yield format_flags(options)
            break

    if context := _find_longest_context(workload, free_bytes):
        yield f"--context {context}"

    dp_size = workload.model.context.mesh_layout.get_shard_count("batch")
    for exponent in reversed(range(workload.batch_size.bit_length())):
        batch_size = dp_size << exponent
        if workload.fits_in_memory(free_bytes, batch_size=batch_size):
            yield f"--batch-size {batch_size}"
            break

    if workload.is_memory_shared:
        return
    option_sets: list[dict[str, str]] = [{}]
    if not _list_scheme_names(workload.model):
        option_sets += [options for options in smaller_options if options.keys() == {"quantize"}]
    for options in option_sets:
        for mesh in _iter_larger_meshes(workload.model):
            if workload.fits_in_memory(free_bytes, model=build_model(mesh=mesh, **options)):
                yield format_flags({"mesh": format_mesh_shape(mesh.shape)} | options)
                break


def _iter_larger_meshes(model: LanguageModel) -> Iterator[Any]:
    """Yields abstract meshes with more devices than the model's, smallest first.

    Each size comes with every `data` axis, since only that axis shrinks the cache once the KV heads
    are fully sharded.
    """
    axis_sizes = model.config.axis_sizes
    for exponent in range(model.mesh.size.bit_length(), _MAX_SUGGESTED_DEVICES.bit_length()):
        device_count = 1 << exponent
        for dp_size in (1 << dp_exponent for dp_exponent in range(exponent + 1)):
            shape = get_default_mesh_shape(device_count // dp_size, axis_sizes)
            if shape["data"] == 1:
                yield make_abstract_mesh(format_mesh_shape(shape | {"data": dp_size}), axis_sizes)


def _list_scheme_names(model: LanguageModel) -> list[str]:
    return sorted({str(weight.scheme) for weight in get_quantized_weights(model).values()})
