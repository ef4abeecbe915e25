"""Validates a PEFT `adapter_config.json`. Each key is applied, has no effect, or is rejected."""

import math
import re
from collections.abc import Mapping
from typing import Any

from moejax.errors import MoejaxError
from moejax.lora.inject import validate_rank_and_alpha
from moejax.utils.validation import validate_positive

_APPLIED_KEYS = frozenset({
    "peft_type", "peft_version", "r", "lora_alpha", "use_rslora", "init_lora_weights",
    "target_modules", "target_parameters", "exclude_modules", "modules_to_save",
    "layers_to_transform", "layers_pattern",
})  # fmt: skip
_NO_EFFECT_KEYS = frozenset({
    # Metadata.
    "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
    # Used only in training, or to assign layers to devices.
    "lora_dropout", "velora_config", "runtime_config", "megatron_config", "megatron_core",
    # Used only with a value of init_lora_weights or use_qalora, which are checked.
    "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config",
    "qalora_group_size",
    # These act through additional tensors, which are rejected by name.
    "bias", "ensure_weight_tying",
    # PEFT resets it for a linear layer, and every supported projection is one.
    "fan_in_fan_out",
})  # fmt: skip
# The other initializers modify the base weights.
_SUPPORTED_INITIALIZERS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_NAME_LIST_KEYS = ("target_parameters", "modules_to_save")
_NAME_LIST_OR_STRING_KEYS = ("target_modules", "exclude_modules", "layers_pattern")


def validate_config(config: Mapping[str, Any], source: object) -> None:
    """Rejects a `config` that is not standard LoRA. `source` names the adapter in errors."""

    def build_error(key: str, expected: str) -> MoejaxError:
        value = config.get(key)
        return MoejaxError(
            f"{source} is not plain LoRA: its {key} is {value!r:.80}, expected {expected}"
        )

    if config.get("peft_type") != "LORA":
        raise build_error("peft_type", "'LORA'")
    if config.get("init_lora_weights", True) not in _SUPPORTED_INITIALIZERS:
        raise build_error("init_lora_weights", f"one of {_SUPPORTED_INITIALIZERS}")
    for key, value in config.items():
        # PEFT enables some variants with an empty object, which selects their defaults.
        is_enabled = bool(value) or (value == {} and not key.endswith("_pattern"))
        if is_enabled and key not in _APPLIED_KEYS | _NO_EFFECT_KEYS:
            raise build_error(key, "null or false")
    for key in (*_NAME_LIST_KEYS, *_NAME_LIST_OR_STRING_KEYS):
        value = config.get(key) or []
        is_name_list = isinstance(value, list) and all(isinstance(name, str) for name in value)
        if not is_name_list and (key in _NAME_LIST_KEYS or not isinstance(value, str)):
            raise build_error(key, "a list of names")
    if not isinstance(config.get("layers_to_transform"), int | list | None):
        raise build_error("layers_to_transform", "a layer index or a list of them")


def get_rank_and_alpha(config: Mapping[str, Any]) -> tuple[int, float]:
    """Returns the rank, and the alpha for which the adapter's scale is `alpha / rank`."""
    alpha = validate_positive("lora_alpha", config.get("lora_alpha"))
    rank, alpha = validate_rank_and_alpha(config.get("r"), alpha)
    return rank, alpha * math.sqrt(rank) if config.get("use_rslora") else alpha


def selects_parameter(config: Mapping[str, Any], name: str) -> bool:
    """Returns whether PEFT adapts the bare parameter `name`, such as a stack of experts."""
    return _matches_name(config.get("target_parameters"), name)


def selects_module(config: Mapping[str, Any], name: str, layer_index: int) -> bool:
    """Returns whether PEFT adapts the linear module `name`, in the layer `layer_index`."""
    if _matches_name(config.get("exclude_modules"), name):
        return False
    saved_modules = config.get("modules_to_save") or ()
    if any(_matches_regex(rf"(.*\.)?{module}(\..*)?", name) for module in saved_modules):
        return False
    targets = config.get("target_modules")
    if targets is None:  # PEFT then uses defaults for the architecture, which the tensors show
        return config.get("target_parameters") is None
    if isinstance(targets, str):
        return targets.lower() == "all-linear" or _matches_regex(targets, name)
    # The layer filter applies only to targets that are given as suffixes.
    return name in targets or (
        _matches_name(targets, name) and _selects_layer(config, name, layer_index)
    )


def _selects_layer(config: Mapping[str, Any], name: str, layer_index: int) -> bool:
    """Applies `layers_to_transform` and `layers_pattern` to the module `name`."""
    indices = config.get("layers_to_transform")
    if indices is None or indices == []:
        return True
    patterns = config.get("layers_pattern") or ["[^.]*"]
    patterns = [patterns] if isinstance(patterns, str) else patterns
    is_in_stack = any(_matches_regex(rf"(.*\.)?{pattern}\.\d+\..*", name) for pattern in patterns)
    return is_in_stack and layer_index in ([indices] if isinstance(indices, int) else indices)


def _matches_name(selector: str | list[str] | None, name: str) -> bool:
    """Matches `name` against a regular expression, or a list of its possible suffixes."""
    if isinstance(selector, str):
        return _matches_regex(selector, name)
    return any(f".{name}".endswith(f".{suffix}") for suffix in selector or ())


def _matches_regex(pattern: str, name: str) -> bool:
    try:
        return re.fullmatch(pattern, name) is not None
    except re.error as error:
        raise MoejaxError(
            f"adapter_config.json has the invalid regular expression {pattern!r:.80}: {error}"
        ) from None
