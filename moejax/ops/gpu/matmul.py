"""The grouped matmul on Hopper.

The weights are the tensor cores' left operand, which may come from registers: MXFP4 weights are
dequantized there, and are never written to memory. The tokens are the right operand, which may be
narrow.

The order of the K axis is arbitrary. A pipeline step therefore loads the same word from each of
16 quantization blocks, which aligns the codes with their scales. Each nibble of those words is one
K slice of 16 input features, and the activations are permuted to match.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moejax.ops.gpu import mosaic
from moejax.ops.gpu.config import DEFAULT_MATMUL_CONFIG, MatmulConfig
from moejax.ops.operands import MatmulOperands
from moejax.ops.tiling import Tiles, pad_array_to_shape, select_block_m, sort_rows_into_tiles
from moejax.quant.scheme import CODES_PER_BLOCK, MXFP4, NIBBLES_PER_WORD
from moejax.quant.tensor import multiply_float4_factors, split_float4_factors
from moejax.utils.math import round_up

# These sizes follow from the WGMMA instruction and the MXFP4 layout, so they are not tunable.
_K_SLICE_SIZE = 16
_K_SLICES_PER_STEP = NIBBLES_PER_WORD
_K_PER_STEP = _K_SLICES_PER_STEP * _K_SLICE_SIZE
_WORDS_PER_BLOCK = CODES_PER_BLOCK // NIBBLES_PER_WORD
# Copies to shared memory need whole swizzled tiles, or for quantized weights rows of 16 bytes.
_K_ALIGNMENT = 8
_N_ALIGNMENT = 64
_QUANTIZED_N_ALIGNMENT = 16
# Padding copies every group's weights, which is cheap only up to this many weights per group.
_MAX_PADDED_WEIGHTS = 1 << 18


def is_supported(operands: MatmulOperands) -> bool:
    """Accepts MXFP4 weights, and unquantized experts. XLA computes unquantized dense matmuls."""
    if operands.transposed:
        return False
    if operands.scheme:
        return operands.scheme == MXFP4
    num_groups, in_features, out_features = operands.weights.shape
    is_aligned = in_features % _K_ALIGNMENT == 0 and out_features % _N_ALIGNMENT == 0
    return num_groups > 1 and (is_aligned or in_features * out_features <= _MAX_PADDED_WEIGHTS)


def grouped_matmul(
    operands: MatmulOperands, *, interpret: bool, config: MatmulConfig = DEFAULT_MATMUL_CONFIG
) -> Float[Array, "num_rows out_features"]:
    """Runs the kernel over row tiles, K splits and column blocks, then sums the splits."""
    x = operands.x
    in_features = x.shape[1]
    num_groups, _, out_features = operands.weights.shape
    is_quantized = operands.scheme is not None
    max_block_m = config.max_block_m if x.dtype == jnp.bfloat16 else config.max_block_m_float32
    tiles = _assign_tiles(operands.group_ids, num_groups, max_block_m, config)
    num_tiles, block_m = tiles.row_indices.shape
    block_n = config.large_block_n if block_m > config.large_tile_threshold else config.block_n
    block_k = _K_PER_STEP * _WORDS_PER_BLOCK if is_quantized else _K_PER_STEP

    n_alignment = _QUANTIZED_N_ALIGNMENT if is_quantized else _N_ALIGNMENT
    padded_k = max(round_up(in_features, _K_ALIGNMENT), block_k)
    padded_n = max(round_up(out_features, n_alignment), block_n)
    weight_arrays = [
        pad_array_to_shape(array, padded_k * array.shape[1] // in_features, padded_n)
        for array in operands.weight_arrays
    ]
    if is_quantized:
        weight_arrays[0] = weight_arrays[0].reshape(num_groups, -1, _WORDS_PER_BLOCK, padded_n)
    x_tiles = _permute_k_axis(tiles.permute_rows(x), padded_k, block_k)

    num_steps = x_tiles.shape[1] // _K_SLICES_PER_STEP
    num_n_blocks = pl.cdiv(padded_n, block_n)
    max_splits = max(config.target_grid_size // (num_tiles * num_n_blocks), 1)
    num_splits = max(count for count in range(1, max_splits + 1) if num_steps % count == 0)
    steps_per_split = num_steps // num_splits

    def run_kernel(group_ids_ref: Any, x_ref: Any, *refs: Any) -> None:
        *weight_refs, output_ref = refs
        tile = lax.axis_index("tile")
        split = lax.axis_index("split")
        # The last column block is shifted back to fit, as is the last K block.
        column_start = jnp.minimum(lax.axis_index("n_block") * block_n, padded_n - block_n)
        columns = pl.ds(column_start, block_n)
        group_id = group_ids_ref[tile]

        @pl.when(group_id < num_groups)
        def compute_tile() -> None:
            product = _run_mainloop(
                x_ref.at[:, tile],
                [weight_ref.at[group_id, ..., columns] for weight_ref in weight_refs],
                is_quantized=is_quantized,
                first_step=split * steps_per_split,
                num_steps=steps_per_split,
                num_stages=config.num_stages,
            )
            tile_ref = output_ref.at[split, tile, :, columns].transpose((1, 0))
            tile_ref[...] = plgpu.layout_cast(product, plgpu.Layout.WGMMA_TRANSPOSED)

    grid = {"tile": num_tiles, "split": num_splits, "n_block": num_n_blocks}
    out_type = mosaic.make_float32_struct(num_splits, num_tiles, block_m, padded_n)
    partial_sums = mosaic.build_kernel(run_kernel, out_type, grid, interpret=interpret)(
        tiles.group_ids, jnp.stack(mosaic.split_bfloat16_terms(x_tiles)), *weight_arrays
    )
    return functools.reduce(jnp.add, map(tiles.unpermute_rows, partial_sums))[:, :out_features]


def _assign_tiles(
    group_ids: Array, num_groups: int, max_block_m: int, config: MatmulConfig
) -> Tiles:
    num_rows = len(group_ids)
    if config.min_groups_per_row * num_rows > num_groups:
        block_m = select_block_m(num_rows, num_groups, config.min_block_m, max_block_m)
        return sort_rows_into_tiles(group_ids, num_groups, block_m)
    # So few rows rarely share a group. One tile per row saves the kernel launches of sorting.
    row_numbers = np.arange(num_rows)
    is_in_range = (group_ids >= 0) & (group_ids < num_groups)
    row_indices = np.where(np.arange(config.min_block_m) == 0, row_numbers[:, None], num_rows)
    return Tiles(
        num_used=jnp.int32(num_rows),
        group_ids=jnp.where(is_in_range, group_ids, num_groups),
        row_indices=jnp.asarray(row_indices),
        inverse_indices=jnp.where(is_in_range, row_numbers, num_rows) * config.min_block_m,
    )


def _permute_k_axis(
    x: Float[Array, "num_tiles block_m in_features"], padded_k: int, block_k: int
) -> Float[Array, "num_tiles num_k_slices block_m 16"]:
    """Orders the input features as the main loop consumes them.

    Where the last K block overlaps the previous one, its activations are zeros.
    """
    x = pad_array_to_shape(x, padded_k)
    aligned_k = padded_k - padded_k % block_k
    if aligned_k < padded_k:
        last_block = jnp.pad(x[..., aligned_k:], ((0, 0), (0, 0), (-padded_k % block_k, 0)))
        x = jnp.concatenate([x[..., :aligned_k], last_block], axis=-1)
    num_tiles, block_m, _ = x.shape
    if block_k > _K_PER_STEP:
        # From (quantization block, word, half-word, nibble) to (word, nibble, half-word, block).
        x = x.reshape(num_tiles, block_m, -1, _K_SLICE_SIZE, _WORDS_PER_BLOCK, 2, 4)
        x = x.transpose(0, 1, 2, 4, 6, 5, 3)
    return x.reshape(num_tiles, block_m, -1, _K_SLICE_SIZE).swapaxes(1, 2)


def _run_mainloop(
    x_ref: Any,
    weight_refs: list[Any],
    *,
    is_quantized: bool,
    first_step: Array,
    num_steps: int,
    num_stages: int,
) -> Float[Array, "block_n block_m"]:
    """Accumulates `num_steps` pipeline steps of one tile's product, transposed."""
    num_terms, _, block_m, _ = x_ref.shape
    num_weight_rows, *_, block_n = weight_refs[0].shape
    x_spec = plgpu.BlockSpec(
        (num_terms, _K_SLICES_PER_STEP, block_m, _K_SLICE_SIZE),
        lambda step: (0, first_step + step, 0, 0),
        transforms=mosaic.make_swizzle_transforms(_K_SLICE_SIZE, x_ref.dtype),
    )

    def get_first_row(step: Array) -> Array:
        """Returns the first quantization block of a step, or its first row if unquantized."""
        if is_quantized:
            first_block = lax.div(first_step + step, _WORDS_PER_BLOCK) * _K_SLICE_SIZE
            return jnp.minimum(first_block, num_weight_rows - _K_SLICE_SIZE)
        return jnp.minimum((first_step + step) * _K_PER_STEP, num_weight_rows - _K_PER_STEP)

    if is_quantized:
        codes_spec = plgpu.BlockSpec(
            (pl.Element(_K_SLICE_SIZE), None, block_n),
            lambda step: (get_first_row(step), lax.rem(first_step + step, _WORDS_PER_BLOCK), 0),
        )
        scales_spec = plgpu.BlockSpec(
            (pl.Element(_K_SLICE_SIZE), block_n), lambda step: (get_first_row(step), 0)
        )
        weight_specs = [codes_spec, scales_spec]
    else:
        weights_spec = plgpu.BlockSpec(
            (pl.Element(_K_PER_STEP), block_n),
            lambda step: (get_first_row(step), 0),
            transforms=mosaic.make_swizzle_transforms(block_n, weight_refs[0].dtype),
        )
        weight_specs = [weights_spec]

    def run_pipeline(accumulator_ref: Any) -> Array:
        def run_step(_: Any, x_smem: Any, *weight_smems: Any) -> None:
            if is_quantized:
                k_slices = _dequantize_k_slices(*weight_smems)
            else:
                k_slices = _load_k_slices(*weight_smems)
            for slice_index, weight_terms in enumerate(k_slices):
                x_terms = [
                    x_smem.at[term, slice_index].transpose((1, 0)) for term in range(num_terms)
                ]
                mosaic.accumulate_product(accumulator_ref, weight_terms, x_terms)
            plgpu.wgmma_wait(0)

        pipeline = plgpu.emit_pipeline(
            run_step,
            grid=(num_steps,),
            in_specs=[x_spec, *weight_specs],
            max_concurrent_steps=num_stages,
        )
        pipeline(x_ref, *weight_refs)
        return accumulator_ref[...]

    return pl.run_scoped(run_pipeline, plgpu.ACC((block_n, block_m), jnp.float32))


def _load_transposed_tile(smem: Any, dtype: DTypeLike) -> Array:
    registers = mosaic.load_registers(smem.transpose((1, 0)), plgpu.Layout.WGMMA_TRANSPOSED)
    return plgpu.layout_cast(registers.astype(dtype), plgpu.Layout.WGMMA)


def _load_k_slices(weights_smem: Any) -> Iterator[list[Array]]:
    """Yields the bfloat16 terms of each `[block_n, 16]` K slice of one step."""
    for start in range(0, _K_PER_STEP, _K_SLICE_SIZE):
        k_slice = weights_smem.at[pl.ds(start, _K_SLICE_SIZE)]
        yield mosaic.split_bfloat16_terms(_load_transposed_tile(k_slice, weights_smem.dtype))


def _dequantize_k_slices(codes_smem: Any, scales_smem: Any) -> Iterator[list[Array]]:
    """Yields each `[block_n, 16]` K slice of one step as a single, exact bfloat16 term."""
    words = _load_transposed_tile(codes_smem, jnp.uint32)
    exponents = _load_transposed_tile(scales_smem, jnp.uint32)
    for nibble in range(_K_SLICES_PER_STEP // 2):
        # Both half-words of each word are decoded at once.
        shifted_codes = words << (12 - 4 * nibble)
        factor_pairs = split_float4_factors(shifted_codes, exponents, field_multiplier=0x10001)
        for shift in (0, 16):
            factors = (
                lax.bitcast_convert_type((pair >> shift).astype(jnp.uint16), jnp.bfloat16)
                for pair in factor_pairs
            )
            yield [multiply_float4_factors(*factors)]
