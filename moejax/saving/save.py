"""Writes a checkpoint, from a model's devices or from weights that are read as they are written."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from moejax.checkpoint.formats.base import ArraySpec
from moejax.checkpoint.formats.registry import WRITABLE_FORMATS
from moejax.checkpoint.metadata import CHECKSUMS_FILE, FORMAT_VERSION, METADATA_FILE
from moejax.checkpoint.reader import (
    CHECKPOINT_OWNERSHIP,
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    TOKENIZER_FILES,
)
from moejax.checkpoint.weight_map import FLOAT_DTYPES
from moejax.errors import MoejaxError
from moejax.files import atomic
from moejax.files.io import decode_json, encode_json, write_bytes
from moejax.files.paths import Source
from moejax.loading.abstract import build_unsharded_abstract_model
from moejax.loading.model_checkpoint import (
    ConfigSource,
    ModelCheckpoint,
    parse_config,
    read_hf_config,
)
from moejax.lora.inject import get_lora_params
from moejax.lora.merge import get_merge_count
from moejax.models.base import CheckpointMetadata, LanguageModel, validate_model
from moejax.models.config import Config
from moejax.models.config_validation import parse_eos_token_ids
from moejax.parallel.distributed import assert_equal_across_processes, propagate_errors
from moejax.saving import consistency, devices, layout, stream, verification
from moejax.saving.write_spec import WriteSpec

WRITABLE_FORMAT_NAMES = list(WRITABLE_FORMATS)
# These config keys describe how the source stored its weights, so a save replaces them.
_STORAGE_KEYS = ("quantization", "quantization_config", "torch_dtype", "dtype")
_CODE_DTYPE_PREFIXES = ("float8", "int8", "uint8", "int32")


def save(
    model: LanguageModel,
    output_directory: Source,
    *,
    format: str = "tensorstore",
    overwrite: bool = False,
    config: ConfigSource = None,
    tokenizer: Source | None = None,
    progress: bool = True,
) -> None:
    """Writes a model as a checkpoint, atomically. Quantized weights stay quantized.

    In a job of several processes, every process of the model's mesh calls this, and the main
    process writes.

    Args:
        model: The model, without an adapter or an intervention.
        output_directory: A local directory or a bucket URL.
        format: `"tensorstore"`, `"orbax"` or `"safetensors"`.
        overwrite: Whether to replace a checkpoint in `output_directory`.
        config: Replaces `model.config`: a config object, a dict, a `config.json` file or another
            checkpoint.
        tokenizer: Replaces the tokenizer that the model was loaded with: a `tokenizer.json` file,
            or a checkpoint that has one.
        progress: Whether to show a progress bar on stderr.

    Raises:
        MoejaxError: If the model has an adapter, an intervention, or an edit that the config does
            not record; if `output_directory` is not empty and cannot be overwritten; or if a write
            fails. An existing checkpoint is then unchanged.
    """
    validate_model(model)
    if get_lora_params(model):
        raise MoejaxError("the model has an adapter: use save_adapter, or merge_lora and then save")
    if any(layer.patches for layer in model.model.layers):
        raise MoejaxError("an intervention cannot be saved: save the model that it was made from")
    assert_equal_across_processes(model.mesh, format=format)
    with propagate_errors(model.mesh), devices.stream_device_weights(model) as weights:
        if weights is None:  # the main process writes
            return
        saved_config, metadata = _resolve_config(model, config)
        consistency.validate_model_matches_config(model, saved_config)
        abstract_model = build_unsharded_abstract_model(saved_config)
        specs = layout.build_model_specs(abstract_model, weights, format)
        write_checkpoint(
            output_directory,
            format,
            specs,
            build_auxiliary_files(metadata, saved_config, specs, tokenizer),
            overwrite=overwrite,
            progress=progress,
            is_single_process=model.mesh.size == len(model.mesh.local_devices),
        )


def check_destination(output_directory: Source, format: str, *, overwrite: bool) -> None:
    """Raises `MoejaxError` if `write_checkpoint` would reject these arguments or cannot write."""
    _validate_format(format)
    destination = atomic.resolve_destination(output_directory)
    atomic.check_destination(destination, CHECKPOINT_OWNERSHIP, overwrite=overwrite)


def write_checkpoint(
    output_directory: Source,
    format: str,
    specs: Sequence[WriteSpec],
    auxiliary_files: Mapping[str, bytes],
    *,
    overwrite: bool,
    progress: bool,
    is_single_process: bool = True,
) -> float | None:
    """Writes `specs` and `auxiliary_files`, verifies them, and commits them atomically.

    Returns the relative quantization error, or None if nothing was quantized.
    """
    _validate_format(format)
    destination = atomic.resolve_destination(output_directory)
    arrays = {name: array for spec in specs for name, array in spec.arrays.items()}
    quantized = {spec.name: spec.quantization_entry for spec in specs if spec.quantization_entry}
    metadata = {"version": FORMAT_VERSION, "format": format, "packed": quantized}
    # The source's metadata contributes its source samples.
    metadata |= decode_json(auxiliary_files.get(METADATA_FILE, b"{}"), METADATA_FILE)
    with atomic.write_directory_atomically(
        destination, CHECKPOINT_OWNERSHIP, overwrite=overwrite
    ) as staging:
        checksums, quantization_error = stream.write_arrays(
            WRITABLE_FORMATS[format].create_writer,
            staging,
            specs,
            progress=progress,
            is_single_process=is_single_process,
        )
        contents = {
            **auxiliary_files,
            METADATA_FILE: encode_json(metadata),
            CHECKSUMS_FILE: encode_json(checksums),
        }
        for name, content in contents.items():
            write_bytes(staging / name, content)
        verification.verify_checkpoint(staging, format, arrays, contents)
    return quantization_error


def build_auxiliary_files(
    metadata: CheckpointMetadata,
    config: Config | None,
    specs: Sequence[WriteSpec],
    tokenizer: Source | None,
) -> dict[str, bytes]:
    """Returns the config, the tokenizer and the other small files of a checkpoint, by name.

    Args:
        metadata: The source's config and files.
        config: The model's config, or None if its family is unsupported.
        specs: The weights that are written.
        tokenizer: Replaces the tokenizer in `metadata`, unless it is None.
    """
    contents = dict(metadata.auxiliary_files)
    if tokenizer is not None:
        contents = {name: data for name, data in contents.items() if name not in TOKENIZER_FILES}
        contents |= ModelCheckpoint(tokenizer).read_standalone_tokenizer_files(TOKENIZER_FILES)
    hf_config = metadata.hf_config
    if config:
        hf_config = _merge_configs(hf_config, config)
    if hf_config := _update_storage_keys(hf_config, specs):
        contents[CONFIG_FILE] = encode_json(hf_config)
    return contents


def _validate_format(format: str) -> None:
    if format not in WRITABLE_FORMAT_NAMES:
        accepted = ", ".join(WRITABLE_FORMAT_NAMES)
        raise MoejaxError(f"unknown format {format!r}: moejax writes {accepted}")


def _resolve_config(
    model: LanguageModel, override: ConfigSource
) -> tuple[Config, CheckpointMetadata]:
    """Returns the config to save, and the model's metadata made consistent with it."""
    metadata = model.checkpoint_metadata or CheckpointMetadata({}, {})
    if override is None:
        auxiliary_files = _sync_stop_tokens(metadata.auxiliary_files, model.config)
        return model.config, CheckpointMetadata(auxiliary_files, metadata.hf_config)
    hf_config = read_hf_config(override)
    return parse_config(hf_config), CheckpointMetadata(metadata.auxiliary_files, hf_config)


def _sync_stop_tokens(auxiliary_files: Mapping[str, bytes], config: Config) -> Mapping[str, bytes]:
    """Removes from the generation config the stop tokens that `config` lacks: a load uses both."""
    name = GENERATION_CONFIG_FILE
    generation_config = decode_json(auxiliary_files.get(name, b"{}"), name)
    if set(parse_eos_token_ids(generation_config.get("eos_token_id"))) <= set(config.eos_token_id):
        return auxiliary_files
    generation_config["eos_token_id"] = list(config.eos_token_id) or None
    return {**auxiliary_files, name: encode_json(generation_config)}


def _merge_configs(source_hf_config: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Returns the keys of `config`, and those of the source if it describes the same model."""
    hf_config = config.to_dict()
    if source_hf_config:
        source_config = parse_config(source_hf_config)
        if dataclasses.replace(source_config, eos_token_id=config.eos_token_id) == config:
            hf_config = {**hf_config, **source_hf_config}
    return {**hf_config, "eos_token_id": list(config.eos_token_id) or None}


def _update_storage_keys(
    source_hf_config: Mapping[str, Any], specs: Sequence[WriteSpec]
) -> dict[str, Any]:
    """Returns `source_hf_config` with the dtype and the quantization config of `specs`."""
    hf_config = {key: value for key, value in source_hf_config.items() if key not in _STORAGE_KEYS}
    unquantized_arrays = [
        array for spec in specs if not spec.quantized_spec for array in spec.arrays.values()
    ]
    if hf_config and (quantization_config := layout.build_quantization_config(specs)):
        hf_config["quantization_config"] = quantization_config
    if "quantization_config" in source_hf_config and any(
        map(_has_unsupported_codes, unquantized_arrays)
    ):
        hf_config["quantization_config"] = source_hf_config["quantization_config"]

    float_arrays = [array for array in unquantized_arrays if array.dtype.name in FLOAT_DTYPES]
    if hf_config and float_arrays:
        hf_config["dtype"] = max(float_arrays, key=lambda array: array.nbytes).dtype.name
    # transformers casts every weight to this dtype, which must not round a merged update away.
    has_float32_matrix = any(
        len(array.shape) > 1 and array.dtype.name == "float32" for array in float_arrays
    )
    if get_merge_count(hf_config) and has_float32_matrix:
        hf_config["dtype"] = "float32"
    return hf_config


def _has_unsupported_codes(array: ArraySpec) -> bool:
    """Returns whether `array` has codes that moejax only copies, such as GPTQ's or FP8."""
    return len(array.shape) > 1 and array.dtype.name.startswith(_CODE_DTYPE_PREFIXES)
