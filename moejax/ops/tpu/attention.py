"""Attention on a TPU, to contiguous keys or to pages. It fetches only unmasked key blocks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from moejax.ops import online_softmax
from moejax.ops.operands import AttentionOperands, PagedAttentionOperands
from moejax.ops.query_tiles import run_on_query_tiles
from moejax.ops.tiling import pad_array_to_shape
from moejax.ops.xla.matmul import dot
from moejax.utils.math import round_up

_MAX_BLOCK_Q = 256
_MAX_BLOCK_KV = 1024
_MAX_TABLE_ENTRIES = 1 << 17  # half of the scalar memory, which holds the block tables


def is_supported(operands: AttentionOperands) -> bool:
    return operands.is_simple_causal


def supports_paged_attention(operands: PagedAttentionOperands) -> bool:
    return operands.relative_bias is None and operands.block_tables.size <= _MAX_TABLE_ENTRIES


def paged_attention(
    operands: PagedAttentionOperands, *, interpret: bool
) -> Float[Array, "num_tokens num_heads head_dim"]:
    """Fetches one page in each grid step, without padding or copying the cache."""
    return run_on_query_tiles(functools.partial(attention, interpret=interpret), operands)


def attention(
    operands: AttentionOperands, *, interpret: bool
) -> Float[Array, "batch query_len num_heads head_dim"]:
    """Runs the kernel over a grid of batch rows, KV heads, query blocks and key blocks."""
    window = operands.window
    dtype = operands.query.dtype
    batch, query_len, num_heads, head_dim = operands.query.shape
    _, num_kv_heads, page_size, kv_row_size = operands.keys.shape
    kv_len = operands.kv_len
    page_table = operands.page_table
    group_size = num_heads // num_kv_heads
    num_rows = query_len * group_size
    block_q = min(round_up(num_rows, 16), _MAX_BLOCK_Q)
    block_kv = page_size if page_table else min(round_up(kv_len, 128), _MAX_BLOCK_KV)
    num_q_blocks = pl.cdiv(num_rows, block_q)
    padded_rows = num_q_blocks * block_q

    # Each row's query index, relative to `q_offset`.
    row_offsets = jnp.minimum(jnp.arange(padded_rows, dtype=jnp.int32) // group_size, query_len - 1)
    first_blocks, last_blocks = online_softmax.get_kv_block_range(
        operands.q_offset[:, None] + row_offsets[::block_q],
        operands.q_offset[:, None] + row_offsets[block_q - 1 :: block_q],
        operands.kv_start[:, None],
        window,
        block_kv,
    )
    last_blocks = jnp.minimum(last_blocks, pl.cdiv(kv_len, block_kv) - 1)

    def run_kernel(
        first_blocks_ref: Any,
        last_blocks_ref: Any,
        q_offset_ref: Any,
        kv_start_ref: Any,
        *other_refs: Any,
    ) -> None:
        *kv_refs, q_ref, row_offsets_ref, sinks_ref = other_refs[len(table_operands) : -3]
        output_ref, running_max_ref, running_sum_ref = other_refs[-3:]
        batch_index = pl.program_id(0)
        range_index = batch_index * num_q_blocks + pl.program_id(2)
        step = pl.program_id(3)
        kv_block = first_blocks_ref[range_index] + step
        last_block = last_blocks_ref[range_index]

        @pl.when(step == 0)
        def initialize_state() -> None:
            # The sink is the softmax's first term: a score with no value vector.
            running_max_ref[...] = sinks_ref[...]
            running_sum_ref[...] = jnp.ones_like(running_sum_ref)
            output_ref[...] = jnp.zeros_like(output_ref)

        @pl.when(kv_block <= last_block)
        def add_kv_block() -> None:
            mask = online_softmax.make_causal_mask(
                kv_block * block_kv + lax.broadcasted_iota(jnp.int32, (block_q, block_kv), 1),
                q_offset_ref[batch_index] + row_offsets_ref[...],
                kv_start_ref[batch_index],
                window,
            )
            keys = online_softmax.bitcast_to_float(kv_refs[0][...], dtype)[:, :head_dim]
            scores = operands.scale * dot(q_ref[...], keys, transposed=True)
            running_max, running_sum, probs, rescale = online_softmax.update_online_softmax(
                running_max_ref[...], running_sum_ref[...], scores, mask
            )
            running_max_ref[...] = running_max
            running_sum_ref[...] = running_sum
            values = online_softmax.bitcast_to_float(kv_refs[-1][...], dtype)[:, -head_dim:]
            output_ref[...] = output_ref[...] * rescale + dot(probs.astype(dtype), values)

        @pl.when(kv_block == last_block)
        def normalize_output() -> None:
            output_ref[...] /= running_sum_ref[...]

    def get_kv_block_index(
        batch_index: Array, head: Array, q_block: Array, step: Array, *scalar_refs: Any
    ) -> tuple:
        first_blocks_ref, last_blocks_ref, _, _, *table_refs = scalar_refs
        range_index = batch_index * num_q_blocks + q_block
        # Steps past the last block repeat its index, and Pallas does not fetch it again.
        kv_block = jnp.minimum(first_blocks_ref[range_index] + step, last_blocks_ref[range_index])
        if page_table is None:
            return batch_index, head, kv_block, 0
        block_tables_ref, table_ids_ref = table_refs
        first_entry = table_ids_ref[batch_index] * page_table.block_tables.shape[1]
        return block_tables_ref[first_entry + kv_block], head, 0, 0

    if page_table:
        table_operands = [page_table.block_tables.ravel(), page_table.table_ids]
        kv_operands = [operands.keys]
    else:
        table_operands = []
        kv_operands = [
            pad_array_to_shape(array, round_up(kv_len, block_kv), head_dim)
            for array in (operands.keys, operands.values)
        ]

    q_spec = pl.BlockSpec(
        (None, None, block_q, head_dim),
        lambda batch_index, head, q_block, *_: (batch_index, head, q_block, 0),
    )
    kv_spec = pl.BlockSpec((None, None, block_kv, kv_row_size), get_kv_block_index)
    row_offsets_spec = pl.BlockSpec((block_q, 1), lambda _, head, q_block, *__: (q_block, 0))
    sinks_spec = pl.BlockSpec((None, block_q, 1), lambda _, head, q_block, *__: (head, q_block, 0))
    queries = online_softmax.group_query_heads(operands.query, num_kv_heads)
    queries = pad_array_to_shape(queries, padded_rows, head_dim)
    sinks = online_softmax.group_sinks(operands.sinks, num_kv_heads, query_len)
    call_kernel = pl.pallas_call(
        run_kernel,
        jax.ShapeDtypeStruct(queries.shape, jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4 + len(table_operands),
            grid=(batch, num_kv_heads, num_q_blocks, (last_blocks - first_blocks).max() + 1),
            in_specs=[*[kv_spec] * len(kv_operands), q_spec, row_offsets_spec, sinks_spec],
            out_specs=q_spec,
            scratch_shapes=[pltpu.VMEM((block_q, 1), jnp.float32)] * 2,
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")
        ),
        interpret=interpret and pltpu.InterpretParams(),
        name="cache_attention",
    )
    output = call_kernel(
        first_blocks.ravel(),
        last_blocks.ravel(),
        operands.q_offset,
        operands.kv_start,
        *table_operands,
        *kv_operands,
        queries,
        row_offsets[:, None],
        pad_array_to_shape(sinks, padded_rows)[..., None],
    )
    return online_softmax.ungroup_query_heads(output[:, :, :num_rows], query_len)
