"""Estimates a model's memory use and traffic from its shapes, before any weight is read."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax

from moejax.errors import MoejaxError
from moejax.models.base import LanguageModel
from moejax.quant.tensor import QuantizedTensor
from moejax.utils import memory


def count_parameters(tree: Any) -> int:
    """Returns the number of values in `tree`. A quantized weight counts as if dequantized."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, QuantizedTensor))
    return sum(math.prod(leaf.shape) for leaf in leaves)


def estimate_decode_step_bytes(
    model: LanguageModel,
    active_expert_count: float,
    count_size: Callable[[Any], int] = memory.count_bytes,
) -> float:
    """Returns the size of the weights that one decode step reads.

    Args:
        model: The model, which may be abstract.
        active_expert_count: The mean number of experts that the step activates in a layer.
        count_size: Measures a tree of weights. The default counts bytes.
    """
    decoder = model.model
    inactive_fraction = 1 - active_expert_count / max(model.config.num_local_experts, 1)
    total_size = count_size([decoder.layers, decoder.norm, model.lm_head or decoder.embed_tokens])
    expert_size = count_size([moe.experts for moe in decoder.moe_layers.values()])
    return total_size - inactive_fraction * expert_size


def list_memory_reduction_options(model: LanguageModel) -> list[dict[str, str]]:
    """Returns load options that reduce the size of `model`, in order of increasing error."""
    bfloat16 = {"dtype": "bfloat16"}
    quantized = {"quantize": "mxfp4" if model.model.moe_layers else "decoder=W4/g64/asym"}
    return [bfloat16, quantized, bfloat16 | quantized]


def format_flags(options: Mapping[str, str]) -> str:
    return " ".join(f"--{name} {value}" for name, value in options.items())


def check_model_fits(model: LanguageModel, build_variant: Callable[..., LanguageModel]) -> None:
    """Raises `MoejaxError` if the weights exceed the free memory, naming options that would fit.

    Args:
        model: An abstract model.
        build_variant: Returns the abstract model for other `dtype` and `quantize` keywords.
    """
    devices = model.mesh.local_devices
    required_bytes = memory.get_required_bytes(model)
    free_bytes = memory.get_min_free_bytes(devices)
    if required_bytes <= free_bytes:
        return

    is_on_host = memory.is_on_host(jax.tree.leaves(model)[0])
    location = "of memory" if is_on_host else "on each device"
    message = (
        f"the model is too large: its weights need {required_bytes / 1e9:.1f} GB {location}, "
        f"and {free_bytes / 1e9:.1f} GB is free"
    )
    if devices[0].platform == "gpu":
        message += " in JAX's allocation (XLA_CLIENT_MEM_FRACTION, 0.75 by default)"
    for options in list_memory_reduction_options(model):
        variant_bytes = memory.get_required_bytes(build_variant(**options))
        if variant_bytes <= free_bytes:
            raise MoejaxError(
                f"{message}; it would fit with {format_flags(options)} "
                f"({variant_bytes / 1e9:.1f} GB)"
            )

    if is_on_host:
        requirement = f"{variant_bytes / 1e9:.1f} GB"
    else:
        device_count = math.ceil(variant_bytes * model.mesh.size / max(free_bytes, 1))
        requirement = f"at least {device_count} such devices"
    raise MoejaxError(
        f"{message}; even in bfloat16 with --quantize {options['quantize']} it needs {requirement}"
    )
