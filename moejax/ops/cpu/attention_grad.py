"""The CPU kernel for the gradients of attention.

It recomputes the forward pass instead of storing the probabilities. A task is all the queries that
contribute to the gradients of one KV head of one sequence.
"""

import numpy as np

from moejax.ops.cpu import attention, ffi, threads
from moejax.ops.cpu.attention import (
    ACCUMULATOR,
    BLOCK_KV,
    BUFFER_BYTES,
    KEYS,
    MAX_ROWS,
    PRODUCT,
    QUERY_BLOCK,
    SCORES,
    STATE,
    WEIGHTS,
    AttentionTask,
    get_kv_block,
    get_query_row,
)
from moejax.ops.cpu.dequantize import ROW_MAJOR, TRANSPOSED
from moejax.ops.cpu.intrinsics import (
    CACHE_LINE_BYTES,
    align_address_to_cache_line,
    allocate_memory,
    copy_bytes,
    free_memory,
    jitable,
    view_float32,
    zero_bytes,
)
from moejax.ops.cpu.softmax import (
    GRAD_SCORE_SCALE,
    GRAD_STATE_LENGTH,
    INVERSE_SUM,
    MEAN_D_PROBS,
    RUNNING_MAX,
    RUNNING_SUM,
    SCORE_SCALE,
    STATE_LENGTH,
    compute_softmax_grad,
)
from moejax.ops.cpu.task import accumulate_float32, copy_row_to_column, multiply_dense_weights
from moejax.ops.operands import AttentionGradients, AttentionGradOperands

# Indices of the operands after the forward pass's: d_output rounded to the query's dtype, and the
# same values as float32.
_D_OUTPUT = attention.OPERAND_COUNT
_D_OUTPUT_FLOAT32 = _D_OUTPUT + 1
# Result indices.
_D_QUERY, _D_KEYS, _D_VALUES, _D_SINKS = range(4)

# Byte offsets in a thread's scratch memory, after the forward pass's regions.
_D_OUTPUT_BLOCK = attention.SCRATCH_BYTES  # [row, head_dim]
_D_OUTPUT_TRANSPOSED = _D_OUTPUT_BLOCK + BUFFER_BYTES  # [head_dim, row]
_QUERY_TRANSPOSED = _D_OUTPUT_TRANSPOSED + BUFFER_BYTES  # [head_dim, row]
_PROBS = _QUERY_TRANSPOSED + BUFFER_BYTES  # [row, key]
_D_SCORES = _PROBS + BUFFER_BYTES  # [row, key]
_GRAD_STATE = _D_SCORES + BUFFER_BYTES  # float32 [row, GRAD_STATE_LENGTH]
_SCRATCH_BYTES = _GRAD_STATE + 4 * GRAD_STATE_LENGTH * MAX_ROWS


def is_supported(operands: AttentionGradOperands) -> bool:
    """Checks the requirements that the gradient adds to those of the forward kernel."""
    head_dim = operands.forward.query.shape[3]
    return not operands.forward.bidirectional and head_dim <= MAX_ROWS


def launch_kernel(launch: ffi.Launcher, operands: AttentionGradOperands) -> AttentionGradients:
    forward = operands.forward
    batch_size, _, num_heads, _ = forward.query.shape
    d_output = operands.d_output.astype(forward.query.dtype)
    # The kernel writes d_keys and d_values transposed, so it never transposes the probabilities.
    transposed_kv_shape = forward.keys.mT.shape
    d_query, d_keys, d_values, d_sinks = launch(
        [*attention.list_operand_arrays(forward), d_output, d_output.astype(np.float32)],
        attention.build_attributes(forward),
        forward.query.shape,
        transposed_kv_shape,
        transposed_kv_shape,
        (batch_size, num_heads),
    )
    return AttentionGradients(d_query, d_keys.mT, d_values.mT, d_sinks.sum(axis=0))


@jitable
def handle_call(frame: int) -> None:
    attention.dispatch_tasks(frame, 1)


@jitable
def run_tasks(frame: int, job_handle: int, task_index: int) -> None:
    """Runs the task `task_index`, and then claims and runs others until none remain."""
    allocation = allocate_memory(_SCRATCH_BYTES + CACHE_LINE_BYTES)
    query_block_count = attention.count_query_blocks(frame)
    scratch = align_address_to_cache_line(allocation)
    keys = ffi.get_operand(frame, KEYS)
    head_bytes = 4 * ffi.get_dimension_size(keys, 2) * ffi.get_dimension_size(keys, 3)
    while task_index >= 0:
        for query_block in range(query_block_count):
            task = attention.decode_task(frame, task_index * query_block_count + query_block)
            d_sinks = ffi.get_result_data(frame, _D_SINKS) + 4 * task_index * task.heads_per_kv_head
            if query_block == 0:
                for result_index in (_D_KEYS, _D_VALUES):
                    address = ffi.get_result_data(frame, result_index) + task_index * head_bytes
                    zero_bytes(address, head_bytes)
                zero_bytes(d_sinks, 4 * task.heads_per_kv_head)
            attention.accumulate_output(frame, task, scratch)
            _prepare_rows(frame, task, d_sinks, scratch)
            for block_start in range(task.kv_start, task.kv_stop, BLOCK_KV):
                key_count = min(BLOCK_KV, task.kv_stop - block_start)
                _accumulate_block_grads(frame, task, block_start, key_count, scratch)
        task_index = threads.finish_and_claim_task(job_handle)
    free_memory(allocation)


@jitable
def _prepare_rows(frame: int, task: AttentionTask, d_sinks_address: int, scratch: int) -> None:
    """Gathers the rows of d_output, fills `_GRAD_STATE`, zeroes d_query, and adds to d_sinks."""
    row_count = task.row_count
    head_dim = task.head_dim
    itemsize = task.itemsize
    state = view_float32(scratch + STATE, row_count, STATE_LENGTH)
    grad_state = view_float32(scratch + _GRAD_STATE, row_count, GRAD_STATE_LENGTH)
    accumulator = view_float32(scratch + ACCUMULATOR, row_count, head_dim)
    d_sinks = view_float32(d_sinks_address, 1, task.heads_per_kv_head)
    sinks = attention.view_sinks(frame, task)
    for row in range(row_count):
        element_offset = get_query_row(task, row) * head_dim
        row_base = scratch + row * head_dim * itemsize
        d_output_row = row_base + _D_OUTPUT_BLOCK
        source = ffi.get_operand_data(frame, _D_OUTPUT) + element_offset * itemsize
        copy_bytes(d_output_row, source, head_dim * itemsize)
        column = scratch + _D_OUTPUT_TRANSPOSED + row * itemsize
        copy_row_to_column(itemsize, d_output_row, head_dim, column, row_count)
        query_row = row_base + QUERY_BLOCK
        column = scratch + _QUERY_TRANSPOSED + row * itemsize
        copy_row_to_column(itemsize, query_row, head_dim, column, row_count)
        zero_bytes(ffi.get_result_data(frame, _D_QUERY) + 4 * element_offset, 4 * head_dim)

        # The mean of d_probs, weighted by the probabilities, equals `d_output @ output`.
        source = ffi.get_operand_data(frame, _D_OUTPUT_FLOAT32) + 4 * element_offset
        d_output = view_float32(source, 1, head_dim)
        dot_product = np.float32(0)
        for index in range(head_dim):
            dot_product += d_output[0, index] * accumulator[row, index]
        inverse_sum = np.float32(1) / state[row, RUNNING_SUM]
        grad_state[row, INVERSE_SUM] = inverse_sum
        grad_state[row, MEAN_D_PROBS] = dot_product * inverse_sum
        grad_state[row, GRAD_SCORE_SCALE] = state[row, SCORE_SCALE]
        head = row % task.heads_per_kv_head
        sink_prob = np.exp(sinks[task.kv_head, head] - state[row, RUNNING_MAX]) * inverse_sum
        d_sinks[0, head] -= sink_prob * dot_product * inverse_sum


@jitable
def _accumulate_block_grads(
    frame: int, task: AttentionTask, block_start: int, key_count: int, scratch: int
) -> None:
    """Adds one block of keys' contribution to d_query, d_keys and d_values."""
    row_count = task.row_count
    head_dim = task.head_dim
    itemsize = task.itemsize
    block = get_kv_block(frame, task, block_start)
    if task.kv_stop - task.kv_start > BLOCK_KV:  # with one block, `WEIGHTS` is still valid
        attention.compute_weights(frame, task, block, scratch)
    values = block.values
    multiply_dense_weights(
        scratch + _D_OUTPUT_BLOCK,
        values,
        TRANSPOSED,
        scratch + SCORES,  # reused for d_probs
        (row_count, head_dim, key_count),
        itemsize,
        scratch,
    )
    for row in range(row_count):
        row_base = scratch + itemsize * row * key_count
        d_probs = scratch + SCORES + 4 * row * key_count
        grad_state = scratch + _GRAD_STATE + 4 * GRAD_STATE_LENGTH * row
        compute_softmax_grad(
            itemsize,
            row_base + WEIGHTS,
            d_probs,
            key_count,
            grad_state,
            row_base + _PROBS,
            row_base + _D_SCORES,
        )

    keys = block.keys
    product = scratch + PRODUCT
    dimensions = (row_count, key_count, head_dim)
    multiply_dense_weights(
        scratch + _D_SCORES, keys, ROW_MAJOR, product, dimensions, itemsize, scratch
    )
    for row in range(row_count):
        d_query = ffi.get_result_data(frame, _D_QUERY) + 4 * get_query_row(task, row) * head_dim
        accumulate_float32(d_query, product + 4 * row * head_dim, head_dim)

    kv_len = ffi.get_dimension_size(ffi.get_operand(frame, KEYS), 2)
    for result_index, left, right in (
        (_D_KEYS, _QUERY_TRANSPOSED, _D_SCORES),
        (_D_VALUES, _D_OUTPUT_TRANSPOSED, _PROBS),
    ):
        dimensions = (head_dim, row_count, key_count)
        multiply_dense_weights(
            scratch + left, scratch + right, ROW_MAJOR, product, dimensions, itemsize, scratch
        )
        result = ffi.get_result_data(frame, result_index)
        destination = result + 4 * (task.first_kv_row * head_dim + block_start)
        for feature in range(head_dim):
            accumulate_float32(
                destination + 4 * feature * kv_len, product + 4 * feature * key_count, key_count
            )
