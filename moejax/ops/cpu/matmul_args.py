"""The arguments of a CPU matmul task, the addresses of its operands, and its scratch memory.

A *group* is one matrix in a stack of weights, such as an expert. `QuantParams.group_size` refers to
quantization groups instead.
"""

from typing import NamedTuple

from moejax.ops.cpu.dequantize import TRANSPOSED
from moejax.ops.cpu.gemm_microkernels import (
    ACTIVATION_STRIDE,
    GEMM_ROWS,
    MAX_PANEL_BLOCKS,
    SEGMENT_SUMS_OFFSET,
    sum_activations,
    unpack_activations,
)
from moejax.ops.cpu.intrinsics import (
    CACHE_LINE_BYTES,
    copy_bytes,
    jitable,
    load_i64,
    prefetch_cache_line,
    zero_bytes,
)
from moejax.ops.cpu.simd import BLOCK_K, HAS_BFLOAT16_DOT, TILE_N

MIN_GROUP_SIZE = 16
MAX_TASK_ROWS = 43 * GEMM_ROWS  # so that a prefill chunk of 512 rows is two batches
ACCUMULATOR_BYTES = 384 << 10  # so that a task's accumulators stay in the L2 cache
PREFETCH_DISTANCE = 8 << 10  # bytes
_MAX_SHORT_ROW_BYTES = 512

# Byte offsets of the regions in a thread's scratch memory.
_SCALES_BYTES = 4 * TILE_N * MAX_PANEL_BLOCKS * BLOCK_K // MIN_GROUP_SIZE
PADDING_STRIDE = 4 * max(TILE_N, BLOCK_K)
PANEL = 0  # unpacked weights, [step, TILE_N]
MAX_SCALES = PANEL + 4 * TILE_N * BLOCK_K * MAX_PANEL_BLOCKS  # [TILE_N]
SCALES = MAX_SCALES + 4 * TILE_N  # [segment, TILE_N]
BIASES = SCALES + _SCALES_BYTES  # [segment, TILE_N]
PADDING = BIASES + _SCALES_BYTES  # a padded copy of a partial block
ACTIVATIONS = PADDING + PADDING_STRIDE * max(TILE_N, BLOCK_K)  # unpacked rows
ACCUMULATORS = ACTIVATIONS + MAX_TASK_ROWS * ACTIVATION_STRIDE  # float32 [tile, row, TILE_N]
ROW_INDICES = ACCUMULATORS + ACCUMULATOR_BYTES  # int64 [row], for a dense matmul
TASK_ARGUMENTS = ROW_INDICES + 8 * MAX_TASK_ROWS
SCRATCH_BYTES = TASK_ARGUMENTS + 4 * CACHE_LINE_BYTES


class QuantParams(NamedTuple):
    """How the weights of a call are quantized."""

    bits: int  # 0 for unquantized weights
    group_size: int
    segment_size: int  # input features within a block that share a scale
    zero_point: int
    scale_type: int  # an index into SCALE_TYPES
    scale_itemsize: int
    scales: int  # address
    biases: int  # address, or 0 if there are none


UNQUANTIZED = QuantParams(0, 0, 0, 0, 0, 0, 0, 0)


class MatmulArgs(NamedTuple):
    """The operands of one call, which all of its tasks share."""

    x: int  # address
    weights: int  # address
    quant: QuantParams
    group_ids: int  # address
    output: int  # address
    layout: int
    itemsize: int  # of x, and of unquantized weights
    in_features: int
    out_features: int
    output_row_count: int
    top_k: int  # output rows for each row of x
    num_groups: int
    row_count: int  # stored rows in one group's weights
    row_stride: int  # bytes between those rows


class Task(NamedTuple):
    """Some rows of one group, multiplied by a rectangle of that group's weights."""

    group: int
    row_indices: int  # address of the int64 indices of its output rows
    row_count: int
    k_start: int  # the first input feature, a multiple of BLOCK_K
    k_stop: int
    first_column: int
    column_count: int


@jitable
def uses_full_k_panel(args: MatmulArgs) -> bool:
    """Returns whether a panel of `MAX_PANEL_BLOCKS` blocks reads weights in address order.

    That holds for transposed weights, and for short rows such as those of attention.
    """
    return args.layout == TRANSPOSED or args.row_stride <= _MAX_SHORT_ROW_BYTES


@jitable
def unpack_rows(args: MatmulArgs, task: Task, k_start: int, block_count: int, scratch: int) -> None:
    """Unpacks `block_count` blocks of each of the task's rows into `ACTIVATIONS`.

    If the weights have biases, it also stores the sum of each segment of each row.
    """
    itemsize = args.itemsize
    if k_start + block_count * BLOCK_K <= args.in_features and not args.quant.biases:  # fast path
        for row in range(task.row_count):
            source = get_input_address(args, task, row) + k_start * itemsize
            destination = scratch + ACTIVATIONS + row * ACTIVATION_STRIDE
            unpack_activations(itemsize, block_count, source, destination)
        return
    for row in range(task.row_count):
        input_row = get_input_address(args, task, row)
        for block in range(block_count):
            block_start = k_start + block * BLOCK_K
            source = input_row + block_start * itemsize
            if block_start + BLOCK_K > args.in_features:
                zero_bytes(scratch + PADDING, 4 * BLOCK_K)
                valid_bytes = (args.in_features - block_start) * itemsize
                source = copy_to_padded_buffer(scratch + PADDING, source, 0, 1, valid_bytes)
            unpacked_row = scratch + ACTIVATIONS + row * ACTIVATION_STRIDE
            destination = unpacked_row + 4 * block * count_block_steps(itemsize)
            unpack_activations(itemsize, 1, source, destination)
            segment_size = args.quant.segment_size
            segment_sums = unpacked_row + SEGMENT_SUMS_OFFSET
            for offset in range(0, BLOCK_K if args.quant.biases else 0, max(segment_size, 1)):
                destination = segment_sums + 4 * ((block * BLOCK_K + offset) // segment_size)
                sum_activations(itemsize, segment_size, source + offset * itemsize, destination)


@jitable
def get_input_address(args: MatmulArgs, task: Task, row: int) -> int:
    """Returns the address of the row of x that the task's `row` multiplies."""
    input_row = load_i64(task.row_indices, row) // args.top_k
    return args.x + input_row * args.in_features * args.itemsize


@jitable
def get_weight_address(args: MatmulArgs, group: int, k_start: int, column: int) -> int:
    """Returns the address of the weight, or of the block of codes, at `(k_start, column)`."""
    if args.quant.bits:
        row = k_start // BLOCK_K * args.quant.bits
        offset = 4 * column
    elif args.layout == TRANSPOSED:
        row = column
        offset = args.itemsize * k_start
    else:
        row = k_start
        offset = args.itemsize * column
    return args.weights + (group * args.row_count + row) * args.row_stride + offset


@jitable
def get_scale_offset(args: MatmulArgs, group: int, k_start: int, column: int) -> int:
    """Returns the byte offset of the scale, and of the bias, that apply at `(k_start, column)`."""
    row = (group * args.in_features + k_start) // args.quant.group_size
    return (row * args.out_features + column) * args.quant.scale_itemsize


@jitable
def count_block_steps(itemsize: int) -> int:
    return BLOCK_K // 2 if itemsize == 2 and HAS_BFLOAT16_DOT else BLOCK_K


@jitable
def prefetch_strided_rows(
    address: int, row_end: int, byte_count: int, row_bytes: int, row_stride: int
) -> tuple[int, int]:
    """Prefetches the next `byte_count` bytes of a region of `row_bytes`-long rows.

    Returns the `address` and `row_end` at which the next call should continue.
    """
    for _ in range(byte_count // CACHE_LINE_BYTES):
        prefetch_cache_line(address)
        address += CACHE_LINE_BYTES
        if address >= row_end:
            row_end += row_stride
            address = row_end - row_bytes
    return address, row_end


@jitable
def copy_to_padded_buffer(
    padding: int, source: int, row_stride: int, row_count: int, row_bytes: int
) -> int:
    """Copies a partial block to `padding` and returns it, so no vector load overruns an array."""
    for row in range(row_count):
        copy_bytes(padding + row * PADDING_STRIDE, source + row * row_stride, row_bytes)
    return padding
