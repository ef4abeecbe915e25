"""Streams a checkpoint into another format, dtype or quantization, without loading it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from moejax.checkpoint.quantized import make_dequantized_tensor
from moejax.checkpoint.tensor import LazyTensor, Weight
from moejax.checkpoint.weight_map import FLOAT_DTYPES, format_tensor_names
from moejax.errors import MoejaxError
from moejax.files.atomic import resolve_destination
from moejax.files.paths import Source
from moejax.loading.adapter import check_earlier_merges, read_adapter
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.loading.provenance import trace_source_samples
from moejax.loading.quantize import is_output_major_tensor, select_rules
from moejax.lora.merge import record_merge
from moejax.lora.source_samples import replace_source_samples
from moejax.models.base import CheckpointMetadata
from moejax.quant.scheme import MXFP4, Scheme
from moejax.quant.tensor import QuantizedTensor
from moejax.saving import layout
from moejax.saving.save import build_auxiliary_files, check_destination, write_checkpoint
from moejax.saving.write_spec import PendingQuantization, WeightPart


def validate_destination(
    checkpoint: ModelCheckpoint, destination: Source, format: str, *, overwrite: bool
) -> None:
    """Checks that `destination` can be written.

    It also rejects replacing the source with a copy that omits tensors, such as a value head.
    """
    check_destination(destination, format, overwrite=overwrite)
    source_directory = checkpoint.reader.directory
    if isinstance(source_directory, Path):
        source_directory = source_directory.resolve()
    is_in_place = resolve_destination(destination) == source_directory
    # Only a tree can hold more than the model: safetensors with unknown tensors is rejected.
    if not is_in_place or not checkpoint.is_supported or checkpoint.reader.format == "safetensors":
        return
    if omitted_names := checkpoint.retained_weights.keys() - checkpoint.param_paths.keys():
        raise MoejaxError(
            f"converting {destination} in place would delete "
            f"{format_tensor_names('extra', omitted_names)} outside the model: "
            "give another destination"
        )


def convert_checkpoint(
    checkpoint: ModelCheckpoint,
    destination: Source,
    *,
    format: str,
    overwrite: bool,
    tokenizer: Source | None = None,
    dtype: str | None = None,
    expand: bool = False,
    adapter: Source | None = None,
    extra_files: Mapping[str, bytes] | None = None,
) -> dict[str, Any]:
    """Writes `checkpoint` to `destination`, quantized by `checkpoint.recipe`.

    Args:
        checkpoint: The source, whose model family may be unsupported.
        destination: The output directory or URL.
        format: The name of the output format.
        overwrite: Whether to replace an existing checkpoint.
        tokenizer: A tokenizer to write instead of the source's.
        dtype: The dtype for unquantized floating-point weights, or None to keep theirs.
        expand: Whether to dequantize the quantized weights that the recipe does not select.
        adapter: A LoRA adapter to merge. The weights that it changes are written unquantized,
            unless the recipe selects them.
        extra_files: More files to write, by name.

    Returns:
        The report that `moejax convert --json` prints.
    """
    validate_destination(checkpoint, destination, format, overwrite=overwrite)
    checkpoint.download_weights()
    stored_weights = checkpoint.retained_weights
    if checkpoint.is_supported:
        param_paths = checkpoint.param_paths
        weights = checkpoint.param_weights
    else:
        param_paths = {name: [name] for name in stored_weights}
        weights = stored_weights

    lora_adapter = None if adapter is None else read_adapter(adapter, checkpoint, is_bounded=False)
    adapted_paths = lora_adapter.kernel_factors.keys() if lora_adapter else set()
    unadapted_weights = {
        name: weight
        for name, weight in stored_weights.items()
        if param_paths.get(name, [name])[0] not in adapted_paths
    }
    rules = select_rules(checkpoint.recipe, checkpoint.quantization_candidates, unadapted_weights)
    schemes = {path: rule.scheme for name, rule in rules.items() for path in param_paths[name]}
    if checkpoint.is_supported:
        check_earlier_merges(checkpoint, schemes, dtype and jnp.dtype(dtype))
    merged_weights: dict[str, LazyTensor] = {}
    retained_fraction = None
    if lora_adapter:
        merged_weights, retained_fraction = lora_adapter.merge_weights(weights, schemes, dtype)

    parts: dict[str, WeightPart] = {}
    for name, fused_paths in param_paths.items():
        for path in fused_paths:
            weight = merged_weights.get(path, weights[path])
            if name in rules:
                matrix_ndim = len(checkpoint.quantization_candidates[name].matrix_shape)
                transposed = is_output_major_tensor(path, weight.shape)
                parts[path] = _make_pending_quantization(
                    weight, schemes[path], matrix_ndim, transposed
                )
            else:
                parts[path] = _cast_weight(dequantize_weight(weight) if expand else weight, dtype)

    if checkpoint.is_supported:
        abstract_model = checkpoint.unsharded_abstract_model
        config = abstract_model.config
        specs = layout.build_model_specs(abstract_model, parts, format)
        metadata = _build_metadata(checkpoint, schemes, merged_weights, expand)
    else:
        config = None
        specs = layout.build_tensor_specs(parts, format)
        metadata = checkpoint.read_metadata()
    files = {**build_auxiliary_files(metadata, config, specs, tokenizer), **(extra_files or {})}
    quantization_error = write_checkpoint(
        destination, format, specs, files, overwrite=overwrite, progress=True
    )
    return {
        "destination": str(destination),
        "format": format,
        "tensor_count": sum(len(spec.arrays) for spec in specs),
        "bytes": sum(spec.nbytes for spec in specs),
        "packing_error": quantization_error,
        "retained_update_fraction": retained_fraction,
        "transformers_needs_expand": layout.has_moejax_quantization(specs),
    }


def dequantize_weight(weight: Weight, dtype: Any = None) -> LazyTensor:
    """Returns the values of `weight` in its stored shape. An unquantized weight is unchanged.

    The default `dtype` represents the values exactly.
    """
    if isinstance(weight, LazyTensor):
        return weight
    exact_dtype = jnp.bfloat16 if weight.scheme == MXFP4 else jnp.float32
    matrix = make_dequantized_tensor(weight, dtype or exact_dtype)
    if not weight.transposed:
        return matrix
    rows = matrix.mT
    if rows.shape == weight.shape:
        return rows
    return rows.map_rows(1, weight.shape[1:], rows.dtype, np.asarray)  # a convolution


def _build_metadata(
    checkpoint: ModelCheckpoint,
    schemes: Mapping[str, Scheme],
    merged_weights: Mapping[str, LazyTensor],
    expand: bool,
) -> CheckpointMetadata:
    """Returns the output's metadata, which records the merge and the sources of its weights."""
    dequantized: dict[str, Scheme | None] = {
        path: None
        for path, weight in checkpoint.param_weights.items()
        if expand and isinstance(weight, QuantizedTensor) and path not in merged_weights
    }
    metadata = checkpoint.read_metadata()
    if merged_weights:
        metadata = record_merge(metadata, merged_weights)
    sources = trace_source_samples(checkpoint, {**dequantized, **schemes}, merged_weights)
    return replace_source_samples(metadata, sources)


def _cast_weight(weight: Weight, dtype: str | None) -> Weight:
    if dtype and isinstance(weight, LazyTensor) and weight.dtype.name in FLOAT_DTYPES:
        return dataclasses.replace(weight, dtype=jnp.dtype(dtype))  # each read converts to it
    return weight


def _make_pending_quantization(
    weight: Weight, scheme: Scheme, matrix_ndim: int, transposed: bool
) -> PendingQuantization:
    """Describes `weight` as a matrix that the writer will quantize, one chunk at a time."""
    if isinstance(weight, QuantizedTensor):
        matrix = make_dequantized_tensor(weight, np.float32)
        transposed = weight.transposed
    elif matrix_ndim < len(weight.shape):  # a convolution
        matrix = weight.flatten_rows().mT
    else:
        matrix = weight.mT if transposed else weight
    spec = QuantizedTensor.make_abstract_tensor(matrix.shape, scheme)
    spec = dataclasses.replace(spec, shape=weight.shape, transposed=transposed)
    return PendingQuantization(matrix, spec)
