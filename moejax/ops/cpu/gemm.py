"""The loops of a task with many rows, which share weights that are unpacked a panel at a time."""

from moejax.ops.cpu import gemm_microkernels
from moejax.ops.cpu.dequantize import FLOAT32_SCALE_TYPE, TRANSPOSED
from moejax.ops.cpu.gemm_microkernels import (
    ACTIVATION_STRIDE,
    GEMM_ROWS,
    MAX_PANEL_BLOCKS,
    SEGMENT_SUMS_OFFSET,
)
from moejax.ops.cpu.intrinsics import CACHE_LINE_BYTES, ceil_div, jitable, store_i64, zero_bytes
from moejax.ops.cpu.matmul_args import (
    ACCUMULATORS,
    ACTIVATIONS,
    BIASES,
    MAX_SCALES,
    PADDING,
    PADDING_STRIDE,
    PANEL,
    PREFETCH_DISTANCE,
    SCALES,
    MatmulArgs,
    Task,
    copy_to_padded_buffer,
    count_block_steps,
    get_scale_offset,
    get_weight_address,
    prefetch_strided_rows,
    unpack_rows,
    uses_full_k_panel,
)
from moejax.ops.cpu.simd import BLOCK_K, TILE_N

_TWO_FLOAT32_ONES = 0x3F800000_3F800000


@jitable
def multiply_panels(
    args: MatmulArgs, task: Task, k_start: int, tile_start: int, tile_stop: int, scratch: int
) -> None:
    """Accumulates the task's input features from `k_start` on, for a range of its tiles."""
    itemsize = args.itemsize
    row_count = task.row_count
    is_transposed = args.layout == TRANSPOSED
    # A few rows are memory-bound, and shallow panels read memory in order. Many rows are
    # compute-bound, and deep panels give the microkernel long loops.
    panel_k = BLOCK_K * (
        MAX_PANEL_BLOCKS if row_count > GEMM_ROWS or uses_full_k_panel(args) else 1
    )
    steps_per_block = count_block_steps(itemsize)
    tile_count = tile_stop - tile_start
    panel_count = ceil_div(task.k_stop - k_start, panel_k)
    # Tile-major order reads transposed weights sequentially, but unpacks the rows for every tile.
    is_tile_major = is_transposed and row_count <= 2 * GEMM_ROWS
    outer_count = tile_count if is_tile_major else panel_count
    inner_count = panel_count if is_tile_major else tile_count
    panel = scratch + PANEL
    scales = scratch + SCALES
    for index in range(TILE_N // 2):  # the scales of unquantized weights
        store_i64(scales, index, _TWO_FLOAT32_ONES)

    # A tile touches more rows than the hardware prefetcher tracks, so a cursor prefetches the
    # task's weights in address order, one iteration of the outer loop ahead.
    first_column = task.first_column + tile_start * TILE_N
    cursor = get_weight_address(args, task.group, k_start, first_column)
    block_bytes = TILE_N * BLOCK_K * (args.quant.bits or 8 * itemsize) // 8
    row_bytes = tile_count * TILE_N * (args.row_stride // args.out_features)
    if is_transposed:
        row_bytes = (task.k_stop - k_start) * itemsize
    else:
        row_bytes = min(row_bytes, args.row_stride)
    initial_bytes = inner_count * block_bytes * panel_k // BLOCK_K + PREFETCH_DISTANCE
    total_bytes = tile_count * ceil_div(task.k_stop - k_start, BLOCK_K) * block_bytes
    unfetched_bytes = total_bytes - initial_bytes
    if is_transposed and not is_tile_major:  # prefetch only the next panel's short rows instead
        row_bytes = panel_k * itemsize
        initial_bytes = 0
        unfetched_bytes = 0
    cursor, row_end = prefetch_strided_rows(
        cursor, cursor + row_bytes, initial_bytes, row_bytes, args.row_stride
    )

    for outer_index in range(outer_count):
        for inner_index in range(inner_count):
            if is_tile_major:
                tile = tile_start + outer_index
                panel_index = inner_index
            else:
                tile = tile_start + inner_index
                panel_index = outer_index
            panel_start = k_start + panel_index * panel_k
            block_count = ceil_div(min(panel_k, task.k_stop - panel_start), BLOCK_K)
            if inner_index == 0 or is_tile_major:
                unpack_rows(args, task, panel_start, block_count, scratch)
            if is_transposed and not is_tile_major:
                panel_step, next_index = divmod(inner_index + 1, inner_count)
                next_column = task.first_column + (tile_start + next_index) * TILE_N
                next_start = panel_start + panel_step * panel_k
                cursor = get_weight_address(args, task.group, next_start, next_column)
                row_end = cursor + row_bytes
                unfetched_bytes = block_count * block_bytes
            for block in range(block_count):
                column = task.first_column + tile * TILE_N
                unpack_block(args, task.group, panel_start, block, column, scratch)

            segment_count = 1
            if args.quant.bits:
                segment_count = block_count * BLOCK_K // args.quant.segment_size
            steps_per_segment = block_count * steps_per_block // segment_count
            accumulators = scratch + ACCUMULATORS + 4 * TILE_N * tile * row_count
            # Prefetches are spread over the microkernel calls, to overlap with the multiplies.
            bytes_per_call = CACHE_LINE_BYTES * ceil_div(
                block_count * block_bytes, CACHE_LINE_BYTES * ceil_div(row_count, GEMM_ROWS)
            )
            pending_bytes = min(unfetched_bytes, block_count * block_bytes)
            unfetched_bytes -= pending_bytes
            if segment_count > 1:
                gemm_microkernels.compute_scale_ratios(segment_count, scales, scratch + MAX_SCALES)
            for row in range(0, row_count, GEMM_ROWS):
                byte_count = min(bytes_per_call, pending_bytes)
                cursor, row_end = prefetch_strided_rows(
                    cursor, row_end, byte_count, row_bytes, args.row_stride
                )
                pending_bytes -= byte_count
                gemm_microkernels.multiply_panel(
                    min(GEMM_ROWS, row_count - row),
                    itemsize,
                    segment_count,
                    steps_per_segment,
                    scratch + ACTIVATIONS + row * ACTIVATION_STRIDE,
                    panel,
                    scales,
                    scratch + MAX_SCALES if segment_count > 1 else scales,
                    accumulators + 4 * TILE_N * row,
                )
            for segment in range(segment_count if args.quant.biases else 0):
                segment_sums = scratch + ACTIVATIONS + SEGMENT_SUMS_OFFSET + 4 * segment
                biases = scratch + (BIASES + 4 * TILE_N * segment)
                gemm_microkernels.add_biases(
                    FLOAT32_SCALE_TYPE, row_count, 1, segment_sums, biases, accumulators
                )


@jitable
def unpack_block(
    args: MatmulArgs, group: int, panel_start: int, block: int, column: int, scratch: int
) -> None:
    """Unpacks one block of weights into `PANEL`, and its scales and biases to float32.

    Args:
        args: The call's operands.
        group: Index of the weight matrix.
        panel_start: The panel's first input feature.
        block: Index of the block within the panel.
        column: The tile's first column.
        scratch: Address of the thread's scratch memory.
    """
    k_start = panel_start + block * BLOCK_K
    quant = args.quant
    padding = scratch + PADDING
    valid_k = min(BLOCK_K, args.in_features - k_start)
    valid_n = min(TILE_N, args.out_features - column)
    itemsize = args.itemsize
    row_stride = args.row_stride
    if args.layout == TRANSPOSED:
        row_count = valid_n
        row_bytes = itemsize * valid_k
    else:
        row_count = valid_k
        row_bytes = itemsize * valid_n
    if quant.bits:
        row_count = quant.bits
        row_bytes = 4 * valid_n
        for k_offset in range(block * BLOCK_K, (block + 1) * BLOCK_K, quant.segment_size):
            scale_offset = get_scale_offset(args, group, panel_start + k_offset, column)
            segment_base = scratch + 4 * TILE_N * (k_offset // quant.segment_size)
            scales = quant.scales + scale_offset
            _unpack_scales(args, scales, valid_n, segment_base + SCALES, padding)
            if quant.biases:
                biases = quant.biases + scale_offset
                _unpack_scales(args, biases, valid_n, segment_base + BIASES, padding)

    source = get_weight_address(args, group, k_start, column)
    if valid_k < BLOCK_K:  # stale columns are never written out, but stale rows would be summed
        zero_bytes(padding, ACTIVATIONS - PADDING)
    rows_read = TILE_N if args.layout == TRANSPOSED else row_count
    read_end = source + rows_read * row_stride + 4 * TILE_N
    overruns_array = read_end > args.weights + args.num_groups * args.row_count * row_stride
    if valid_k < BLOCK_K or (valid_n < TILE_N and overruns_array):
        source = copy_to_padded_buffer(padding, source, row_stride, row_count, row_bytes)
        row_stride = PADDING_STRIDE
    panel = scratch + PANEL + 4 * TILE_N * count_block_steps(itemsize) * block
    gemm_microkernels.unpack_weights(
        args.layout, itemsize, quant.bits, quant.zero_point, source, row_stride, panel
    )


@jitable
def _unpack_scales(
    args: MatmulArgs, source: int, column_count: int, destination: int, padding: int
) -> None:
    """Converts one tile of scales or biases to float32, and prefetches the next panel's."""
    itemsize = args.quant.scale_itemsize
    rows_per_panel = ceil_div(MAX_PANEL_BLOCKS * BLOCK_K, args.quant.group_size)
    prefetch_address = source + rows_per_panel * args.out_features * itemsize
    if column_count < TILE_N:
        source = copy_to_padded_buffer(padding, source, 0, 1, column_count * itemsize)
    gemm_microkernels.unpack_scales(args.quant.scale_type, source, prefetch_address, destination)
