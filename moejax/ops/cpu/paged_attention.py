"""The CPU kernel for `paged_attention`. Its tasks are those of `attention.py`, over ragged rows.

A task copies each block of keys and values from its pages to scratch memory, and multiplies it
there. Its result therefore does not depend on where the pages are.
"""

import numpy as np
from jaxtyping import Array

from moejax.ops.cpu import attention, ffi, threads
from moejax.ops.cpu.attention import BLOCK_KV, MAX_ROWS, QUERY, AttentionTask, KVBlock
from moejax.ops.cpu.intrinsics import (
    CACHE_LINE_BYTES,
    align_address_to_cache_line,
    allocate_memory,
    ceil_div,
    copy_bytes,
    free_memory,
    jitable,
    load_i32,
    zero_bytes,
)
from moejax.ops.operands import PagedAttentionOperands

# Operand indices. The first four are shared with `attention.py`.
_Q_OFFSET, _KV_START, _PAGES, _BLOCK_TABLES, _QUERY_STARTS, _QUERY_LENS = range(2, 8)
# A byte offset in a thread's scratch memory: [key, 2 * head_dim].
_KV_BLOCK = ceil_div(attention.SCRATCH_BYTES, CACHE_LINE_BYTES) * CACHE_LINE_BYTES


def is_supported(operands: PagedAttentionOperands) -> bool:
    _, num_heads, head_dim = operands.query.shape
    heads_per_kv_head = num_heads // operands.pages.shape[1]
    return operands.relative_bias is None and heads_per_kv_head <= MAX_ROWS and head_dim <= BLOCK_KV


def launch_kernel(launch: ffi.Launcher, operands: PagedAttentionOperands) -> Array:
    arrays = [
        operands.query,
        operands.sinks,
        operands.q_offset,
        operands.kv_start,
        operands.pages,
        operands.block_tables,
        operands.query_starts,
        operands.query_lens,
    ]
    attributes = attention.AttentionAttributes(
        scale_bits=int(np.float32(operands.scale).view(np.int32)),
        window=operands.window or operands.block_tables.shape[1] * operands.pages.shape[2],
        kv_start_stride=0,
    )
    [output] = launch(arrays, attributes, operands.query.shape)
    return output


@jitable
def handle_call(frame: int) -> None:
    """Zeroes the output of padding tokens, and runs a task for each query block and KV head."""
    query = ffi.get_operand(frame, QUERY)
    num_heads = ffi.get_dimension_size(query, 1)
    token_bytes = 4 * num_heads * ffi.get_dimension_size(query, 2)
    output = ffi.get_result_data(frame, 0)
    next_token = 0
    block_count = 0
    score_count = 0
    for sequence in range(ffi.get_dimension_size(ffi.get_operand(frame, _QUERY_LENS), 0)):
        query_len = _load_sequence_value(frame, _QUERY_LENS, sequence)
        if query_len:
            query_start = _load_sequence_value(frame, _QUERY_STARTS, sequence)
            zero_bytes(output + next_token * token_bytes, (query_start - next_token) * token_bytes)
            next_token = query_start + query_len
            block_count += ceil_div(query_len, _get_block_length(frame))
            key_count = _load_sequence_value(frame, _Q_OFFSET, sequence) + query_len
            score_count += query_len * num_heads * key_count
    padding_count = ffi.get_dimension_size(query, 0) - next_token
    zero_bytes(output + next_token * token_bytes, padding_count * token_bytes)
    if block_count:
        num_kv_heads = ffi.get_dimension_size(ffi.get_operand(frame, _PAGES), 1)
        attention.run_attention_job(frame, block_count * num_kv_heads, score_count)


@jitable
def run_tasks(frame: int, job_handle: int, task_index: int) -> None:
    """Runs the task `task_index`, and then claims and runs others until none remain."""
    pages = ffi.get_operand(frame, _PAGES)
    row_bytes = ffi.get_dimension_size(pages, 3) * ffi.get_itemsize(ffi.get_operand(frame, QUERY))
    allocation = allocate_memory(_KV_BLOCK + BLOCK_KV * row_bytes + CACHE_LINE_BYTES)
    scratch = align_address_to_cache_line(allocation)
    keys = scratch + _KV_BLOCK
    while task_index >= 0:
        sequence, task = _decode_task(frame, task_index)
        attention.initialize_task_rows(frame, task, scratch)
        for block_start in range(task.kv_start, task.kv_stop, BLOCK_KV):
            key_count = min(BLOCK_KV, task.kv_stop - block_start)
            block = KVBlock(block_start, key_count, keys, keys + row_bytes // 2, row_bytes)
            _gather_kv_block(frame, sequence, task.kv_head, block)
            attention.add_kv_block(frame, task, block, scratch)
        attention.write_task_output(frame, task, scratch)
        task_index = threads.finish_and_claim_task(job_handle)
    free_memory(allocation)


@jitable
def _decode_task(frame: int, task_index: int) -> tuple[int, AttentionTask]:
    """Returns the task at a flat index of `[sequence, kv_head, query_block]`, and its sequence."""
    query = ffi.get_operand(frame, QUERY)
    pages = ffi.get_operand(frame, _PAGES)
    num_heads = ffi.get_dimension_size(query, 1)
    num_kv_heads = ffi.get_dimension_size(pages, 1)
    heads_per_kv_head = num_heads // num_kv_heads
    block_length = _get_block_length(frame)

    sequence = 0
    query_len = _load_sequence_value(frame, _QUERY_LENS, sequence)
    while task_index >= ceil_div(query_len, block_length) * num_kv_heads:
        task_index -= ceil_div(query_len, block_length) * num_kv_heads
        sequence += 1
        query_len = _load_sequence_value(frame, _QUERY_LENS, sequence)
    kv_head, query_block = divmod(task_index, ceil_div(query_len, block_length))

    first_query = query_block * block_length
    query_count = min(block_length, query_len - first_query)
    first_token = _load_sequence_value(frame, _QUERY_STARTS, sequence) + first_query
    q_position = _load_sequence_value(frame, _Q_OFFSET, sequence) + first_query
    kv_starts = ffi.get_operand_data(frame, _KV_START) + 4 * sequence
    table_width = ffi.get_dimension_size(ffi.get_operand(frame, _BLOCK_TABLES), 1)
    return sequence, AttentionTask(
        row_count=query_count * heads_per_kv_head,
        heads_per_kv_head=heads_per_kv_head,
        num_heads=num_heads,
        head_dim=ffi.get_dimension_size(query, 2),
        itemsize=ffi.get_itemsize(query),
        kv_head=kv_head,
        first_query_row=first_token * num_heads + kv_head * heads_per_kv_head,
        q_position=q_position,
        kv_starts=kv_starts,
        kv_start_stride=0,
        kv_start=attention.get_first_key(frame, q_position, kv_starts),
        kv_stop=min(q_position + query_count, table_width * ffi.get_dimension_size(pages, 2)),
        first_kv_row=0,
    )


@jitable
def _gather_kv_block(frame: int, sequence: int, kv_head: int, block: KVBlock) -> None:
    """Copies the keys and values at the positions of `block` from their pages to its address."""
    pages = ffi.get_operand(frame, _PAGES)
    num_kv_heads = ffi.get_dimension_size(pages, 1)
    page_size = ffi.get_dimension_size(pages, 2)
    block_tables = ffi.get_operand(frame, _BLOCK_TABLES)
    first_entry = sequence * ffi.get_dimension_size(block_tables, 1)
    copied_count = 0
    while copied_count < block.key_count:
        page_index, offset = divmod(block.start + copied_count, page_size)
        page_id = load_i32(ffi.get_data_address(block_tables), first_entry + page_index)
        page_id = min(max(page_id, 0), ffi.get_dimension_size(pages, 0) - 1)
        first_row = (page_id * num_kv_heads + kv_head) * page_size + offset
        count = min(page_size - offset, block.key_count - copied_count)
        copy_bytes(
            block.keys + copied_count * block.row_stride,
            ffi.get_data_address(pages) + first_row * block.row_stride,
            count * block.row_stride,
        )
        copied_count += count


@jitable
def _get_block_length(frame: int) -> int:
    """Returns the maximum number of queries in a task."""
    num_heads = ffi.get_dimension_size(ffi.get_operand(frame, QUERY), 1)
    return MAX_ROWS // (num_heads // ffi.get_dimension_size(ffi.get_operand(frame, _PAGES), 1))


@jitable
def _load_sequence_value(frame: int, operand_index: int, sequence: int) -> int:
    return load_i32(ffi.get_operand_data(frame, operand_index), sequence)
