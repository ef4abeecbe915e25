"""The loops of a task with few rows, which stream the weights from memory in address order."""

from moejax.ops.cpu import gemm_microkernels, gemv_microkernels
from moejax.ops.cpu.dequantize import CONVERT_8BIT, LOOKUP_4BIT
from moejax.ops.cpu.gemm_microkernels import ACTIVATION_STRIDE, SEGMENT_SUMS_OFFSET
from moejax.ops.cpu.gemv_microkernels import GEMV_ROWS
from moejax.ops.cpu.intrinsics import ceil_div, jitable, load_i64, store_i64
from moejax.ops.cpu.matmul_args import (
    ACCUMULATORS,
    ACTIVATIONS,
    PADDING,
    PREFETCH_DISTANCE,
    MatmulArgs,
    Task,
    count_block_steps,
    get_input_address,
    get_scale_offset,
    get_weight_address,
    prefetch_strided_rows,
    unpack_rows,
)
from moejax.ops.cpu.simd import BLOCK_K, LANES, OCTET_K, TILE_N

MAX_TRANSPOSED_ROWS = 8


@jitable
def get_max_rows(args: MatmulArgs) -> int:
    """Returns the largest row count for which streaming is faster than unpacking panels.

    With bfloat16 pairs, decoding overlaps with the multiplies, so it is cheap to repeat.
    """
    if count_block_steps(args.itemsize) < BLOCK_K and args.layout in (LOOKUP_4BIT, CONVERT_8BIT):
        return GEMV_ROWS * (12 if args.layout == LOOKUP_4BIT else 2)
    return GEMV_ROWS


@jitable
def multiply_transposed_weights(args: MatmulArgs, task: Task, output: int) -> None:
    """Writes the task's results to `output` as dot products, `LANES` columns at a time."""
    row_stride = args.row_stride
    prefetch_distance = ceil_div(PREFETCH_DISTANCE, LANES * row_stride) * LANES * row_stride
    for offset in range(0, task.column_count, LANES):
        # The last iteration overlaps the previous one instead of running past the end.
        column = task.first_column + min(offset, task.column_count - LANES)
        weights = get_weight_address(args, task.group, 0, column)
        for row in range(task.row_count):
            output_row = load_i64(task.row_indices, row)
            destination = output + 4 * (output_row * args.out_features + column)
            gemv_microkernels.compute_dot_products(
                args.itemsize,
                args.in_features,
                get_input_address(args, task, row),
                weights,
                row_stride,
                weights + prefetch_distance,
                destination,
            )


@jitable
def multiply_quantized_weights(
    args: MatmulArgs, task: Task, k_stop: int, tile_count: int, scratch: int
) -> None:
    """Accumulates the input features up to `k_stop`, for the task's first `tile_count` tiles."""
    quant = args.quant
    activations = scratch + ACTIVATIONS
    accumulators = scratch + ACCUMULATORS
    row_bytes = 4 * TILE_N * tile_count
    first_block = get_weight_address(args, task.group, task.k_start, task.first_column)
    prefetch_blocks = ceil_div(PREFETCH_DISTANCE, quant.bits * row_bytes)
    pass_count = ceil_div(task.row_count, GEMV_ROWS)
    prefetch_strided_rows(
        first_block,
        first_block + row_bytes,
        prefetch_blocks * quant.bits * row_bytes,
        row_bytes,
        args.row_stride,
    )
    for k_start in range(task.k_start, k_stop, BLOCK_K):
        unpack_rows(args, task, k_start, 1, scratch)
        codes = get_weight_address(args, task.group, k_start, task.first_column)
        # Blocks after `k_stop` belong to another thread, so they are not prefetched.
        blocks_ahead = prefetch_blocks if k_start + prefetch_blocks * BLOCK_K < k_stop else 0
        prefetch_address = codes + blocks_ahead * quant.bits * args.row_stride
        for segment in range(BLOCK_K // quant.segment_size):
            segment_start = k_start + segment * quant.segment_size
            scale_offset = get_scale_offset(args, task.group, segment_start, task.first_column)
            for pass_index in range(pass_count):
                first_row = task.row_count * pass_index // pass_count
                prefetch_address = gemv_microkernels.multiply_quantized_weights(
                    args.layout,
                    task.row_count * (pass_index + 1) // pass_count - first_row,
                    args.itemsize,
                    quant.bits,
                    quant.zero_point,
                    quant.scale_type,
                    segment * quant.segment_size // OCTET_K,
                    quant.segment_size // OCTET_K,
                    tile_count,
                    activations + first_row * ACTIVATION_STRIDE,
                    codes,
                    args.row_stride,
                    prefetch_address,
                    ceil_div(quant.bits * TILE_N, pass_count),
                    quant.scales + scale_offset,
                    quant.scales
                    + scale_offset
                    + (prefetch_blocks + 1) * args.out_features * quant.scale_itemsize,
                    accumulators + 4 * TILE_N * first_row,
                    4 * TILE_N * task.row_count,
                )
            if quant.biases:
                gemm_microkernels.add_biases(
                    quant.scale_type,
                    task.row_count,
                    tile_count,
                    activations + SEGMENT_SUMS_OFFSET + 4 * segment,
                    quant.biases + scale_offset,
                    accumulators,
                )


@jitable
def multiply_unquantized_weights(
    args: MatmulArgs, task: Task, k_stop: int, tile_count: int, scratch: int
) -> None:
    """Accumulates the input features up to `k_stop`, for the task's first `tile_count` tiles."""
    row_pointers = scratch + PADDING  # no padding is in use here
    for row in range(task.row_count):
        address = get_input_address(args, task, row) + task.k_start * args.itemsize
        store_i64(row_pointers, row, address)
    gemv_microkernels.multiply_unquantized_weights(
        task.row_count,
        args.itemsize,
        k_stop - task.k_start,
        tile_count,
        row_pointers,
        get_weight_address(args, task.group, task.k_start, task.first_column),
        args.row_stride,
        scratch + ACCUMULATORS,
    )
