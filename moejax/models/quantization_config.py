"""Rejects the quantization keys of a `config.json` that change more than precision.

A scheme for activations or the KV cache only lets a runtime round them. moejax computes the same
function without that rounding, in the model's `dtype`, so those keys are accepted.
"""

from collections.abc import Mapping
from typing import Any

from moejax.errors import MoejaxError
from moejax.models.config_validation import validate_section

# compressed-tensors multiplies transforms at these locations into the weights before saving.
_FUSED_LOCATIONS = ("weight_input", "weight_output")


def validate_quantization(hf_config: Mapping[str, Any]) -> None:
    """Raises `MoejaxError` if `hf_config` transforms activations at run time."""
    for name in ("quantization_config", "compression_config"):
        section = validate_section(name, hf_config.get(name) or {})
        _validate_transforms(f"{name}.transform_config", section.get("transform_config"))


def _validate_transforms(name: str, transforms: Any) -> None:
    groups = validate_section(name, transforms or {}).get("config_groups") or {}
    for group_name, group in validate_section(f"{name}.config_groups", groups).items():
        group_key = f"{name}.config_groups.{group_name}"
        for target in validate_section(group_key, group).get("apply") or ():
            location = validate_section(f"{group_key}.apply", target).get("location")
            if location not in _FUSED_LOCATIONS:
                raise MoejaxError(
                    f"config: {group_key} transforms activations at location={location!r}, which "
                    f"moejax does not support; accepted: {', '.join(_FUSED_LOCATIONS)}"
                )
