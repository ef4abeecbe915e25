"""The grouped matmul in XLA.

`lax.ragged_dot` computes every group for every row on CPUs and GPUs. Here rows are sorted into
tiles that share a group, and a loop visits only the tiles that have rows.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moejax.ops.kernel_table import Backend
from moejax.ops.operands import MatmulOperands, WeightGradOperands
from moejax.ops.tiling import select_block_m, sort_rows_into_tiles, take_rows
from moejax.quant.scheme import Scheme
from moejax.quant.tensor import dequantize_groups
from moejax.utils.math import ceil_div

_MAX_BLOCK_M = 512
_MAX_PANEL_WEIGHTS = 1 << 22
# With one row, XLA on a GPU materializes every term of the sums. With 8 rows it emits a GEMM, and
# also merges the q, k and v projections. Narrow outputs, such as a router's, are not padded.
_GPU_GEMM_ROWS = 8
_GPU_MAX_UNPADDED_COLUMNS = 128


def grouped_matmul(
    operands: MatmulOperands, backend: Backend | None
) -> Float[Array, "num_rows out_features"]:
    """Computes the grouped matmul in float32, with the strategy that suits `backend`."""
    x = operands.x
    group_ids = operands.group_ids
    num_groups = operands.num_groups
    rows_per_token = len(group_ids) // max(len(x), 1)

    def gather_weights(group_id: Array | int, dtype: DTypeLike) -> Array:
        arrays = [array.at[group_id].get(mode="clip") for array in operands.weight_arrays]
        return _dequantize_weights(arrays, operands.scheme, dtype).astype(dtype)

    def multiply_rows(rows: Array, group_id: Array | int) -> Array:
        if _uses_panels(operands, backend):
            return _multiply_weight_panels(rows, operands, group_id)
        is_wide = operands.weights.shape[2] > _GPU_MAX_UNPADDED_COLUMNS
        if backend == "gpu" and len(rows) == 1 and is_wide:
            return multiply_rows(jnp.pad(rows, ((0, _GPU_GEMM_ROWS - 1), (0, 0))), group_id)[:1]
        return dot(rows, gather_weights(group_id, x.dtype), transposed=operands.transposed)

    if num_groups == 1:
        output = jnp.repeat(multiply_rows(x, 0), rows_per_token, axis=0)
        return jnp.where(group_ids[:, None] == 0, output, 0)
    if backend == "gpu" and len(group_ids) <= num_groups and not operands.transposed:
        # On a GPU the host synchronizes on each loop condition. This reduction needs no loop, and
        # XLA fuses it into one kernel that reads only the selected groups' weights.
        rows = jnp.repeat(x, rows_per_token, axis=0)
        terms = rows[..., None] * gather_weights(group_ids, jnp.float32)
        is_in_range = (group_ids >= 0) & (group_ids < num_groups)
        return jnp.where(is_in_range[:, None], terms.sum(axis=1), 0)

    def write_tile(output: Array, group_id: Array, row_indices: Array) -> Array:
        tile_output = multiply_rows(take_rows(x, row_indices // rows_per_token), group_id)
        return output.at[row_indices].set(tile_output, mode="drop")

    output = jnp.zeros(operands.output_shape, jnp.float32)
    return _reduce_row_tiles(write_tile, output, group_ids, num_groups)


def grouped_matmul_weight_grad(
    operands: WeightGradOperands, _: Backend | None
) -> Float[Array, "num_groups left_features right_features"]:
    """Computes `left.T @ right` over the rows of each group, in float32."""
    group_ids = operands.group_ids
    num_rows = len(group_ids)

    def add_tile(gradient: Array, group_id: Array, row_indices: Array) -> Array:
        left = take_rows(operands.left, row_indices // (num_rows // len(operands.left)))
        right = take_rows(operands.right, row_indices // (num_rows // len(operands.right)))
        return gradient.at[group_id].add(dot(left.T, right))

    if operands.num_groups == 1 and len(operands.left) == len(operands.right) == num_rows:
        left = jnp.where(group_ids[:, None] == 0, operands.left, 0)
        right = jnp.where(group_ids[:, None] == 0, operands.right, 0)
        return dot(left.T, right)[None]
    gradient = jnp.zeros(operands.output_shape, jnp.float32)
    return _reduce_row_tiles(add_tile, gradient, group_ids, operands.num_groups)


def dot(x: Array, weights: Array, *, transposed: bool = False) -> Array:
    """Computes `x @ weights`, or `x @ weights.T` if `transposed`, accumulating in float32."""
    dimension_numbers = (((1,), (1 if transposed else 0,)), ((), ()))
    return lax.dot_general(x, weights, dimension_numbers, get_precision(x.dtype), jnp.float32)


def get_precision(dtype: DTypeLike) -> lax.Precision:
    """Returns the precision that stops accelerators from rounding float32 operands."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def _dequantize_weights(arrays: Sequence[Array], scheme: Scheme | None, dtype: DTypeLike) -> Array:
    """Dequantizes slices of `weight_arrays` to `dtype`. Unquantized weights are unchanged."""
    return dequantize_groups(*arrays, scheme=scheme, dtype=dtype) if scheme else arrays[0]


def _uses_panels(operands: MatmulOperands, backend: Backend | None) -> bool:
    """Returns whether converting one group's weights at once could take too much memory."""
    if backend == "cpu" and operands.weights.dtype == jnp.bfloat16:
        return True  # XLA on the CPU converts bfloat16 weights to float32.
    may_be_lm_head = operands.num_groups == 1 and backend != "gpu"
    is_dequantized = operands.scheme is not None and not operands.transposed
    return is_dequantized and (backend == "cpu" or may_be_lm_head)


def _multiply_weight_panels(x: Array, operands: MatmulOperands, group_id: Array | int) -> Array:
    """Multiplies `x` by one group's weights, converting one panel of output columns at a time."""
    transposed = operands.transposed
    out_features = operands.weights.shape[1 if transposed else 2]
    block_n = min(out_features, max(_MAX_PANEL_WEIGHTS // x.shape[1], 1))

    def slice_panel(array: Array, start: Array) -> Array:
        origin = (group_id, start, 0) if transposed else (group_id, 0, start)
        shape = (1, block_n, array.shape[2]) if transposed else (1, array.shape[1], block_n)
        return lax.dynamic_slice(array, jnp.array(origin), shape)[0]

    def write_panel(panel_index: Array, output: Array) -> Array:
        # Both the slice and the update clamp `start`, which shifts the last panel back to fit.
        start = panel_index * block_n
        arrays = [slice_panel(array, start) for array in operands.weight_arrays]
        weights = _dequantize_weights(arrays, operands.scheme, x.dtype)
        return lax.dynamic_update_slice(output, dot(x, weights, transposed=transposed), (0, start))

    output = jnp.zeros((len(x), out_features), jnp.float32)
    return lax.fori_loop(0, ceil_div(out_features, block_n), write_panel, output)


def _reduce_row_tiles(
    process_tile: Callable[[Array, Array, Array], Array],
    state: Array,
    group_ids: Array,
    num_groups: int,
) -> Array:
    """Folds `process_tile(state, group_id, row_indices)` over the tiles that have rows.

    The unused entries of `row_indices` are out of range.
    """
    block_m = select_block_m(len(group_ids), num_groups, 1, _MAX_BLOCK_M)
    tiles = sort_rows_into_tiles(group_ids, num_groups, block_m)

    def run_iteration(tile_index: Array, state: Array) -> Array:
        return process_tile(state, tiles.group_ids[tile_index], tiles.row_indices[tile_index])

    return lax.fori_loop(0, tiles.num_used, run_iteration, state) if len(group_ids) else state
