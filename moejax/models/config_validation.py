"""Helpers that parse and validate the values in any family's `config.json`."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from moejax.errors import MoejaxError
from moejax.files.io import drop_nulls
from moejax.utils.validation import validate_value


class SubConfig:
    """The base class of a dataclass that is an object inside `config.json`, such as an encoder's.

    `key_aliases` and `supported_values` have the same meaning as in `Config`.
    """

    key_aliases: ClassVar[Mapping[str, str]] = {}
    supported_values: ClassVar[Mapping[str, tuple]] = {}


def validate_config_fields(config: Any, annotations: Mapping[str, Any] | None = None) -> None:
    """Validates each field of a frozen dataclass, after converting it to a hashable Python value.

    Args:
        config: The dataclass instance, which is updated in place.
        annotations: Annotations by field name, which replace those that the class declares.

    Raises:
        MoejaxError: If a value does not match its field's annotation.
    """
    for field in dataclasses.fields(config):
        annotation = (annotations or {}).get(field.name, field.type)
        is_boolean_field = annotation in (bool, tuple[bool, ...])
        value = _normalize_value(getattr(config, field.name), is_boolean_field)
        validate_value(f"config: {field.name}", value, annotation)
        object.__setattr__(config, field.name, value)


def _normalize_value(value: Any, is_boolean_field: bool) -> Any:
    """Converts lists to tuples, NumPy scalars to Python's, and numeric booleans to 0 or 1."""
    if isinstance(value, list | tuple):
        return tuple(_normalize_value(item, is_boolean_field) for item in value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool) and not is_boolean_field:
        return int(value)
    return value


def validate_supported_values(
    supported_values: Mapping[str, tuple], hf_config: Mapping[str, Any], source_name: str = "config"
) -> None:
    """Raises `MoejaxError` unless each key is absent or null in `hf_config`, or has a listed value.

    Args:
        supported_values: The accepted values of each key.
        hf_config: The keys to validate.
        source_name: The name of `hf_config` in the error message.
    """
    for key, accepted_values in supported_values.items():
        if hf_config.get(key) not in (None, *accepted_values):
            accepted = ", ".join(dict.fromkeys(map(repr, accepted_values))) or "null"
            raise MoejaxError(
                f"{source_name}: {key}={hf_config[key]!r:.80} is not supported; "
                f"accepted: {accepted}"
            )


def validate_section(name: str, value: Any) -> Mapping[str, Any]:
    """Returns `value`, or raises `MoejaxError` if it is not a JSON object."""
    if not isinstance(value, Mapping):
        raise MoejaxError(f"config: {name} must be an object, got {value!r:.80}")
    return value


def validate_layer_types(
    name: str, layer_types: Any, accepted_types: Sequence[str], num_layers: int
) -> None:
    """Raises `MoejaxError` unless `layer_types` lists one of `accepted_types` for each layer."""
    if not isinstance(layer_types, list | tuple) or len(layer_types) != num_layers:
        raise MoejaxError(f"config: {name} must list {num_layers} layers, got {layer_types!r:.80}")
    for layer_type in layer_types:
        if layer_type not in accepted_types:
            raise MoejaxError(
                f"config: unknown layer type {layer_type!r} in {name}; "
                f"accepted: {', '.join(accepted_types)}"
            )


def parse_channel_values(name: str, value: Any) -> tuple[float, ...]:
    """Returns `value`, which must list a number for each color channel, as a tuple."""
    is_triple = isinstance(value, list | tuple) and len(value) == 3
    if not is_triple or not all(isinstance(number, int | float) for number in value):
        raise MoejaxError(f"config: {name} must list three numbers, got {value!r:.80}")
    return tuple(value)


def parse_eos_token_ids(value: Any) -> tuple[int, ...]:
    """Returns a stored `eos_token_id`, which is null, one id or a list of ids, as a tuple."""
    if value is None:
        return ()
    token_ids = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(token_id, int) for token_id in token_ids):
        raise MoejaxError(
            f"config: eos_token_id must be a token id or a list of token ids, got {value!r:.80}"
        )
    return token_ids


def parse_sub_config(name: str, config_class: type[SubConfig], value: Any) -> SubConfig:
    """Returns the JSON object `value`, which is stored under `name`, as a `config_class`."""
    if isinstance(value, config_class):
        return value
    section = apply_key_aliases(validate_section(name, value), config_class.key_aliases)
    validate_supported_values(config_class.supported_values, section, f"config: {name}")
    return config_class(**select_init_fields(config_class, section))


def select_init_fields(config_class: Any, hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the non-null entries of `hf_config` that the dataclass's constructor accepts."""
    names = (field.name for field in dataclasses.fields(config_class) if field.init)
    return {name: hf_config[name] for name in names if hf_config.get(name) is not None}


def apply_key_aliases(
    hf_config: Mapping[str, Any], *alias_tables: Mapping[str, str]
) -> dict[str, Any]:
    """Returns the non-null entries of `hf_config`, with aliases renamed to their fields.

    Args:
        hf_config: The stored keys.
        *alias_tables: Mappings from a field name to another key for that field.

    Raises:
        MoejaxError: If a field and its alias have different values.
    """
    resolved = drop_nulls(hf_config)
    for aliases in alias_tables:
        for field, alias in aliases.items():
            if alias not in resolved:
                continue
            value = resolved.pop(alias)
            if resolved.setdefault(field, value) != value:
                raise MoejaxError(
                    f"config: {field}={resolved[field]!r:.80} and {alias}={value!r:.80} are the "
                    "same setting; remove one or make them equal"
                )
    return resolved


def merge_sections(sections: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the union of the mappings in `sections`, which must agree on their common keys.

    The keys of `sections` name the mappings in the error message.
    """
    merged: dict[str, Any] = {}
    section_names: dict[str, str] = {}
    for section_name, section in sections.items():
        for key, value in section.items():
            if key in merged and _to_json_value(merged[key]) != _to_json_value(value):
                raise MoejaxError(
                    f"config: {key} is {merged[key]!r:.80} in {section_names[key]} and "
                    f"{value!r:.80} in {section_name}; remove one or make them equal"
                )
            merged[key] = value
            section_names[key] = section_name
    return merged


def _to_json_value(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def flatten_section(hf_config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Moves the keys of the section `name` to the top level, where non-null keys take priority."""
    section = validate_section(name, hf_config.get(name) or {})
    outer = {key: value for key, value in drop_nulls(hf_config).items() if key != name}
    return {**section, **outer}


def nest_text_config(
    hf_config: Mapping[str, Any], outer_keys: Collection[str], **text_overrides: Any
) -> dict[str, Any]:
    """Moves the decoder's keys into `text_config`, as transformers stores a multimodal model.

    Args:
        hf_config: A flat config.
        outer_keys: The keys that stay at the top level, beside `model_type` and `architectures`.
        **text_overrides: Keys to add to `text_config`.
    """
    outer_keys = {"model_type", "architectures", *outer_keys}
    outer = {key: value for key, value in hf_config.items() if key in outer_keys}
    text_config = {key: value for key, value in hf_config.items() if key not in outer_keys}
    return outer | {"text_config": text_config | text_overrides}
