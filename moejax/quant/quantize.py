"""Quantizes host arrays with numba.

The inner loops run over output features (columns), which are contiguous and therefore vectorize.
"""

import contextlib

import numpy as np
from jaxtyping import Float
from numba import njit
from numba.extending import register_jitable

from moejax.quant.scheme import Scheme
from moejax.quant.tensor import QuantizedTensor

_TILE_SIZE = 16384  # number of weights that stay in cache between passes
# Each candidate divides a group's range into this many more steps than the codes have. A positive
# value gives a finer scale and clips the extremes.
_EXTRA_STEP_CANDIDATES = (0.0, -0.4, 0.3, 0.6, 0.9, 1.3, 1.7, 2.2)
_MIN_IMPORTANCE = 0.05  # for a weight of zero; a group's largest weight has about 1
_SCRATCH_ROWS = 12

u32 = np.uint32
f32 = np.float32
_jitable = register_jitable(error_model="numpy")


def quantize_weights(
    weights: Float[np.ndarray, "... in_features out_features"], scheme: Scheme
) -> tuple[QuantizedTensor, tuple[float, float]]:
    """Quantizes `weights` by rounding each one to the nearest code.

    Weights that were dequantized from MXFP4 are recovered exactly. Each affine group gets the
    candidate scale and bias with the lowest importance-weighted squared error.

    Args:
        weights: A matrix, or a stack of matrices.
        scheme: An affine scheme or MXFP4.

    Returns:
        The quantized tensor, and the pair (sum of squared errors, sum of squared weights).
    """
    abstract = QuantizedTensor.make_abstract_tensor(weights.shape, scheme)
    quantized = abstract.map_parts(lambda _, part: np.zeros(part.shape, part.dtype))
    if weights.dtype.name == "bfloat16":
        weight_bits = weights.view(np.uint16)
    else:
        weight_bits = weights.astype(np.float32, copy=False).view(np.uint32)
    # These receive bfloat16 bit patterns.
    scale_bits, bias_bits = np.empty((2, *quantized.scales.shape), np.uint16)
    is_mxfp4 = scheme.mode == "mxfp4"
    squared_sums = _quantize_matrices(
        _flatten_batch_axes(np.ascontiguousarray(weight_bits)),
        _flatten_batch_axes(quantized.codes),
        _flatten_batch_axes(scale_bits),
        _flatten_batch_axes(bias_bits),
        is_mxfp4,
        scheme.bits,
        scheme.group,
        scheme.zero_point,
    )
    if is_mxfp4:
        quantized.scales[...] = scale_bits >> 7  # the exponent field
    else:
        quantized.scales[...] = scale_bits.view(quantized.scales.dtype)
        if quantized.biases is not None:
            quantized.biases[...] = bias_bits.view(quantized.biases.dtype)
    return quantized, squared_sums


def _flatten_batch_axes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[-2:])


@njit(nogil=True, error_model="numpy")
def _quantize_matrices(
    weight_bits: np.ndarray,
    codes: np.ndarray,
    scale_bits: np.ndarray,
    bias_bits: np.ndarray,
    is_mxfp4: bool,
    bits: int,
    group_size: int,
    zero_point: int,
) -> tuple[float, float]:
    """Fills `codes`, `scale_bits` and `bias_bits`, one tile of a group's columns at a time.

    Returns the sum of squared errors and the sum of squared weights.
    """
    num_matrices, in_features, out_features = weight_bits.shape
    max_code = (1 << bits) - 1
    tile_width = max(_TILE_SIZE // group_size, 16)
    tile_bits = np.empty((group_size, tile_width), u32)
    tile = tile_bits.view(f32)
    row_codes = np.empty(tile_width, u32)
    params = np.zeros((2, tile_width), f32)  # the scale and the bias of each column
    scratch = np.empty((_SCRATCH_ROWS, tile_width), f32)
    squared_sums = np.zeros((2, tile_width), np.float64)
    shift_to_float32 = u32(32 - 8 * weight_bits.itemsize)

    for matrix_index, group_index in np.ndindex(num_matrices, scale_bits.shape[1]):
        first_row = group_index * group_size
        row_count = min(group_size, in_features - first_row)
        for first_column in range(0, out_features, tile_width):
            width = min(tile_width, out_features - first_column)
            for i in range(row_count):
                source_row = weight_bits[matrix_index, first_row + i, first_column:]
                for j in range(width):
                    tile_bits[i, j] = u32(u32(source_row[j]) << shift_to_float32)

            if is_mxfp4:
                _compute_power_of_two_scales(tile_bits[:row_count], width, params.view(u32)[0])
            else:
                _search_affine_params(
                    tile[:row_count], width, max_code, zero_point, params, scratch
                )
            for destination, float32_bits in (
                (scale_bits, params.view(u32)[0]),
                (bias_bits, params.view(u32)[1]),
            ):
                bfloat16_bits = destination[matrix_index, group_index, first_column:]
                for j in range(width):
                    bfloat16_bits[j] = float32_bits[j] >> u32(16)

            inverse_scales = scratch[0]
            squared_errors = scratch[1]
            squared_weights = scratch[2]
            for j in range(width):
                inverse_scales[j] = _compute_reciprocal(params[0, j])
                squared_errors[j] = 0
                squared_weights[j] = 0
            for i in range(row_count):
                if is_mxfp4:
                    _round_float4_row(
                        tile[i], width, inverse_scales, row_codes, squared_errors, squared_weights
                    )
                else:
                    _round_affine_row(
                        tile[i], width, max_code, zero_point, params, scratch, row_codes
                    )
                bit_offset = (first_row + i) * bits
                _pack_codes(row_codes, width, bits, bit_offset, codes[matrix_index], first_column)
            for j in range(width):
                # MXFP4's sums are in units of the scale, whose square may overflow float32.
                squared_unit = np.float64(params[0, j]) ** 2 if is_mxfp4 else 1.0
                squared_sums[0, j] += squared_errors[j] * squared_unit
                squared_sums[1, j] += squared_weights[j] * squared_unit
    return squared_sums[0].sum(), squared_sums[1].sum()


@_jitable
def _compute_reciprocal(value: np.float32) -> np.float32:
    """Returns `1 / value`, or zero if `value` is zero or nearly so."""
    return f32(1) / value if abs(value) > f32(1e-38) else f32(0)


@_jitable
def _compute_power_of_two_scales(tile_bits: np.ndarray, width: int, scale_bits: np.ndarray) -> None:
    """Sets each column's scale to `2 ** (floor(log2(max_abs)) - 2)`, but never to a subnormal."""
    scale_bits[:] = 3 << 23
    for i in range(len(tile_bits)):
        for j in range(width):
            scale_bits[j] = max(scale_bits[j], u32(tile_bits[i, j] & u32(0x7F800000)))
    for j in range(width):
        scale_bits[j] -= u32(2 << 23)


@_jitable
def _round_float4_row(
    row: np.ndarray,
    width: int,
    inverse_scales: np.ndarray,
    codes: np.ndarray,
    squared_errors: np.ndarray,
    squared_weights: np.ndarray,
) -> None:
    """Rounds `row` to E2M1 `codes`, and adds to the squared sums in units of the scale."""
    row_bits = row.view(u32)
    for j in range(width):
        scaled = abs(row[j]) * inverse_scales[j]
        # E2M1 values are 0.5 apart up to 2, then 1 apart up to 4, then 2 apart.
        is_below_2 = scaled < f32(2)
        is_below_4 = scaled < f32(4)
        inverse_spacing = f32(2) if is_below_2 else f32(1) if is_below_4 else f32(0.5)
        spacing = f32(0.5) if is_below_2 else f32(1) if is_below_4 else f32(2)
        code_offset = f32(0) if is_below_2 else f32(2) if is_below_4 else f32(4)
        code = min(np.rint(scaled * inverse_spacing) + code_offset, f32(7))
        error = scaled - (code - code_offset) * spacing
        squared_errors[j] += error * error
        squared_weights[j] += scaled * scaled
        codes[j] = u32(np.int32(code)) | (u32(row_bits[j] >> u32(28)) & u32(8))


@_jitable
def _round_value_to_level(scaled: np.float32, max_code: int, zero_point: int) -> np.float32:
    """Returns the representable level, `code - zero_point`, that is nearest to `scaled`."""
    return min(max(np.rint(scaled), f32(-zero_point)), f32(max_code - zero_point))


@_jitable
def _round_affine_row(
    row: np.ndarray,
    width: int,
    max_code: int,
    zero_point: int,
    params: np.ndarray,
    scratch: np.ndarray,
    codes: np.ndarray,
) -> None:
    """Rounds `row` to affine `codes`, and adds to the squared sums in `scratch`."""
    scales = params[0]
    biases = params[1]
    inverse_scales = scratch[0]
    squared_errors = scratch[1]
    squared_weights = scratch[2]
    for j in range(width):
        level = _round_value_to_level(
            (row[j] - biases[j]) * inverse_scales[j], max_code, zero_point
        )
        error = level * scales[j] + biases[j] - row[j]
        squared_errors[j] += error * error
        squared_weights[j] += row[j] * row[j]
        codes[j] = np.int32(level + f32(zero_point))


@_jitable
def _round_value_to_bfloat16(value: np.float32) -> np.float32:
    bits = f32(value).view(u32)
    return u32(u32(bits + u32(0x8000)) & u32(0xFFFF0000)).view(f32)


@_jitable
def _compute_importance(relative_weight: np.float32) -> np.float32:
    """Returns the least-squares weighting of a weight, given as a fraction of the group's largest.

    The large weights of a trained model matter most, and unweighted least squares would clip them.
    """
    return relative_weight * relative_weight + f32(_MIN_IMPORTANCE)


@_jitable
def _search_affine_params(
    tile: np.ndarray,
    width: int,
    max_code: int,
    zero_point: int,
    params: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Writes the best scale and bias of each column of `tile` to `params`.

    For each candidate range, it rounds the weights to levels and then fits a scale and a bias to
    those levels by weighted least squares. A nonzero `zero_point` means a symmetric scheme.
    """
    minimum = scratch[0]
    maximum = scratch[1]
    best_error = scratch[2]
    inverse_scale = scratch[3]
    center = scratch[4]
    inverse_max_abs = scratch[5]
    # Importance-weighted sums, where q is a centered level and w is a centered weight.
    sum_importance = scratch[6]
    sum_q = scratch[7]
    sum_qq = scratch[8]
    sum_qw = scratch[9]
    sum_w = scratch[10]
    sum_ww = scratch[11]
    minimum[:] = np.inf
    maximum[:] = -np.inf
    best_error[:] = np.inf
    sum_importance[:] = 0
    sum_w[:] = 0
    sum_ww[:] = 0
    params[:] = 0

    for row in tile:
        for j in range(width):
            minimum[j] = min(minimum[j], row[j])
            maximum[j] = max(maximum[j], row[j])
    for j in range(width):
        # Centering the weights minimizes cancellation in the sums.
        center[j] = f32(0) if zero_point else (minimum[j] + maximum[j]) / f32(2)
        inverse_max_abs[j] = _compute_reciprocal(max(-minimum[j], maximum[j]))
    for row in tile:
        for j in range(width):
            weight = row[j] - center[j]
            importance = _compute_importance(row[j] * inverse_max_abs[j])
            sum_importance[j] += importance
            sum_w[j] += importance * weight
            sum_ww[j] += importance * weight * weight
    center_level = f32(0 if zero_point else max_code / 2)

    for extra_steps in _EXTRA_STEP_CANDIDATES:
        for j in range(width):
            # A symmetric scheme has one more negative level, which the largest weight maps to.
            extreme = minimum[j] if -minimum[j] > maximum[j] else maximum[j]
            symmetric_scale = -extreme / f32(zero_point + extra_steps / 2)
            inverse_scale[j] = _compute_reciprocal(
                symmetric_scale
                if zero_point
                else (maximum[j] - minimum[j]) / f32(max_code + extra_steps)
            )
            sum_q[j] = 0
            sum_qq[j] = 0
            sum_qw[j] = 0
        for row in tile:
            for j in range(width):
                weight = row[j] - center[j]
                importance = _compute_importance(row[j] * inverse_max_abs[j])
                scaled = weight * inverse_scale[j] + center_level
                level = _round_value_to_level(scaled, max_code, zero_point) - center_level
                sum_q[j] += importance * level
                sum_qq[j] += importance * level * level
                sum_qw[j] += importance * level * weight
        for j in range(width):
            mean_level = f32(0) if zero_point else sum_q[j] / sum_importance[j]
            covariance = sum_qw[j] - mean_level * sum_w[j]
            variance = sum_qq[j] - mean_level * sum_q[j]
            scale = _round_value_to_bfloat16(covariance * _compute_reciprocal(variance))
            mean_weight = center[j] + sum_w[j] / sum_importance[j]
            fitted_bias = mean_weight - scale * (mean_level + center_level)
            bias = f32(0) if zero_point else _round_value_to_bfloat16(fitted_bias)
            shift = bias + scale * center_level - center[j]
            error = sum_ww[j] + scale * (scale * sum_qq[j] - f32(2) * sum_qw[j])
            error += shift * (sum_importance[j] * shift + f32(2) * (scale * sum_q[j] - sum_w[j]))
            if error < best_error[j]:
                best_error[j] = error
                params[0, j] = scale
                params[1, j] = bias


@_jitable
def _pack_codes(
    row_codes: np.ndarray,
    width: int,
    bits: int,
    bit_offset: int,
    codes: np.ndarray,
    first_column: int,
) -> None:
    """Writes one code at `bit_offset` in the bit stream of each column of `codes`."""
    words = codes[bit_offset // 32, first_column:]
    shift = u32(bit_offset % 32)
    for j in range(width):
        words[j] |= u32(row_codes[j] << shift)
    if shift + bits > 32:
        words = codes[bit_offset // 32 + 1, first_column:]
        shift = u32(32 - shift)
        for j in range(width):
            words[j] |= u32(row_codes[j] >> shift)


with contextlib.suppress(RuntimeError):  # raised if no cache directory is writable
    _quantize_matrices.enable_caching()
