"""Converts LoRA factors to and from PEFT's tensor names and layout.

PEFT stores A as `[num_experts * rank, in_features]` and B as `[out_features, rank * num_experts]`,
with the gate and up projections of experts fused. A dense projection counts as one expert.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from moejax.lora.inject import LoraTarget
from moejax.models.base import LanguageModel
from moejax.utils.indexing import Shape

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_TENSOR_PREFIX = "base_model.model."


def is_linear_module(target: LoraTarget) -> bool:
    """Returns whether transformers implements `target` as a module, and not a bare parameter."""
    return target.name not in ("router", "gate_up_proj", "down_proj")


def get_target_name(model: LanguageModel, target: LoraTarget) -> str:
    """Returns the name of the module or parameter `target` in a loaded transformers model."""
    name = target.paths[0].replace("experts/gate_proj", "experts/gate_up_proj").replace("/", ".")
    if target.name == "router":
        name += ".weight"
    for moejax_name, transformers_name in model.peft_module_renames.items():
        name = name.replace(moejax_name, transformers_name)
    return name


def get_tensor_names(
    model: LanguageModel, target: LoraTarget, all_targets: Collection[LoraTarget]
) -> tuple[str, str]:
    """Returns the stored names of factors A and B of `target`, in an adapter of `all_targets`."""
    module_name = get_target_name(model, target)
    if not is_linear_module(target):
        module_name = module_name.rpartition(".")[0]
    # PEFT wraps a module once for each adapted parameter, and the later wrapper holds the earlier.
    if target.name == "gate_up_proj" and target._replace(name="down_proj") in all_targets:
        module_name += ".base_layer"
    prefix = _TENSOR_PREFIX + module_name
    return f"{prefix}.lora_A.weight", f"{prefix}.lora_B.weight"


def build_adapter_config(
    model: LanguageModel, targets: Sequence[LoraTarget], rank: int, scale: float
) -> dict[str, Any]:
    """Returns the content of `adapter_config.json`."""
    alpha = round(scale * rank, 9)
    module_names = []
    parameter_names = []
    for target in targets:
        if is_linear_module(target):
            module_names.append(get_target_name(model, target))
        else:
            parameter_names.append(get_target_name(model, target))
    metadata = model.checkpoint_metadata
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": metadata.source if metadata else None,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": module_names,
        "target_parameters": parameter_names or None,
    }


def get_stored_shapes(kernel_shapes: Sequence[Shape], rank: int) -> tuple[Shape, Shape]:
    """Returns the shapes of PEFT's A and B for a target whose kernels have `kernel_shapes`."""
    *stack_shape, in_features, out_features = kernel_shapes[0]
    total_rank = rank * math.prod(stack_shape)
    return (total_rank, in_features), (out_features * len(kernel_shapes), total_rank)


def to_peft_layout(
    model: LanguageModel, target: LoraTarget, factors: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns PEFT's A and B for `target`, given the model's `factors` by path."""
    a = factors[f"{target.paths[0]}/lora/a"]
    b_parts = [factors[f"{path}/lora/b"] for path in target.paths]
    fused_axis = -1 if model.interleaves_gate_up else -2
    b = np.stack(b_parts, fused_axis).reshape(*b_parts[0].shape[:-1], -1)
    stored_a = a.mT.reshape(-1, a.shape[-2])
    stored_b = b.T.reshape(b.shape[-1], -1)
    return np.ascontiguousarray(stored_a), np.ascontiguousarray(stored_b)


def from_peft_layout(
    model: LanguageModel,
    target: LoraTarget,
    stored_a: np.ndarray,
    stored_b: np.ndarray,
    stack_shape: Shape,
) -> dict[str, np.ndarray]:
    """Returns the factors of `target` by path. `stack_shape` is `(num_experts,)` or `()`."""
    part_count = len(target.paths)
    b = stored_b.reshape(len(stored_b), -1, *stack_shape).T
    if model.interleaves_gate_up:
        b_parts = [b[..., offset::part_count] for offset in range(part_count)]
    else:
        b_parts = np.split(b, part_count, -1)
    factors = {f"{path}/lora/b": part for path, part in zip(target.paths, b_parts, strict=True)}
    factors[f"{target.paths[0]}/lora/a"] = stored_a.reshape(*stack_shape, -1, stored_a.shape[1]).mT
    return factors
