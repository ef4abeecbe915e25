"""Determines the stored name and the orientation of each weight, for each format."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from moejax.checkpoint.formats import tensorstore
from moejax.checkpoint.tensor import LazyTensor
from moejax.checkpoint.weight_map import StoredWeightSpec
from moejax.models.base import LanguageModel
from moejax.quant.scheme import CODES_PER_BLOCK, MXFP4
from moejax.quant.tensor import QuantizedTensor
from moejax.saving.write_spec import (
    PendingQuantization,
    WeightPart,
    WriteSpec,
    get_quantized_spec,
)
from moejax.utils.pytree import get_param_shapes, get_variables

_NEVER_MXFP4_MODULES = (
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "model.embed_tokens",
    "lm_head",
)


def build_model_specs(
    abstract_model: LanguageModel, weights: Mapping[str, WeightPart], format: str
) -> list[WriteSpec]:
    """Returns the specs that write `weights`, which are the model's parameters by path."""
    if format == "safetensors":
        return _build_safetensors_specs(abstract_model, weights)
    prefix = _get_name_prefix(format)
    specs = []
    for path, variable in get_variables(abstract_model).items():
        sharded_axis = next((index for index, axis in enumerate(variable.axes) if axis), 0)
        specs.append(_build_spec(prefix + path, [weights[path]], format, sharded_axis))
    return specs


def build_tensor_specs(weights: Mapping[str, WeightPart], format: str) -> list[WriteSpec]:
    """Returns the specs for an unsupported family: each weight keeps its name and orientation."""
    prefix = _get_name_prefix(format)
    return [
        _build_spec(prefix + name.removeprefix(prefix), [weight], format)
        for name, weight in weights.items()
    ]


def has_moejax_quantization(specs: Sequence[WriteSpec]) -> bool:
    """Returns whether `specs` are for safetensors, in a quantization that transformers lacks."""
    return any(spec.quantization_entry and spec.transposed for spec in specs)


def build_quantization_config(specs: Sequence[WriteSpec]) -> dict[str, Any] | None:
    """Returns the `quantization_config` with which transformers reads `specs`, or rejects them."""
    if has_moejax_quantization(specs):
        # transformers initializes randomly each weight whose name it does not find, and skips a
        # quant_method that it does not know. A config without that key makes it raise an error.
        return {"format": "moejax", "note": "for transformers, use moejax convert --expand"}
    if not any(spec.uses_mxfp4_blocks for spec in specs):
        return None
    unquantized_experts = [
        spec.name.removesuffix(".down_proj")
        for spec in specs
        if spec.name.endswith(".experts.down_proj") and not spec.uses_mxfp4_blocks
    ]
    modules = [*_NEVER_MXFP4_MODULES, *unquantized_experts]
    return {"quant_method": "mxfp4", "modules_to_not_convert": modules}


def _get_name_prefix(format: str) -> str:
    return f"{tensorstore.PREFIX}/" if format == "tensorstore" else ""


def _build_safetensors_specs(
    abstract_model: LanguageModel, weights: Mapping[str, WeightPart]
) -> list[WriteSpec]:
    quantized_specs = {
        path: spec for path, weight in weights.items() if (spec := get_quantized_spec(weight))
    }
    uses_mxfp4_blocks = _can_use_mxfp4_blocks(abstract_model, quantized_specs)
    # transformers reads no other quantized layout. MLX's names fuse no weights, so each of them
    # can have a different scheme.
    uses_mlx_names = quantized_specs and not uses_mxfp4_blocks
    weight_map = abstract_model.weight_maps["mlx" if uses_mlx_names else "transformers"]

    def build_fused_spec(name: str, stored_specs: Mapping[str, StoredWeightSpec]) -> WriteSpec:
        parts = [_mark_part_transposed(weights[path]) for path in stored_specs]
        stored_spec = next(iter(stored_specs.values()))
        spec = _build_spec(name, parts, "safetensors")
        spec = dataclasses.replace(spec, interleaved=stored_spec.interleaved)
        if isinstance(parts[0], LazyTensor):
            transposed = bool(stored_spec.transposed)
            # Chunks follow the first stored axis.
            axis = 1 if transposed and len(parts[0].shape) == 2 else 0
            return dataclasses.replace(spec, axis=axis, transposed=transposed)
        if uses_mxfp4_blocks:
            array_names = {"codes": f"{name}_blocks", "scales": f"{name}_scales"}
            return dataclasses.replace(spec, array_names=array_names, uses_mxfp4_blocks=True)
        return spec

    groups = weight_map.group_paths_by_stored_name(get_param_shapes(abstract_model))
    return [build_fused_spec(name, stored_specs) for name, stored_specs in groups.items()]


def _can_use_mxfp4_blocks(
    abstract_model: LanguageModel, quantized_specs: Mapping[str, QuantizedTensor]
) -> bool:
    """Returns whether the quantized weights are all the experts of some layers, in MXFP4."""
    modules = {path.rsplit("/", 2)[0] for path in quantized_specs}
    expert_kernels = {
        f"{module}/{projection}_proj/kernel"
        for module in modules
        if module.endswith("/experts")
        for projection in ("gate", "up", "down")
    }
    return (
        abstract_model.has_mxfp4_blocks
        and quantized_specs.keys() == expert_kernels
        and all(
            spec.scheme == MXFP4 and spec.matrix_shape[-2] % CODES_PER_BLOCK == 0
            for spec in quantized_specs.values()
        )
    )


def _build_spec(name: str, parts: Sequence[WeightPart], format: str, axis: int = 0) -> WriteSpec:
    """Returns the spec of one stored weight. `axis` applies only if it is unquantized."""
    quantized_spec = get_quantized_spec(parts[0])
    if not quantized_spec:
        return WriteSpec(name, parts, axis)
    # Chunks follow the experts or the outputs, since quantization groups run along the inputs.
    axis = 0 if len(quantized_spec.matrix_shape) == 3 else 1
    if format != "safetensors":
        array_names = {key: f"{name}/{key}" for key in quantized_spec.parts}
        return WriteSpec(name, parts, axis, array_names=array_names)
    array_names = {key: f"{name.removesuffix('.weight')}.{key}" for key in quantized_spec.parts}
    array_names["codes"] = name
    return WriteSpec(name, parts, axis, transposed=True, array_names=array_names)


def _mark_part_transposed(part: WeightPart) -> WeightPart:
    """Gives a quantized `part` the logical shape `[..., out, in]`, which safetensors uses."""
    if isinstance(part, PendingQuantization):
        return part._replace(spec=_mark_weight_transposed(part.spec))
    return _mark_weight_transposed(part) if isinstance(part, QuantizedTensor) else part


def _mark_weight_transposed(weight: QuantizedTensor) -> QuantizedTensor:
    *stack_shape, in_features, out_features = weight.matrix_shape
    shape = (*stack_shape, out_features, in_features)
    return dataclasses.replace(weight, shape=shape, transposed=True)
