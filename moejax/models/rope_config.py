"""Reads and writes the RoPE keys of a `config.json`.

transformers 4 stores `rope_theta` beside a `rope_scaling` block, and transformers 5 stores
everything in `rope_parameters`. Model cards tell users to add `rope_scaling` to either form, so
the two blocks and the top-level keys are merged, and contradictory values are rejected.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from moejax.errors import MoejaxError
from moejax.files.io import drop_nulls
from moejax.layers.rope import Rope, Yarn
from moejax.models.config_validation import (
    merge_sections,
    select_init_fields,
    validate_config_fields,
    validate_section,
)
from moejax.utils.validation import PositiveFloat, PositiveInt, validate_positive

ROTARY_FACTOR_KEY = "partial_rotary_factor"
_ORIGINAL_CONTEXT_KEY = "original_max_position_embeddings"
_TOP_LEVEL_KEYS = (
    "rope_theta",
    ROTARY_FACTOR_KEY,
    _ORIGINAL_CONTEXT_KEY,
    "mscale",
    "mscale_all_dim",
)
ROPE_KEYS = ("rope_parameters", "rope_scaling", *_TOP_LEVEL_KEYS)

_ROPE_TYPES = ("default", "linear", "yarn")
_YARN_KEYS = tuple(field.name for field in dataclasses.fields(Yarn))
_APPLIED_KEYS = ("rope_type", "rope_theta", ROTARY_FACTOR_KEY, "attn_factor", *_YARN_KEYS)
# `finetuned` matters only to dynamic YaRN. The others split a head among position axes (M-RoPE),
# and every token has the same position on all axes in these families.
_NO_EFFECT_KEYS = ("finetuned", "mrope_section", "mrope_interleaved", "interleaved")
# Keys that are accepted only with the value that leaves RoPE unchanged.
_NEUTRAL_VALUES = {"mscale": 1, "mscale_all_dim": 0, "extrapolation_factor": 1}

# The accepted ranges of the numeric fields of `Rope` and `Yarn`.
_FIELD_ANNOTATIONS = {
    "theta": PositiveFloat,
    "partial_rotary_factor": PositiveFloat,
    "linear_factor": PositiveFloat,
    "factor": PositiveFloat,
    "original_max_position_embeddings": PositiveInt,
    "beta_fast": PositiveFloat,
    "beta_slow": PositiveFloat,
    "attention_factor": PositiveFloat | None,
}


def validate_rope(rope: Rope) -> None:
    """Raises `MoejaxError` if a field of `rope` or of its YaRN settings is invalid."""
    validate_config_fields(rope, _FIELD_ANNOTATIONS)
    if rope.yarn:
        validate_config_fields(rope.yarn, _FIELD_ANNOTATIONS)


def read_rope(hf_config: Mapping[str, Any], default: Rope) -> Rope:
    """Returns the RoPE that `hf_config` describes. `default` is the family's."""
    block = _merge_blocks(hf_config, default)
    rope_type = block.get("rope_type")
    rope = dataclasses.replace(
        default,
        theta=block.get("rope_theta", default.theta),
        partial_rotary_factor=block.get(ROTARY_FACTOR_KEY, default.partial_rotary_factor),
    )
    if rope_type is None:
        return rope
    if rope_type == "yarn":
        return dataclasses.replace(rope, yarn=_read_yarn(block))
    if rope_type == "linear" and "factor" not in block:
        raise MoejaxError("config: the RoPE settings have rope_type='linear' and no factor")
    return dataclasses.replace(rope, yarn=None, linear_factor=block.get("factor", 1.0))


def write_rope(rope: Rope, default: Rope) -> dict[str, Any]:
    """Returns the keys that describe `rope` to both transformers 4 and transformers 5."""
    scaling: dict[str, Any] = {"rope_type": "default"}
    if rope.yarn:
        scaling = {"rope_type": "yarn", **drop_nulls(dataclasses.asdict(rope.yarn))}
    elif rope.linear_factor != 1:
        scaling = {"rope_type": "linear", "factor": rope.linear_factor}
    rope_keys = {"rope_theta": rope.theta, "rope_scaling": scaling}
    if rope.partial_rotary_factor == default.partial_rotary_factor == 1:
        return rope_keys
    return {ROTARY_FACTOR_KEY: rope.partial_rotary_factor, **rope_keys}


def standardize_rope(hf_config: Mapping[str, Any], default: Rope) -> dict[str, Any]:
    """Returns `hf_config` with RoPE keys from which transformers computes the same RoPE as moejax.

    transformers ignores `attn_factor`, and all of `rope_parameters` if `rope_scaling` is set.
    """
    block = _merge_blocks(hf_config, default)
    if "attn_factor" in block:
        if block["rope_type"] == "yarn":
            block["attention_factor"] = _read_yarn(block).attention_scaling
        del block["attn_factor"]
    top_level = {key: block[key] for key in ("rope_theta", ROTARY_FACTOR_KEY) if key in block}
    standardized = dict(hf_config)
    if hf_config.get("rope_parameters"):
        standardized["rope_parameters"] = block
    elif hf_config.get("rope_parameters") is None:
        standardized.pop("rope_parameters", None)  # transformers' Cohere2-MoE fails on null
    if hf_config.get("rope_scaling"):
        standardized["rope_scaling"] = {key: block[key] for key in block if key not in top_level}
    if hf_config.get("rope_scaling") or "rope_theta" in hf_config:
        standardized |= top_level
    return standardized


def _merge_blocks(hf_config: Mapping[str, Any], default: Rope) -> dict[str, Any]:
    """Returns all RoPE keys as one validated block, which has no `rope_type` if none is set."""
    parameters = _read_block("rope_parameters", hf_config)
    scaling = _read_block("rope_scaling", hf_config)
    if "rope_type" in scaling and parameters.get("rope_type") == "default":
        del parameters["rope_type"]
    top_level = drop_nulls({key: hf_config.get(key) for key in _TOP_LEVEL_KEYS})
    # Some writers store the class default at the top level, whatever the block contains.
    class_defaults = {"rope_theta": default.theta, ROTARY_FACTOR_KEY: default.partial_rotary_factor}
    for key, value in class_defaults.items():
        if key in parameters | scaling and top_level.get(key) == value:
            del top_level[key]
    block = merge_sections(
        {"the top level": top_level, "rope_parameters": parameters, "rope_scaling": scaling}
    )
    if scaling or hf_config.get("rope_parameters") is not None:
        block.setdefault("rope_type", "default")
    _validate_block(block, default)
    return block


def _read_block(name: str, hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the non-null keys of the block `name`, with `type` renamed to `rope_type`."""
    block = dict(validate_section(name, hf_config.get(name) or {}))
    if block and all(key.endswith("_attention") for key in block):
        first_block, *other_blocks = block.values()
        if any(other_block != first_block for other_block in other_blocks):
            raise MoejaxError(
                f"config: {name} differs between {' and '.join(block)}; "
                "moejax supports only the same RoPE settings for every layer type"
            )
        block = dict(validate_section(f"{name}.{next(iter(block))}", first_block))
    if "truncate" in block and block["truncate"] is None:
        block["truncate"] = False  # transformers tests its truth value, and defaults to true
    legacy = drop_nulls({"rope_type": block.pop("type", None)})
    return merge_sections({f"{name}.type": legacy, name: drop_nulls(block)})


def _validate_block(block: Mapping[str, Any], default: Rope) -> None:
    rope_type = block.get("rope_type", "default")
    if rope_type not in _ROPE_TYPES:
        raise MoejaxError(
            f"config: unknown RoPE type {rope_type!r}; accepted: {', '.join(_ROPE_TYPES)}"
        )
    neutral_values = dict(_NEUTRAL_VALUES)
    if default.partial_rotary_factor == 1:
        neutral_values[ROTARY_FACTOR_KEY] = 1
    for key, value in block.items():
        if key in neutral_values and value != neutral_values[key]:
            raise MoejaxError(
                f"config: the RoPE setting {key} is not supported with the value {value!r}; "
                f"accepted: {neutral_values[key]}"
            )
        if key not in (*_APPLIED_KEYS, *_NO_EFFECT_KEYS, *neutral_values):
            raise MoejaxError(
                f"config: the RoPE setting {key} is not supported (its value is {value!r:.80}); "
                f"accepted: {', '.join(_APPLIED_KEYS)}"
            )
    scaling_keys = ("attention_factor", "attn_factor")
    unused_keys = {"default": ("factor", *scaling_keys), "linear": scaling_keys, "yarn": ()}
    for key in unused_keys[rope_type]:
        if block.get(key, 1) != 1:
            raise MoejaxError(
                f"config: the RoPE settings have {key}={block[key]!r}, but no rope_type that "
                f"uses it: rope_type is {rope_type!r}, and 'yarn' would"
            )


def _read_yarn(block: Mapping[str, Any]) -> Yarn:
    for key in ("factor", _ORIGINAL_CONTEXT_KEY):
        if key not in block:
            raise MoejaxError(f"config: the YaRN settings are missing the required key {key}")
    yarn = Yarn(**select_init_fields(Yarn, block))
    if block.get("attn_factor", 1) == 1:
        return yarn
    # vLLM's `attn_factor` multiplies the default scaling, and `attention_factor` replaces it.
    if "attention_factor" in block:
        raise MoejaxError(
            f"config: the YaRN settings have both attn_factor={block['attn_factor']!r} and "
            f"attention_factor={block['attention_factor']!r}; keep one of them"
        )
    validate_positive("config: factor", yarn.factor)
    multiplier = validate_positive("config: attn_factor", block["attn_factor"])
    return dataclasses.replace(yarn, attention_factor=multiplier * yarn.attention_scaling)
