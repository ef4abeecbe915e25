"""The CPU attention kernel: two matmul tasks for each block of keys, with an online softmax.

A task is a block of queries of one sequence, for all query heads that share one KV head. Each pair
of a query and a head is one *row* of the task.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from moejax.ops.cpu import ffi, threads
from moejax.ops.cpu.dequantize import ROW_MAJOR, TRANSPOSED
from moejax.ops.cpu.gemm_microkernels import GEMM_ROWS
from moejax.ops.cpu.intrinsics import (
    CACHE_LINE_BYTES,
    align_address_to_cache_line,
    allocate_memory,
    ceil_div,
    copy_bytes,
    free_memory,
    jitable,
    load_i32,
    view_float32,
)
from moejax.ops.cpu.matmul_args import SCRATCH_BYTES as MATMUL_SCRATCH_BYTES
from moejax.ops.cpu.softmax import (
    RESCALE,
    RUNNING_MAX,
    RUNNING_SUM,
    SCORE_SCALE,
    STATE_LENGTH,
    update_online_softmax,
)
from moejax.ops.cpu.task import multiply_strided_weights
from moejax.ops.operands import AttentionOperands

MAX_ROWS = 16 * GEMM_ROWS
BLOCK_KV = 512  # also the maximum head_dim
_MIN_SCORES_PER_THREAD = 1 << 12  # less work takes less time than waking a thread

# Operand indices, in the order of `list_operand_arrays`.
OPERAND_COUNT = 6
QUERY, SINKS, _Q_OFFSET, _KV_START, KEYS, VALUES = range(OPERAND_COUNT)

# Byte offsets in a thread's scratch memory, after the matmul's regions.
BUFFER_BYTES = 4 * MAX_ROWS * BLOCK_KV + CACHE_LINE_BYTES
QUERY_BLOCK = MATMUL_SCRATCH_BYTES  # [row, head_dim]
SCORES = QUERY_BLOCK + BUFFER_BYTES  # float32 [row, key]
WEIGHTS = SCORES + BUFFER_BYTES  # unnormalized probabilities, [row, key]
PRODUCT = WEIGHTS + BUFFER_BYTES  # float32 result of one matmul
ACCUMULATOR = PRODUCT + BUFFER_BYTES  # float32 [row, head_dim]
STATE = ACCUMULATOR + BUFFER_BYTES  # float32 [row, STATE_LENGTH]
SCRATCH_BYTES = STATE + 4 * STATE_LENGTH * MAX_ROWS


class AttentionAttributes(NamedTuple):
    """The FFI attributes of the attention kernel and of its gradient."""

    scale_bits: int  # the bit pattern of a float32
    window: int
    kv_start_stride: int  # 1 if each query has its own kv_start, and 0 if a sequence has one


_ATTRIBUTES = ffi.build_attribute_indices(AttentionAttributes)


class AttentionTask(NamedTuple):
    """The queries of one task, and the range of keys that they attend to."""

    row_count: int
    heads_per_kv_head: int
    num_heads: int
    head_dim: int
    itemsize: int
    kv_head: int
    first_query_row: int  # in the query operand, viewed as [batch * seq_len * num_heads, head_dim]
    q_position: int  # index of the first query among the keys
    kv_starts: int  # address of the first query's kv_start
    kv_start_stride: int
    kv_start: int  # the first key that any of the queries attends to
    kv_stop: int
    first_kv_row: int  # in the keys, viewed as [batch * num_kv_heads * kv_len, head_dim]


class KVBlock(NamedTuple):
    """The keys and values of up to `BLOCK_KV` consecutive positions, for one KV head."""

    start: int  # the first position
    key_count: int
    keys: int  # address
    values: int  # address
    row_stride: int  # bytes between two keys, and between two values


def is_supported(operands: AttentionOperands) -> bool:
    _, _, num_heads, head_dim = operands.query.shape
    heads_per_kv_head = num_heads // operands.keys.shape[1]
    return operands.relative_bias is None and heads_per_kv_head <= MAX_ROWS and head_dim <= BLOCK_KV


def launch_kernel(launch: ffi.Launcher, operands: AttentionOperands) -> Array:
    arrays = list_operand_arrays(operands)
    [output] = launch(arrays, build_attributes(operands), operands.query.shape)
    return output


def list_operand_arrays(operands: AttentionOperands) -> list[Array]:
    return [
        operands.query,
        operands.sinks,
        operands.q_offset,
        operands.kv_start,
        operands.keys,
        operands.values,
    ]


def build_attributes(operands: AttentionOperands) -> AttentionAttributes:
    unlimited_window = operands.keys.shape[2] + operands.query.shape[1]
    return AttentionAttributes(
        scale_bits=int(np.float32(operands.scale).view(np.int32)),
        window=operands.window or unlimited_window,
        kv_start_stride=operands.kv_start.ndim - 1,
    )


@jitable
def handle_call(frame: int) -> None:
    dispatch_tasks(frame, count_query_blocks(frame))


@jitable
def count_query_blocks(frame: int) -> int:
    """Returns the number of query blocks for one sequence and one KV head."""
    query = ffi.get_operand(frame, QUERY)
    keys = ffi.get_operand(frame, KEYS)
    seq_len = ffi.get_dimension_size(query, 1)
    heads_per_kv_head = ffi.get_dimension_size(query, 2) // ffi.get_dimension_size(keys, 1)
    return ceil_div(seq_len, MAX_ROWS // heads_per_kv_head)


@jitable
def dispatch_tasks(frame: int, tasks_per_kv_head: int) -> None:
    """Runs `tasks_per_kv_head` tasks for each sequence and KV head on the thread pool."""
    query = ffi.get_operand(frame, QUERY)
    keys = ffi.get_operand(frame, KEYS)
    batch_size = ffi.get_dimension_size(query, 0)
    seq_len = ffi.get_dimension_size(query, 1)
    num_heads = ffi.get_dimension_size(query, 2)
    score_count = batch_size * seq_len * num_heads * ffi.get_dimension_size(keys, 2)
    task_count = batch_size * ffi.get_dimension_size(keys, 1) * tasks_per_kv_head
    run_attention_job(frame, task_count, score_count)


@jitable
def run_attention_job(frame: int, task_count: int, score_count: int) -> None:
    """Runs the tasks of a call, on as many threads as its `score_count` scores justify."""
    max_threads = max(1, score_count // _MIN_SCORES_PER_THREAD)
    thread_count = min(threads.count_available_threads(frame), max_threads)
    threads.run_job(frame, threads.create_job(0), task_count, thread_count)


@jitable
def run_tasks(frame: int, job_handle: int, task_index: int) -> None:
    """Runs the task `task_index`, and then claims and runs others until none remain."""
    allocation = allocate_memory(SCRATCH_BYTES + CACHE_LINE_BYTES)
    scratch = align_address_to_cache_line(allocation)
    while task_index >= 0:
        task = decode_task(frame, task_index)
        accumulate_output(frame, task, scratch)
        write_task_output(frame, task, scratch)
        task_index = threads.finish_and_claim_task(job_handle)
    free_memory(allocation)


@jitable
def write_task_output(frame: int, task: AttentionTask, scratch: int) -> None:
    """Normalizes each row of `ACCUMULATOR` into the call's result."""
    state = view_float32(scratch + STATE, task.row_count, STATE_LENGTH)
    accumulator = view_float32(scratch + ACCUMULATOR, task.row_count, task.head_dim)
    for row in range(task.row_count):
        address = ffi.get_result_data(frame, 0) + 4 * get_query_row(task, row) * task.head_dim
        output = view_float32(address, 1, task.head_dim)
        inverse_sum = np.float32(1) / state[row, RUNNING_SUM]
        for index in range(task.head_dim):
            output[0, index] = accumulator[row, index] * inverse_sum


@jitable
def decode_task(frame: int, task_index: int) -> AttentionTask:
    """Returns the task at the flat index `task_index` of `[batch, num_kv_heads, query_blocks]`."""
    query = ffi.get_operand(frame, QUERY)
    keys = ffi.get_operand(frame, KEYS)
    seq_len = ffi.get_dimension_size(query, 1)
    num_heads = ffi.get_dimension_size(query, 2)
    head_dim = ffi.get_dimension_size(query, 3)
    num_kv_heads = ffi.get_dimension_size(keys, 1)
    kv_len = ffi.get_dimension_size(keys, 2)
    heads_per_kv_head = num_heads // num_kv_heads
    kv_start_stride = ffi.get_attribute(frame, _ATTRIBUTES.kv_start_stride)

    sequence_and_head, query_block = divmod(task_index, count_query_blocks(frame))
    sequence, kv_head = divmod(sequence_and_head, num_kv_heads)
    first_query = query_block * (MAX_ROWS // heads_per_kv_head)
    query_count = min(MAX_ROWS // heads_per_kv_head, seq_len - first_query)
    q_position = load_i32(ffi.get_operand_data(frame, _Q_OFFSET), sequence) + first_query
    kv_starts = ffi.get_operand_data(frame, _KV_START) + 4 * (
        sequence * seq_len + first_query if kv_start_stride else sequence
    )
    return AttentionTask(
        row_count=query_count * heads_per_kv_head,
        heads_per_kv_head=heads_per_kv_head,
        num_heads=num_heads,
        head_dim=head_dim,
        itemsize=ffi.get_itemsize(query),
        kv_head=kv_head,
        first_query_row=(
            (sequence * seq_len + first_query) * num_heads + kv_head * heads_per_kv_head
        ),
        q_position=q_position,
        kv_starts=kv_starts,
        kv_start_stride=kv_start_stride,
        kv_start=get_first_key(frame, q_position, kv_starts),
        kv_stop=min(q_position + query_count, kv_len),
        first_kv_row=sequence_and_head * kv_len,
    )


@jitable
def get_first_key(frame: int, q_position: int, kv_start_address: int) -> int:
    """Returns the index of the first key that the query at `q_position` attends to."""
    window = ffi.get_attribute(frame, _ATTRIBUTES.window)
    return max(load_i32(kv_start_address, 0), q_position - window + 1, 0)


@jitable
def accumulate_output(frame: int, task: AttentionTask, scratch: int) -> None:
    """Leaves each row's unnormalized output in `ACCUMULATOR`, and its softmax state in `STATE`."""
    initialize_task_rows(frame, task, scratch)
    for block_start in range(task.kv_start, task.kv_stop, BLOCK_KV):
        add_kv_block(frame, task, get_kv_block(frame, task, block_start), scratch)


@jitable
def initialize_task_rows(frame: int, task: AttentionTask, scratch: int) -> None:
    """Copies the task's queries to `QUERY_BLOCK`, and resets `STATE` and `ACCUMULATOR`."""
    row_count = task.row_count
    head_dim = task.head_dim
    head_bytes = head_dim * task.itemsize
    state = view_float32(scratch + STATE, row_count, STATE_LENGTH)
    accumulator = view_float32(scratch + ACCUMULATOR, row_count, head_dim)
    sinks = view_sinks(frame, task)
    accumulator[:] = 0
    for row in range(row_count):
        source = ffi.get_operand_data(frame, QUERY) + get_query_row(task, row) * head_bytes
        copy_bytes(scratch + QUERY_BLOCK + row * head_bytes, source, head_bytes)
        # The sink is the first term of the softmax: a score that has no value vector.
        state[row, RUNNING_MAX] = sinks[task.kv_head, row % task.heads_per_kv_head]
        state[row, RUNNING_SUM] = 1
        scale_bits = ffi.get_attribute(frame, _ATTRIBUTES.scale_bits)
        state[row, SCORE_SCALE] = np.int32(scale_bits).view(np.float32)


@jitable
def add_kv_block(frame: int, task: AttentionTask, block: KVBlock, scratch: int) -> None:
    """Adds the keys and values of `block` to `STATE` and `ACCUMULATOR`."""
    row_count = task.row_count
    head_dim = task.head_dim
    compute_weights(frame, task, block, scratch)
    multiply_strided_weights(
        scratch + WEIGHTS,
        block.values,
        block.row_stride,
        ROW_MAJOR,
        scratch + PRODUCT,
        (row_count, block.key_count, head_dim),
        task.itemsize,
        scratch,
    )
    state = view_float32(scratch + STATE, row_count, STATE_LENGTH)
    accumulator = view_float32(scratch + ACCUMULATOR, row_count, head_dim)
    product = view_float32(scratch + PRODUCT, row_count, head_dim)
    for row in range(row_count):
        rescale = state[row, RESCALE]
        for index in range(head_dim):
            accumulator[row, index] = accumulator[row, index] * rescale + product[row, index]


@jitable
def compute_weights(frame: int, task: AttentionTask, block: KVBlock, scratch: int) -> None:
    """Writes a key block's unnormalized probabilities to `WEIGHTS`, and updates `STATE`."""
    key_count = block.key_count
    multiply_strided_weights(
        scratch + QUERY_BLOCK,
        block.keys,
        block.row_stride,
        TRANSPOSED,
        scratch + SCORES,
        (task.row_count, task.head_dim, key_count),
        task.itemsize,
        scratch,
    )
    window = ffi.get_attribute(frame, _ATTRIBUTES.window)
    for row in range(task.row_count):
        query_index = row // task.heads_per_kv_head
        position = task.q_position + query_index
        scores = scratch + SCORES + 4 * row * key_count
        first_key = max(
            position - window + 1, load_i32(task.kv_starts, query_index * task.kv_start_stride)
        )
        update_online_softmax(
            task.itemsize,
            scores,
            key_count,
            first_key - block.start,
            min(position + 1 - block.start, key_count),
            scratch + STATE + 4 * STATE_LENGTH * row,
            scratch + WEIGHTS + task.itemsize * row * key_count,
        )


@jitable
def view_sinks(frame: int, task: AttentionTask) -> np.ndarray:
    """Returns the sinks as `[num_kv_heads, heads_per_kv_head]`."""
    address = ffi.get_operand_data(frame, SINKS)
    return view_float32(address, task.num_heads // task.heads_per_kv_head, task.heads_per_kv_head)


@jitable
def get_query_row(task: AttentionTask, row: int) -> int:
    """Returns the index of the task's `row` in the query operand, and in the output."""
    return (
        task.first_query_row
        + row // task.heads_per_kv_head * task.num_heads
        + row % task.heads_per_kv_head
    )


@jitable
def get_kv_block(frame: int, task: AttentionTask, start: int) -> KVBlock:
    """Returns the block that begins at the position `start`, for the task's sequence and head."""
    row_stride = task.head_dim * task.itemsize
    offset = (task.first_kv_row + start) * row_stride
    keys = ffi.get_operand_data(frame, KEYS) + offset
    values = ffi.get_operand_data(frame, VALUES) + offset
    return KVBlock(start, min(BLOCK_KV, task.kv_stop - start), keys, values, row_stride)
