"""The grouped matmul on a TPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from moejax.ops.operands import MatmulOperands
from moejax.ops.tiling import count_group_sizes, select_block_m, sort_rows_into_tiles, take_rows
from moejax.ops.xla.matmul import dot, get_precision
from moejax.quant.scheme import MXFP4
from moejax.quant.tensor import dequantize_groups

_NUM_LANES = 128
_MIN_BLOCK_M = 16  # A vector register holds 16 rows of bfloat16.
_MAX_BLOCK_M = 256
_MAX_PANEL_WEIGHTS = 3 << 18  # Dequantized, they take 3 MB of a kernel's default 16 MB of VMEM.
_MAX_INPUT_TILE_BYTES = 2 << 20


def supports_ragged_matmul(operands: MatmulOperands) -> bool:
    return operands.scheme is None and operands.num_groups > 1


def ragged_matmul(operands: MatmulOperands) -> Float[Array, "num_rows out_features"]:
    """Multiplies by unquantized weights with `lax.ragged_dot`, which is native on a TPU."""
    x = operands.x
    group_ids = operands.group_ids
    num_groups = operands.num_groups
    is_in_range = (group_ids >= 0) & (group_ids < num_groups)
    sort_order = jnp.argsort(jnp.where(is_in_range, group_ids, num_groups))
    sorted_output = lax.ragged_dot(
        x[sort_order // (len(group_ids) // len(x))],
        operands.weights.mT if operands.transposed else operands.weights,
        count_group_sizes(group_ids, num_groups),
        precision=get_precision(x.dtype),
        preferred_element_type=jnp.float32,
    )
    return take_rows(sorted_output, jnp.where(is_in_range, jnp.argsort(sort_order), len(group_ids)))


def supports_mxfp4_matmul(operands: MatmulOperands) -> bool:
    return operands.scheme == MXFP4 and not operands.transposed


def mxfp4_matmul(
    operands: MatmulOperands, *, interpret: bool
) -> Float[Array, "num_rows out_features"]:
    """Multiplies by MXFP4 weights, dequantizing one panel of output columns at a time in VMEM.

    A panel spans all input features, because a block that spans a whole axis needs no alignment.
    """
    x = operands.x
    codes, scales = operands.weight_arrays
    num_groups, _, out_features = codes.shape
    in_features = x.shape[1]
    min_tile_bytes = in_features * x.dtype.itemsize * _MIN_BLOCK_M
    fitting_rows = max(_MAX_INPUT_TILE_BYTES // min_tile_bytes, 1) * _MIN_BLOCK_M
    block_m = select_block_m(
        len(operands.group_ids), num_groups, _MIN_BLOCK_M, min(_MAX_BLOCK_M, fitting_rows)
    )
    fitting_columns = max(_MAX_PANEL_WEIGHTS // (in_features * _NUM_LANES), 1) * _NUM_LANES
    block_n = min(out_features, fitting_columns)
    tiles = sort_rows_into_tiles(operands.group_ids, num_groups, block_m)

    def run_kernel(
        _group_ids_ref: Any, x_ref: Any, codes_ref: Any, scales_ref: Any, output_ref: Any
    ) -> None:
        weights = dequantize_groups(codes_ref[...], scales_ref[...], scheme=MXFP4, dtype=x.dtype)
        output_ref[...] = dot(x_ref[...], weights)

    def make_panel_spec(array: Array) -> pl.BlockSpec:
        shape = (None, array.shape[1], block_n)
        return pl.BlockSpec(shape, lambda tile, panel, group_ids: (group_ids[tile], 0, panel))

    x_spec = pl.BlockSpec((None, block_m, in_features), lambda tile, *_: (tile, 0, 0))
    output_spec = pl.BlockSpec((None, block_m, block_n), lambda tile, panel, _: (tile, 0, panel))
    call_kernel = pl.pallas_call(
        run_kernel,
        jax.ShapeDtypeStruct((len(tiles.group_ids), block_m, out_features), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(jnp.maximum(tiles.num_used, 1), pl.cdiv(out_features, block_n)),
            in_specs=[x_spec, make_panel_spec(codes), make_panel_spec(scales)],
            out_specs=output_spec,
        ),
        interpret=interpret and pltpu.InterpretParams(),
        name="mxfp4_matmul",
    )
    tile_group_ids = jnp.minimum(tiles.group_ids, num_groups - 1)
    return tiles.unpermute_rows(call_kernel(tile_group_ids, tiles.permute_rows(x), codes, scales))
