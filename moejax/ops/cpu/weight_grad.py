"""The CPU kernel for a grouped matmul's weight gradient: `left.T @ right` over each group's rows.

A task computes one `[_BLOCK_M, _BLOCK_N]` block of one group's result. It gathers that group's
rows, `_BLOCK_ROWS` at a time.
"""

from jaxtyping import Array

from moejax.ops.cpu import ffi, threads
from moejax.ops.cpu.dequantize import ROW_MAJOR
from moejax.ops.cpu.intrinsics import (
    CACHE_LINE_BYTES,
    align_address_to_cache_line,
    allocate_memory,
    ceil_div,
    copy_bytes,
    free_memory,
    jitable,
    load_i64,
    prefetch_cache_line,
    zero_bytes,
)
from moejax.ops.cpu.matmul import sort_rows
from moejax.ops.cpu.matmul_args import SCRATCH_BYTES as MATMUL_SCRATCH_BYTES
from moejax.ops.cpu.task import accumulate_float32, copy_row_to_column, multiply_dense_weights
from moejax.ops.operands import WeightGradOperands

# One block of the result fits the accumulators of a matmul task.
_BLOCK_M = 120
_BLOCK_N = 512
_BLOCK_ROWS = 224
_MIN_PRODUCTS_PER_THREAD = 1 << 20
_PREFETCH_ROWS = 4

# Operand indices.
_LEFT, _GROUP_IDS, _RIGHT = range(3)

# Byte offsets in a thread's scratch memory, after the matmul's regions.
_LEFT_BLOCK = MATMUL_SCRATCH_BYTES  # transposed: [_BLOCK_M, _BLOCK_ROWS]
_RIGHT_BLOCK = _LEFT_BLOCK + 4 * _BLOCK_M * _BLOCK_ROWS
_PRODUCT = _RIGHT_BLOCK + 4 * _BLOCK_ROWS * _BLOCK_N
_SCRATCH_BYTES = _PRODUCT + 4 * _BLOCK_M * _BLOCK_N


def launch_kernel(launch: ffi.Launcher, operands: WeightGradOperands) -> Array:
    arrays = (operands.left, operands.group_ids, operands.right)
    [output] = launch(arrays, None, operands.output_shape)
    return output


@jitable
def handle_call(frame: int) -> None:
    """Runs a job whose payload is the outputs of `sort_rows`: row indices, then group offsets."""
    group_ids = ffi.get_operand(frame, _GROUP_IDS)
    output = ffi.get_result(frame, 0)
    row_count = ffi.get_dimension_size(group_ids, 0)
    num_groups = ffi.get_dimension_size(output, 0)
    left_features = ffi.get_dimension_size(output, 1)
    right_features = ffi.get_dimension_size(output, 2)
    job = threads.create_job(row_count + num_groups + 2)
    sort_rows(ffi.get_data_address(group_ids), row_count, num_groups, job, job + 8 * row_count)
    available_threads = threads.count_available_threads(frame)
    useful_threads = row_count * left_features * right_features // _MIN_PRODUCTS_PER_THREAD
    thread_count = max(1, min(available_threads, useful_threads))
    task_count = num_groups * ceil_div(left_features, _BLOCK_M) * ceil_div(right_features, _BLOCK_N)
    threads.run_job(frame, job, task_count, thread_count)


@jitable
def run_tasks(frame: int, job_handle: int, task_index: int) -> None:
    """Runs the task `task_index`, and then claims and runs others until none remain."""
    allocation = allocate_memory(_SCRATCH_BYTES + CACHE_LINE_BYTES)
    while task_index >= 0:
        sorted_rows = threads.get_job(job_handle)
        _compute_block(frame, sorted_rows, task_index, align_address_to_cache_line(allocation))
        task_index = threads.finish_and_claim_task(job_handle)
    free_memory(allocation)


@jitable
def _compute_block(frame: int, sorted_rows: int, task_index: int, scratch: int) -> None:
    left = ffi.get_operand(frame, _LEFT)
    right = ffi.get_operand(frame, _RIGHT)
    output = ffi.get_result(frame, 0)
    row_count = ffi.get_dimension_size(ffi.get_operand(frame, _GROUP_IDS), 0)
    itemsize = ffi.get_itemsize(left)
    left_features = ffi.get_dimension_size(output, 1)
    right_features = ffi.get_dimension_size(output, 2)
    group_offsets = sorted_rows + 8 * row_count

    group_and_m_index, n_index = divmod(task_index, ceil_div(right_features, _BLOCK_N))
    group, m_index = divmod(group_and_m_index, ceil_div(left_features, _BLOCK_M))
    m_start = m_index * _BLOCK_M
    n_start = n_index * _BLOCK_N
    block_m = min(_BLOCK_M, left_features - m_start)
    block_n = min(_BLOCK_N, right_features - n_start)
    output_block = ffi.get_data_address(output) + 4 * (
        (group * left_features + m_start) * right_features + n_start
    )
    for index in range(block_m):
        zero_bytes(output_block + 4 * index * right_features, 4 * block_n)

    # One operand has a row for each token, which is repeated for each of the token's groups.
    left_repeats = row_count // ffi.get_dimension_size(left, 0)
    right_repeats = row_count // ffi.get_dimension_size(right, 0)
    group_stop = load_i64(group_offsets, group + 1)
    for block_start in range(load_i64(group_offsets, group), group_stop, _BLOCK_ROWS):
        block_rows = min(_BLOCK_ROWS, group_stop - block_start)
        for index in range(block_rows):
            row = load_i64(sorted_rows, block_start + index)
            prefetch_index = min(block_start + index + _PREFETCH_ROWS, group_stop - 1)
            prefetch_row = load_i64(sorted_rows, prefetch_index)
            source = ffi.get_data_address(left) + itemsize * (
                row // left_repeats * left_features + m_start
            )
            destination = scratch + _LEFT_BLOCK + itemsize * index
            copy_row_to_column(itemsize, source, block_m, destination, block_rows)
            prefetch_address = ffi.get_data_address(right) + itemsize * (
                prefetch_row // right_repeats * right_features + n_start
            )
            for offset in range(0, itemsize * block_n, CACHE_LINE_BYTES):
                prefetch_cache_line(prefetch_address + offset)
            source = ffi.get_data_address(right) + itemsize * (
                row // right_repeats * right_features + n_start
            )
            destination = scratch + _RIGHT_BLOCK + itemsize * index * block_n
            copy_bytes(destination, source, itemsize * block_n)
        product = scratch + _PRODUCT
        multiply_dense_weights(
            scratch + _LEFT_BLOCK,
            scratch + _RIGHT_BLOCK,
            ROW_MAJOR,
            product,
            (block_m, block_rows, block_n),
            itemsize,
            scratch,
        )
        for index in range(block_m):
            destination = output_block + 4 * index * right_features
            accumulate_float32(destination, product + 4 * index * block_n, block_n)
