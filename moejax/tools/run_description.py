"""Describes what determines a result: the model and the settings, but no path, mesh or batch size.

Each line of a results file stores its description, which a resumed run compares with its own.
"""

import dataclasses
import json
from typing import Any

import jax.numpy as jnp
import xxhash

from moejax.checkpoint.digest import hash_tensors
from moejax.checkpoint.metadata import compute_checksum
from moejax.checkpoint.reader import CheckpointReader
from moejax.files.paths import Source
from moejax.generation.sampling_params import SamplingParams
from moejax.loading.adapter import read_adapter
from moejax.loading.model_checkpoint import ModelCheckpoint

Description = dict[str, Any]  # JSON values, with None for a default

_MAX_VERBATIM_LENGTH = 80  # of a value's JSON; a longer one is stored as a hash
_SAMPLING_SETTINGS = ("top_k", "top_p", "seed")
# These fields of config.json say where it came from.
_CONFIG_METADATA = ("_name_or_path", "transformers_version")


def describe_settings(settings: SamplingParams, *, system: str | None, raw: bool) -> Description:
    """Describes one prompt's settings, so that two with the same effect are equal.

    The keys are stored in results files, and most are the field names of `SamplingParams`.
    """
    description = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        is_default = value == field.default and field.name != "max_tokens"
        description[field.name] = None if is_default else value
    if settings.temperature == 0:
        description |= dict.fromkeys(_SAMPLING_SETTINGS)
    if settings.reasoning_effort == "medium":
        description["reasoning_effort"] = None
    description |= {"system": system or None, "raw": raw or None}
    return {name: _abbreviate_value(value) for name, value in description.items()}


def describe_configuration(checkpoint: ModelCheckpoint, tokenizer: Source | None) -> Description:
    """Describes the config, tokenizer and quantization of a model, without reading weights."""
    hf_config = {
        key: value for key, value in checkpoint.hf_config.items() if key not in _CONFIG_METADATA
    }
    if tokenizer is None:
        tokenizer_files = checkpoint.read_tokenizer_files()
    else:
        tokenizer_files = ModelCheckpoint(tokenizer).read_standalone_tokenizer_files()
    file_hashes = {
        name: xxhash.xxh3_64_hexdigest(content) for name, content in tokenizer_files.items()
    }
    quantization = None
    if recipe := checkpoint.recipe:
        rules = [[rule.pattern.pattern, dataclasses.asdict(rule.scheme)] for rule in recipe.rules]
        quantization = _hash_json([rules, recipe.definition.get("drop_prefixes") or []])
    return {
        "config": _hash_json([hf_config, checkpoint.config.eos_token_id]),
        "tokenizer": _hash_json(file_hashes) if file_hashes else None,
        "quantize": quantization,
    }


def describe_weights(
    checkpoint: ModelCheckpoint, dtype: str | None, adapter: Source | None
) -> Description:
    """Describes the weights of `checkpoint`, as loaded with `dtype` and `adapter`."""
    checkpoint.download_weights()
    stored_dtypes = {tensor.dtype for tensor in checkpoint.reader.tensors.values()}
    float_dtypes = {stored.name for stored in stored_dtypes if jnp.issubdtype(stored, jnp.floating)}
    adapter_hash = None
    if adapter is not None:
        lora = read_adapter(adapter, checkpoint)
        checksums = {path: compute_checksum(factor) for path, factor in lora.factors.items()}
        adapter_hash = _hash_json([lora.alpha / lora.rank, checksums])
    tensor_hashes = hash_tensors(checkpoint.reader)
    if checkpoint.hf_config.get("vision_config"):
        for path in checkpoint.reader.list_projector_files():
            tensor_hashes |= hash_tensors(CheckpointReader(str(path)))
    return {
        "weights": _hash_json(tensor_hashes),
        "dtype": None if float_dtypes == {dtype} else dtype,
        "adapter": adapter_hash,
    }


def list_differences(stored: Description, current: Description) -> list[str]:
    """Returns a phrase for each key of `current` that has another value in `stored`."""
    return [
        f"{name} was {_format_value(stored.get(name))} and is now {_format_value(value)}"
        for name, value in current.items()
        if stored.get(name) != value
    ]


def _format_value(value: Any) -> str:
    return "the default" if value is None else json.dumps(value)


def _abbreviate_value(value: Any) -> Any:
    """Returns `value` as it reads back from JSON, or its hash if it is long or has objects."""
    text = json.dumps(value)
    if len(text) <= _MAX_VERBATIM_LENGTH and "{" not in text:
        return json.loads(text)
    return _hash_text(text)  # the order of a schema's properties is that of the output's


def _hash_json(value: Any) -> str:
    return _hash_text(json.dumps(value, sort_keys=True))


def _hash_text(text: str) -> str:
    return f"xxh3:{xxhash.xxh3_64_hexdigest(text.encode())}"
