"""Recognizes quantized weights in the layouts of OpenAI, MLX and compressed-tensors."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from moejax.checkpoint.tensor import LazyTensor, Weight
from moejax.errors import MoejaxError
from moejax.quant.scheme import (
    CODES_PER_BLOCK,
    MXFP4,
    NIBBLES_PER_WORD,
    NVFP4,
    SUPPORTED_BITS,
    Scheme,
)
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.indexing import Index, Shape, get_index_shape
from moejax.utils.math import ceil_div

_WORD_BITS = 32
_SCALE_DTYPES = {
    "mxfp4": ["uint8"],
    "nvfp4": ["uint8"],
    "affine": ["bfloat16", "float16", "float32"],
}

dequantize = jax.jit(QuantizedTensor.dequantize, static_argnums=1)


def group_quantized_tensors(
    tensors: Mapping[str, Weight], read_config: Callable[[], dict[str, Any]]
) -> dict[str, Weight]:
    """Replaces the tensors of each quantized weight with one entry, under its unquantized name.

    Args:
        tensors: The stored tensors by name. Entries that are already grouped are kept.
        read_config: Returns `config.json`. It is called only for layouts that depend on it.
    """
    weights = dict(tensors)
    for name, tensor in tensors.items():
        if not isinstance(tensor, LazyTensor):
            continue
        blocks_match = re.fullmatch(r"(?P<name>.*)(?P<separator>[._])blocks", name)
        if blocks_match and tensor.dtype == np.uint8:
            prefix = blocks_match["name"] + blocks_match["separator"]
            weights[blocks_match["name"]] = _pop_openai_weight(weights, prefix)
        elif name.endswith(".weight_packed"):
            stem = name.removesuffix("_packed")
            weights[stem] = _pop_compressed_tensors_weight(weights, stem, read_config())
        elif tensor.dtype == np.uint32 and f"{name.removesuffix('.weight')}.scales" in tensors:
            weights[name] = _pop_mlx_weight(weights, name, read_config())
    return weights


def validate_quantized_weight(weight: QuantizedTensor) -> QuantizedTensor:
    """Returns the stored `weight`, or raises `MoejaxError` unless its parts match its scheme."""
    scheme = weight.scheme
    name = weight.codes.name
    if scheme.mode == "affine":
        is_supported = scheme.bits in SUPPORTED_BITS and scheme.group > 0
    else:
        is_supported = scheme in (MXFP4, NVFP4)
    if not is_supported:
        raise MoejaxError(
            f"{name} has an unsupported quantization scheme: mode={scheme.mode!r}, "
            f"bits={scheme.bits}, group_size={scheme.group}, symmetric={scheme.symmetric}"
        )
    if scheme.symmetric != (weight.biases is None) or len(weight.scales.shape) not in (2, 3):
        raise MoejaxError(f"{name} does not have the parts that {scheme} requires")
    accepted_dtypes = {
        "codes": ["uint32"],
        "scales": _SCALE_DTYPES[scheme.mode],
        "biases": [weight.scales.dtype.name],
        "divisors": ["float32"],
    }
    for part_name, part in weight.parts.items():
        expected_shape = weight.get_part_shape(part_name, weight.matrix_shape)
        if part.shape != expected_shape:
            raise MoejaxError(
                f"{part.name} has the wrong shape for {name}: as {scheme} it needs "
                f"{math.prod(expected_shape)} values, and has {math.prod(part.shape)}"
            )
        if part.dtype.name not in accepted_dtypes[part_name]:
            raise MoejaxError(
                f"{part.name} has dtype {part.dtype}; accepted for {scheme}: "
                f"{', '.join(accepted_dtypes[part_name])}"
            )
    return weight


def make_dequantized_tensor(weight: QuantizedTensor, dtype: DTypeLike) -> LazyTensor:
    """Returns the stored `weight` as a `[..., in, out]` tensor that is dequantized when read."""
    matrix_shape = weight.matrix_shape

    def compute_values(index: Index) -> np.ndarray:
        *batch_slices, _, output_slice = index
        loaded = weight.map_parts(
            lambda _, part: part.read_slice((*batch_slices, part.full_index[-2], output_slice))
        )
        loaded = dataclasses.replace(loaded, shape=get_index_shape(index), transposed=False)
        return np.asarray(dequantize(loaded, dtype))

    def get_chunk_shape() -> Shape:
        *batch_shape, _, out_features = weight.codes.get_chunk_shape()
        return (*batch_shape, matrix_shape[-2], out_features)

    return weight.codes.derive_tensor(matrix_shape, dtype, compute_values, get_chunk_shape)


def _pop_tensor(weights: dict[str, Weight], name: str, min_ndim: int = 2) -> LazyTensor:
    if name not in weights:
        raise MoejaxError(f"the checkpoint has 1 missing tensor ({name})")
    tensor = weights.pop(name)
    if not isinstance(tensor, LazyTensor) or len(tensor.shape) < min_ndim:
        raise MoejaxError(
            f"{name} has too few axes to be part of a quantized weight: "
            f"its shape is {list(tensor.shape)}, expected at least {min_ndim} axes"
        )
    return tensor


def _reinterpret_rows(tensor: LazyTensor, dtype: DTypeLike, axis_count: int) -> LazyTensor:
    """Merges the axes after the first `axis_count`, and views their bytes as `dtype`."""
    row_bytes = math.prod(tensor.shape[axis_count:]) * tensor.dtype.itemsize
    itemsize = np.dtype(dtype).itemsize
    if row_bytes % itemsize:
        raise MoejaxError(
            f"the rows of {tensor.name} have {row_bytes} bytes, expected a multiple of {itemsize}"
        )

    def view_rows(rows: np.ndarray) -> np.ndarray:
        return rows.reshape(*rows.shape[:axis_count], -1).view(dtype)

    return tensor.map_rows(axis_count, (row_bytes // itemsize,), dtype, view_rows)


def _build_weight(
    scheme: Scheme,
    in_features: int,
    codes: LazyTensor,
    scales: LazyTensor,
    biases: LazyTensor | None = None,
    divisors: LazyTensor | None = None,
) -> QuantizedTensor:
    """Builds a weight from parts with the outputs first, as all these libraries store them."""
    weight = QuantizedTensor(
        codes,
        scales,
        biases,
        divisors,
        shape=(*codes.shape[:-1], in_features),
        scheme=scheme,
        transposed=True,
    )
    return validate_quantized_weight(weight.map_parts(lambda _, part: part.mT))


def _pop_openai_weight(weights: dict[str, Weight], prefix: str) -> QuantizedTensor:
    """Reads MXFP4 blocks of `[..., out, block_count, 16]` bytes, in moejax's own nibble order."""
    blocks = _pop_tensor(weights, f"{prefix}blocks", min_ndim=3)
    scales = _pop_tensor(weights, f"{prefix}scales")
    codes = _reinterpret_rows(blocks, np.uint32, len(blocks.shape) - 2)
    return _build_weight(MXFP4, blocks.shape[-2] * CODES_PER_BLOCK, codes, scales)


def _pop_mlx_weight(
    weights: dict[str, Weight], name: str, hf_config: Mapping[str, Any]
) -> QuantizedTensor:
    module_name = name.removesuffix(".weight")
    codes = _pop_tensor(weights, name)
    scales = _pop_tensor(weights, f"{module_name}.scales")
    biases_name = f"{module_name}.biases"
    biases = _pop_tensor(weights, biases_name) if biases_name in weights else None
    options = hf_config.get("quantization") or hf_config.get("quantization_config") or {}
    try:
        # A module's entry is an object that overrides the global options, or `true`.
        if isinstance(options.get(module_name), dict):
            options = options[module_name]
        mode = options.get("mode", "affine")
        group_size = int(options["group_size"])
        scheme = Scheme(mode, int(options["bits"]), group_size, symmetric=mode != "affine")
    except AttributeError, KeyError, TypeError, ValueError:
        raise MoejaxError(
            f"{name} is quantized, but config.json has no quantization.bits and group_size"
        ) from None
    return _build_weight(scheme, scales.shape[-1] * group_size, codes, scales, biases)


def _pop_compressed_tensors_weight(
    weights: dict[str, Weight], name: str, hf_config: Mapping[str, Any]
) -> QuantizedTensor:
    packed_codes = _pop_tensor(weights, f"{name}_packed")
    scales = _pop_tensor(weights, f"{name}_scale")
    codes = _reinterpret_rows(packed_codes, np.uint32, len(packed_codes.shape) - 1)
    if f"{name}_global_scale" in weights:
        # moejax does not quantize activations, so it ignores their scale.
        weights.pop(name.removesuffix("weight") + "input_global_scale", None)
        global_scale = _pop_tensor(weights, f"{name}_global_scale", min_ndim=0)
        return _build_nvfp4_weight(codes, scales, global_scale)

    if f"{name}_g_idx" in weights:
        raise MoejaxError(f"{name} uses activation order (g_idx), which is not supported")
    bits = _read_code_bits(codes, _pop_tensor(weights, f"{name}_shape", min_ndim=1), hf_config)
    in_features = _WORD_BITS * codes.shape[-1] // bits
    group_size = in_features // max(scales.shape[-1], 1)
    if f"{name}_zero_point" not in weights:
        return _build_weight(Scheme("affine", bits, group_size), in_features, codes, scales)

    zero_points = _pop_tensor(weights, f"{name}_zero_point", min_ndim=0)
    biases = _derive_biases(zero_points, scales, bits)
    row_axis_count = len(codes.shape) - 1
    float32_scales = scales.map_rows(
        row_axis_count, scales.shape[row_axis_count:], np.float32, lambda rows: rows.astype("f4")
    )
    scheme = Scheme("affine", bits, group_size, symmetric=False)
    return _build_weight(scheme, in_features, codes, float32_scales, biases)


def _build_nvfp4_weight(
    codes: LazyTensor, scales: LazyTensor, global_scale: LazyTensor
) -> QuantizedTensor:
    """Builds an NVFP4 weight. Its `global_scale` becomes a divisor for each output."""
    row_axis_count = len(codes.shape) - 1
    shape = (*codes.shape[:-1], 1)

    def broadcast_global_scale(_: Index) -> np.ndarray:
        return np.broadcast_to(global_scale.read().reshape(-1, *[1] * row_axis_count), shape)

    divisors = global_scale.derive_tensor(
        shape, global_scale.dtype, broadcast_global_scale, lambda: shape
    )
    scale_bytes = _reinterpret_rows(scales, np.uint8, row_axis_count)
    in_features = NIBBLES_PER_WORD * codes.shape[-1]
    return _build_weight(NVFP4, in_features, codes, scale_bytes, divisors=divisors)


def _derive_biases(zero_points: LazyTensor, scales: LazyTensor, bits: int) -> LazyTensor:
    """Returns `-zero_point * scale` in float32, which represents that product exactly."""
    *batch_shape, out_features, group_count = scales.shape
    # The zero points are bit-packed along the outputs.
    expected_shape = (*batch_shape, ceil_div(out_features * bits, _WORD_BITS), group_count)
    if zero_points.shape != expected_shape:
        raise MoejaxError(
            f"{zero_points.name} has the wrong shape for {scales.name}: "
            f"{list(zero_points.shape)}, expected {list(expected_shape)}"
        )

    def compute_biases(_: Index) -> np.ndarray:
        # Dequantizing with a scale of 1 unpacks the integers.
        packed_points = QuantizedTensor(
            zero_points.read().view(np.uint32),
            np.ones((*batch_shape, 1, group_count), np.float32),
            shape=scales.shape,
            scheme=Scheme("affine", bits, out_features, symmetric=False),
        )
        return -np.asarray(dequantize(packed_points, np.float32)) * scales.read().astype("f4")

    return zero_points.derive_tensor(scales.shape, np.float32, compute_biases, lambda: scales.shape)


def _read_code_bits(
    codes: LazyTensor, shape_tensor: LazyTensor, hf_config: Mapping[str, Any]
) -> int:
    """Returns the code width. `shape_tensor` is read only if the config has no single width."""
    try:
        config_groups = hf_config["quantization_config"]["config_groups"].values()
        [bits] = {int(group["weights"]["num_bits"]) for group in config_groups}
    except AttributeError, KeyError, TypeError, ValueError:
        bits = _WORD_BITS * codes.shape[-1] // max(int(shape_tensor.read()[-1]), 1)
    if bits not in SUPPORTED_BITS:
        raise MoejaxError(f"{codes.name} has {bits} bits per weight; accepted: 2 to 8")
    return bits
