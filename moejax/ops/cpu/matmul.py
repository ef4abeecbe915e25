"""The CPU grouped matmul: sorts rows by group, and splits the call into tasks for the threads.

A task is a *batch* of rows that select the same group, a block of `block_n` output columns, and one
*split* of the input features (split-K).
"""

import math
from typing import NamedTuple

from jaxtyping import Array

from moejax.ops.cpu import ffi, threads
from moejax.ops.cpu.dequantize import (
    FLOAT4_ZERO_POINT,
    ROW_MAJOR,
    SCALE_TYPES,
    TRANSPOSED,
    select_layout,
)
from moejax.ops.cpu.gemm_microkernels import GEMM_ROWS
from moejax.ops.cpu.gemv_microkernels import GEMV_ROWS
from moejax.ops.cpu.intrinsics import (
    CACHE_LINE_BYTES,
    HUGE_PAGE_BYTES,
    advise_huge_pages,
    align_address_to_cache_line,
    allocate_memory,
    ceil_div,
    copy_bytes,
    free_memory,
    jitable,
    load_i32,
    load_i64,
    store_i64,
    zero_bytes,
)
from moejax.ops.cpu.matmul_args import (
    ACCUMULATOR_BYTES,
    MAX_TASK_ROWS,
    MIN_GROUP_SIZE,
    SCRATCH_BYTES,
    MatmulArgs,
    QuantParams,
    Task,
)
from moejax.ops.cpu.simd import BLOCK_K, TILE_N
from moejax.ops.cpu.task import accumulate_float32, run_dequantizing_task, run_task
from moejax.ops.operands import MatmulOperands

_MAX_BLOCK_N = 8192
_MAX_BLOCK_N_BITS = 32768  # of codes for one input feature, so that prefetches stay in the cache
_MIN_WEIGHTS_PER_THREAD = 1 << 17  # less work takes less time than waking a thread
_MIN_WEIGHTS_PER_SPLIT = 1 << 17
# One thread sums the partial results of the splits, which limits their number and total size.
_MAX_SPLITS = 16
_MAX_PARTIAL_ELEMENTS = 1 << 18
_TASKS_PER_THREAD = 2  # so that a thread that starts late does not delay the call

# Operand indices.
_X, _GROUP_IDS, _WEIGHTS, _SCALES, _BIASES = range(5)
# A job's payload is these int64 fields, then the output row indices sorted by group, and then one
# record for each batch.
_BLOCK_N, _SPLIT_COUNT, _BATCH_COUNT, _PARTIALS, _SORTED_ROWS = range(5)
_BATCH_GROUP, _BATCH_ROW_INDICES, _BATCH_ROW_COUNT = range(3)
_BATCH_BYTES = 24


class MatmulAttributes(NamedTuple):
    """The kernel's FFI attributes. `QuantParams` describes those that it shares."""

    layout: int
    bits: int = 0
    group_size: int = 0
    segment_size: int = 0
    zero_point: int = 0
    scale_type: int = 0
    scale_itemsize: int = 0
    has_biases: int = 0
    stored_layout: int = 0  # how quantized weights are decoded if `layout` is TRANSPOSED


_ATTRIBUTES = ffi.build_attribute_indices(MatmulAttributes)


def is_supported(operands: MatmulOperands) -> bool:
    return operands.scheme is None or operands.scheme.group % MIN_GROUP_SIZE == 0


def launch_kernel(launch: ffi.Launcher, operands: MatmulOperands) -> Array:
    arrays = (operands.x, operands.group_ids, *operands.weight_arrays)
    [output] = launch(arrays, _build_attributes(operands), operands.output_shape)
    return output


def _build_attributes(operands: MatmulOperands) -> MatmulAttributes:
    scheme = operands.scheme
    if scheme is None or operands.scales is None:
        return MatmulAttributes(layout=TRANSPOSED if operands.transposed else ROW_MAJOR)
    zero_point = scheme.zero_point if scheme.mode == "affine" else FLOAT4_ZERO_POINT
    scale_dtype = operands.scales.dtype
    scale_type_name = {"mxfp4": "e8m0", "nvfp4": "e4m3"}.get(scheme.mode, scale_dtype.name)
    # Transposed weights are decoded to float32 before they are rounded to the dtype of x.
    decoded_itemsize = 4 if operands.transposed else operands.x.dtype.itemsize
    stored_layout = select_layout(scheme.bits, zero_point, decoded_itemsize)
    return MatmulAttributes(
        layout=TRANSPOSED if operands.transposed else stored_layout,
        bits=scheme.bits,
        group_size=scheme.group,
        segment_size=math.gcd(scheme.group, BLOCK_K),
        zero_point=zero_point,
        scale_type=SCALE_TYPES.index(scale_type_name),
        scale_itemsize=scale_dtype.itemsize,
        has_biases=operands.biases is not None,
        stored_layout=stored_layout,
    )


@jitable
def handle_call(frame: int) -> None:
    """Splits the call into tasks, runs them on the thread pool, and sums the splits."""
    args = _read_arguments(frame)
    output_size = args.output_row_count * args.out_features
    # XLA maps its temporary buffers again for each step, so every page of the output faults.
    if 4 * output_size >= 2 * HUGE_PAGE_BYTES:
        page_start = args.output - args.output % HUGE_PAGE_BYTES
        advise_huge_pages(page_start, 4 * output_size + 2 * HUGE_PAGE_BYTES)
    job = threads.create_job(_SORTED_ROWS + 4 * args.output_row_count)
    batch_count, max_batch_rows = _build_batches(args, job)
    cost = batch_count * args.in_features * args.out_features * ceil_div(max_batch_rows, GEMM_ROWS)
    thread_count = max(
        1, min(threads.count_available_threads(frame), cost // _MIN_WEIGHTS_PER_THREAD)
    )
    block_n, split_count = _select_task_shape(
        args, max(batch_count, 1), max(max_batch_rows, 1), thread_count
    )
    task_count = batch_count * ceil_div(args.out_features, block_n) * split_count

    # The first split writes to the output, and each other split to a partial result.
    partials = allocate_memory(4 * output_size * (split_count - 1))
    zero_bytes(partials, 4 * output_size * (split_count - 1))
    store_i64(job, _BLOCK_N, block_n)
    store_i64(job, _SPLIT_COUNT, split_count)
    store_i64(job, _BATCH_COUNT, batch_count)
    store_i64(job, _PARTIALS, partials)
    threads.run_job(frame, job, task_count, thread_count)
    for index in range(split_count - 1):
        accumulate_float32(args.output, partials + 4 * index * output_size, output_size)
    free_memory(partials)


@jitable
def run_tasks(frame: int, job_handle: int, task_index: int) -> None:
    """Runs the task `task_index`, and then claims and runs others until none remain."""
    args = _read_arguments(frame)
    job = threads.get_job(job_handle)
    block_n = load_i64(job, _BLOCK_N)
    split_count = load_i64(job, _SPLIT_COUNT)
    batch_count = load_i64(job, _BATCH_COUNT)
    allocation = allocate_memory(SCRATCH_BYTES + CACHE_LINE_BYTES)
    while task_index >= 0:
        split_and_batch, column_block = divmod(task_index, ceil_div(args.out_features, block_n))
        split, batch_index = divmod(split_and_batch, batch_count)
        batch = job + 8 * (_SORTED_ROWS + args.output_row_count) + _BATCH_BYTES * batch_index
        first_column = column_block * block_n
        k_start = _get_split_start(args, split, split_count)
        k_stop = _get_split_start(args, split + 1, split_count)
        column_count = min(block_n, args.out_features - first_column)
        task = Task(
            group=load_i64(batch, _BATCH_GROUP),
            row_indices=load_i64(batch, _BATCH_ROW_INDICES),
            row_count=load_i64(batch, _BATCH_ROW_COUNT),
            k_start=k_start,
            k_stop=k_stop,
            first_column=first_column,
            column_count=column_count,
        )
        partials = load_i64(job, _PARTIALS)
        partial = partials + 4 * (split - 1) * args.output_row_count * args.out_features
        scratch = align_address_to_cache_line(allocation)
        if args.quant.bits and args.layout == TRANSPOSED:
            stored_layout = ffi.get_attribute(frame, _ATTRIBUTES.stored_layout)
            run_dequantizing_task(args, stored_layout, task, scratch)
        else:
            run_task(args, task, partial if split else args.output, scratch)
        task_index = threads.finish_and_claim_task(job_handle)
    free_memory(allocation)


@jitable
def sort_rows(
    group_ids: int, row_count: int, num_groups: int, sorted_rows: int, group_offsets: int
) -> None:
    """Sorts row indices by group with a counting sort, and omits rows whose group is out of range.

    The rows of group g are written to `sorted_rows[group_offsets[g] : group_offsets[g + 1]]`.
    Both outputs are int64 arrays, and `group_offsets` needs `num_groups + 2` elements.
    """
    zero_bytes(group_offsets, 8 * (num_groups + 2))
    for row in range(row_count):
        group = load_i32(group_ids, row)
        if 0 <= group < num_groups:
            store_i64(group_offsets, group + 2, load_i64(group_offsets, group + 2) + 1)
    for group in range(num_groups):
        prefix_sum = load_i64(group_offsets, group + 2) + load_i64(group_offsets, group + 1)
        store_i64(group_offsets, group + 2, prefix_sum)
    for row in range(row_count):
        group = load_i32(group_ids, row)
        if 0 <= group < num_groups:
            store_i64(sorted_rows, load_i64(group_offsets, group + 1), row)
            store_i64(group_offsets, group + 1, load_i64(group_offsets, group + 1) + 1)


@jitable
def _read_arguments(frame: int) -> MatmulArgs:
    x = ffi.get_operand(frame, _X)
    weights = ffi.get_operand(frame, _WEIGHTS)
    output = ffi.get_result(frame, 0)
    itemsize = ffi.get_itemsize(x)
    bits = ffi.get_attribute(frame, _ATTRIBUTES.bits)
    quant = QuantParams(
        bits=bits,
        group_size=ffi.get_attribute(frame, _ATTRIBUTES.group_size),
        segment_size=ffi.get_attribute(frame, _ATTRIBUTES.segment_size),
        zero_point=ffi.get_attribute(frame, _ATTRIBUTES.zero_point),
        scale_type=ffi.get_attribute(frame, _ATTRIBUTES.scale_type),
        scale_itemsize=ffi.get_attribute(frame, _ATTRIBUTES.scale_itemsize),
        scales=ffi.get_operand_data(frame, _SCALES) if bits else 0,
        biases=(
            ffi.get_operand_data(frame, _BIASES)
            if ffi.get_attribute(frame, _ATTRIBUTES.has_biases)
            else 0
        ),
    )
    return MatmulArgs(
        x=ffi.get_data_address(x),
        weights=ffi.get_data_address(weights),
        quant=quant,
        group_ids=ffi.get_operand_data(frame, _GROUP_IDS),
        output=ffi.get_data_address(output),
        layout=ffi.get_attribute(frame, _ATTRIBUTES.layout),
        itemsize=itemsize,
        in_features=ffi.get_dimension_size(x, 1),
        out_features=ffi.get_dimension_size(output, 1),
        output_row_count=ffi.get_dimension_size(output, 0),
        top_k=ffi.get_dimension_size(output, 0) // ffi.get_dimension_size(x, 0),
        num_groups=ffi.get_dimension_size(weights, 0),
        row_count=ffi.get_dimension_size(weights, 1),
        row_stride=ffi.get_dimension_size(weights, 2) * (4 if bits else itemsize),
    )


@jitable
def _get_split_start(args: MatmulArgs, split: int, split_count: int) -> int:
    """Returns the first input feature of `split`.

    Later splits are smaller, so that threads of unequal speed still finish at the same time.
    """
    block_count = ceil_div(args.in_features, BLOCK_K)
    remaining_blocks = block_count * (split_count - split) ** 2 // split_count**2
    return min(args.in_features, BLOCK_K * (block_count - remaining_blocks))


@jitable
def _build_batches(args: MatmulArgs, job: int) -> tuple[int, int]:
    """Writes the job's sorted rows and batches, and zeroes the output rows that have no group.

    Returns the number of batches and the row count of the largest.
    """
    group_offsets = allocate_memory(8 * (args.num_groups + 2))
    sorted_rows = job + 8 * _SORTED_ROWS
    sort_rows(args.group_ids, args.output_row_count, args.num_groups, sorted_rows, group_offsets)
    for row in range(args.output_row_count):
        if not 0 <= load_i32(args.group_ids, row) < args.num_groups:
            zero_bytes(args.output + 4 * row * args.out_features, 4 * args.out_features)

    payload_index = _SORTED_ROWS
    batch_count = 0
    max_batch_rows = 0
    for group in range(args.num_groups):
        remaining_rows = load_i64(group_offsets, group + 1) - load_i64(group_offsets, group)
        for remaining_batches in range(ceil_div(remaining_rows, MAX_TASK_ROWS), 0, -1):
            balanced_rows = ceil_div(remaining_rows, remaining_batches * GEMM_ROWS) * GEMM_ROWS
            row_count = min(remaining_rows, balanced_rows)
            first_batch = job + 8 * (_SORTED_ROWS + args.output_row_count)
            batch = first_batch + _BATCH_BYTES * batch_count
            # Insertion sort: the largest batches run first, so that threads finish together.
            while (
                batch > first_batch and load_i64(batch - _BATCH_BYTES, _BATCH_ROW_COUNT) < row_count
            ):
                copy_bytes(batch, batch - _BATCH_BYTES, _BATCH_BYTES)
                batch -= _BATCH_BYTES
            store_i64(batch, _BATCH_GROUP, group)
            store_i64(batch, _BATCH_ROW_INDICES, job + 8 * payload_index)
            store_i64(batch, _BATCH_ROW_COUNT, row_count)
            payload_index += row_count
            remaining_rows -= row_count
            batch_count += 1
            max_batch_rows = max(max_batch_rows, row_count)
    free_memory(group_offsets)
    return batch_count, max_batch_rows


@jitable
def _select_task_shape(
    args: MatmulArgs, batch_count: int, max_batch_rows: int, thread_count: int
) -> tuple[int, int]:
    """Returns `block_n` and the number of splits."""
    tile_count = ceil_div(args.out_features, TILE_N)
    max_block_n = _MAX_BLOCK_N
    if args.quant.bits and args.layout != TRANSPOSED:
        divisor = 1 if max_batch_rows <= GEMV_ROWS else 2
        max_block_n = _MAX_BLOCK_N_BITS // args.quant.bits // divisor
    max_block_n = min(max_block_n, ACCUMULATOR_BYTES // (4 * max_batch_rows))
    column_blocks = ceil_div(tile_count, max_block_n // TILE_N)
    split_count = 1
    if max_batch_rows <= GEMV_ROWS and args.layout != TRANSPOSED:
        # Whole rows of weights are read fastest, so threads split the input features instead.
        target_splits = 1
        if thread_count > 1:
            target_splits = ceil_div(thread_count * _TASKS_PER_THREAD, batch_count * column_blocks)
        output_size = args.output_row_count * args.out_features
        max_splits = min(_MAX_SPLITS, 1 + _MAX_PARTIAL_ELEMENTS // output_size)
        useful_splits = args.in_features * args.out_features // _MIN_WEIGHTS_PER_SPLIT
        split_count = max(1, min(target_splits, max_splits, useful_splits))
        if args.layout == ROW_MAJOR:  # rows of quantized weights are prefetched whole
            min_blocks = ceil_div(thread_count, batch_count * split_count)
            column_blocks = min(tile_count, max(column_blocks, min_blocks))
    else:
        # If there are few tasks, their number must be a multiple of the thread count.
        while (
            batch_count * column_blocks % thread_count
            and batch_count * column_blocks < 8 * thread_count
            and column_blocks < tile_count
        ):
            column_blocks += 1
    block_n = ceil_div(tile_count, column_blocks) * TILE_N
    alignment = BLOCK_K if args.quant.bits and args.layout == TRANSPOSED else 1
    return block_n + -block_n % alignment, split_count
