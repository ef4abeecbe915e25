"""Attention on Hopper.

A thread block takes a block of the queries that share a KV head. When there are few queries, as
in a decode step, several thread blocks split the keys among them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moejax.ops import online_softmax
from moejax.ops.gpu import mosaic
from moejax.ops.gpu.config import DEFAULT_ATTENTION_CONFIG, AttentionConfig
from moejax.ops.operands import AttentionOperands, PagedAttentionOperands
from moejax.ops.query_tiles import run_on_query_tiles
from moejax.ops.tiling import pad_array_to_shape
from moejax.utils.math import round_up

_HEAD_DIM_ALIGNMENT = 64
# Larger heads exceed a thread block's registers and shared memory.
_MAX_HEAD_DIM_BFLOAT16 = 256
_MAX_HEAD_DIM_FLOAT32 = 128


def is_supported(operands: AttentionOperands) -> bool:
    return operands.is_simple_causal and _supports_head_dim(operands.query)


def supports_paged_attention(operands: PagedAttentionOperands) -> bool:
    has_whole_blocks = operands.pages.shape[2] % DEFAULT_ATTENTION_CONFIG.block_kv == 0
    has_no_bias = operands.relative_bias is None
    return has_whole_blocks and has_no_bias and _supports_head_dim(operands.query)


def _supports_head_dim(query: Array) -> bool:
    is_bfloat16 = query.dtype == jnp.bfloat16
    return query.shape[-1] <= (_MAX_HEAD_DIM_BFLOAT16 if is_bfloat16 else _MAX_HEAD_DIM_FLOAT32)


def paged_attention(
    operands: PagedAttentionOperands, *, interpret: bool
) -> Float[Array, "num_tokens num_heads head_dim"]:
    """Reads bfloat16 pages in place if `head_dim` is a multiple of 64, and others from a copy."""
    return run_on_query_tiles(functools.partial(attention, interpret=interpret), operands)


def attention(
    operands: AttentionOperands,
    *,
    interpret: bool,
    config: AttentionConfig = DEFAULT_ATTENTION_CONFIG,
) -> Float[Array, "batch query_len num_heads head_dim"]:
    """Runs the kernel over query blocks, batch rows, KV heads and splits, then joins the splits."""
    window = operands.window
    dtype = operands.query.dtype
    batch, query_len, num_heads, head_dim = operands.query.shape
    _, num_kv_heads, page_size, _ = operands.keys.shape
    kv_len = operands.kv_len
    page_table = operands.page_table
    group_size = num_heads // num_kv_heads
    num_rows = query_len * group_size
    block_kv = config.block_kv
    padded_head_dim = round_up(head_dim, _HEAD_DIM_ALIGNMENT)
    padded_kv_len = round_up(kv_len, block_kv)
    has_small_heads = padded_head_dim == _HEAD_DIM_ALIGNMENT and dtype == jnp.bfloat16
    uses_large_block = has_small_heads and num_rows > config.block_q
    block_q = config.large_block_q if uses_large_block else config.block_q
    num_q_blocks = pl.cdiv(num_rows, block_q)
    max_splits = config.target_grid_size // (batch * num_kv_heads * num_q_blocks)
    num_splits = max(min(max_splits, padded_kv_len // (block_kv * config.min_blocks_per_split)), 1)

    def run_kernel(q_offset_ref: Any, kv_start_ref: Any, q_ref: Any, *other_refs: Any) -> None:
        *kv_refs, max_ref, sum_ref, accumulator_ref = other_refs
        batch_index = lax.axis_index("batch")
        head = lax.axis_index("head")
        split = lax.axis_index("split")
        # The last query blocks attend to the most keys, so they are scheduled first.
        row_start = (num_q_blocks - 1 - lax.axis_index("q_block")) * block_q
        rows = pl.ds(row_start, block_q)
        q_offset = q_offset_ref[batch_index]
        kv_start = kv_start_ref[batch_index]

        def get_query_index(row: Array) -> Array:
            return q_offset + lax.div(row, jnp.int32(group_size))

        last_row = jnp.minimum(row_start + block_q, num_rows) - 1
        last_query = jnp.minimum(get_query_index(last_row), kv_len - 1)
        first_block, last_block = online_softmax.get_kv_block_range(
            get_query_index(row_start), last_query, kv_start, window, block_kv
        )
        first_block += split

        def make_iota(axis: int) -> Array:
            iota = lax.broadcasted_iota(jnp.int32, (block_q, block_kv), axis)
            return plgpu.layout_cast(iota, plgpu.Layout.WGMMA)

        def make_mask(step: Array) -> Array:
            row_offset = make_iota(0)
            key_index = make_iota(1) + (first_block + step * num_splits) * block_kv
            query_index = get_query_index(row_start + row_offset)
            return online_softmax.make_causal_mask(key_index, query_index, kv_start, window)

        def locate_kv_block(step: Array) -> Array:
            """Returns the index of a step's block among the rows of the keys and of the values."""
            block = first_block + step * num_splits
            if page_table is None:
                return (batch_index * num_kv_heads + head) * (padded_kv_len // block_kv) + block
            _, block_tables_ref, table_ids_ref = kv_refs
            blocks_per_page = jnp.int32(page_size // block_kv)
            # The pipeline also computes the indices of steps past the last, which it never copies.
            page_index = lax.div(jnp.minimum(block, last_block), blocks_per_page)
            page_id = block_tables_ref[table_ids_ref[batch_index], page_index]
            page_block = (page_id * num_kv_heads + head) * blocks_per_page
            return page_block + lax.rem(block, blocks_per_page)

        outputs = _attend_kv_blocks(
            q_ref.at[:, batch_index, head, rows],
            kv_refs[0],
            kv_refs[0 if page_table else 1],
            locate_kv_block=locate_kv_block,
            num_steps=lax.div(last_block - first_block + num_splits, jnp.int32(num_splits)),
            make_mask=make_mask,
            scale=operands.scale,
            config=config,
        )
        for output_ref, output in zip((max_ref, sum_ref, accumulator_ref), outputs, strict=True):
            output_ref[split, batch_index, head, rows] = output

    def prepare_operand(array: Array, padded_len: int) -> Array:
        array = online_softmax.bitcast_to_float(array, dtype)
        padded = pad_array_to_shape(array, padded_len, padded_head_dim)
        return jnp.stack(mosaic.split_bfloat16_terms(padded))

    def prepare_kv_rows(array: Array, padded_len: int, row_size: int) -> Array:
        terms = prepare_operand(array, padded_len)
        return terms.reshape(len(terms), -1, row_size)

    if page_table:
        halves = operands.keys.reshape(-1, 2, head_dim)
        kv_operands = [prepare_kv_rows(halves, 2, 2 * padded_head_dim), *page_table]
    else:
        arrays = (operands.keys, operands.values)
        kv_operands = [prepare_kv_rows(array, padded_kv_len, padded_head_dim) for array in arrays]

    padded_rows = num_q_blocks * block_q
    row_shape = (num_splits, batch, num_kv_heads, padded_rows)
    out_type = (
        mosaic.make_float32_struct(*row_shape),
        mosaic.make_float32_struct(*row_shape),
        mosaic.make_float32_struct(*row_shape, padded_head_dim),
    )
    grid = {"q_block": num_q_blocks, "batch": batch, "head": num_kv_heads, "split": num_splits}
    outputs = mosaic.build_kernel(run_kernel, out_type, grid, interpret=interpret)(
        operands.q_offset,
        operands.kv_start,
        prepare_operand(
            online_softmax.group_query_heads(operands.query, num_kv_heads), padded_rows
        ),
        *kv_operands,
    )
    split_maxes, split_sums, accumulators = (output[:, :, :, :num_rows] for output in outputs)
    sinks = online_softmax.group_sinks(operands.sinks, num_kv_heads, query_len)
    output = _combine_splits(split_maxes, split_sums, accumulators[..., :head_dim], sinks)
    return online_softmax.ungroup_query_heads(output, query_len)


def _attend_kv_blocks(
    q_ref: Any,
    k_ref: Any,
    v_ref: Any,
    *,
    locate_kv_block: Callable[[Array], Array],
    num_steps: Array,
    make_mask: Callable[[Array], Array],
    scale: float,
    config: AttentionConfig,
) -> tuple[Array, Array, Array]:
    """Returns the running max, running sum and accumulator over `num_steps` key blocks.

    The leading axis of each ref holds the terms of `mosaic.split_bfloat16_terms`. A block has
    its keys in the first `head_dim` columns of `k_ref`, and its values in the last of `v_ref`.
    """
    num_terms, block_q, head_dim = q_ref.shape
    dtype = jnp.bfloat16 if num_terms == 1 else jnp.float32
    transforms = mosaic.make_swizzle_transforms(head_dim, jnp.bfloat16)

    def multiply_terms(left_terms: list[Any], right_terms: list[Any], num_columns: int) -> Array:
        def compute_product(accumulator_ref: Any) -> Array:
            mosaic.accumulate_product(accumulator_ref, left_terms, right_terms)
            return accumulator_ref[...]

        return pl.run_scoped(compute_product, plgpu.ACC((block_q, num_columns), jnp.float32))

    def fill_registers(value: float, shape: tuple[int, ...], layout: Any) -> Array:
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)

    def run_pipeline(q_smem: Any, q_barrier: Any) -> tuple:
        def add_kv_block(grid_index: tuple, k_smem: Any, v_smem: Any, state: tuple) -> tuple:
            running_max, running_sum, accumulator = state
            key_terms = [k_smem.at[term].transpose((1, 0)) for term in range(num_terms)]
            query_terms = [q_smem.at[term] for term in range(num_terms)]
            scores = scale * multiply_terms(query_terms, key_terms, config.block_kv)
            running_max, running_sum, probs, rescale = online_softmax.update_online_softmax(
                running_max, running_sum, scores, make_mask(*grid_index)
            )
            prob_terms = mosaic.split_bfloat16_terms(probs.astype(dtype))
            value_terms = [v_smem.at[term] for term in range(num_terms)]
            block_output = multiply_terms(prob_terms, value_terms, head_dim)
            accumulator *= online_softmax.broadcast_rows(rescale, accumulator)
            return running_max, running_sum, accumulator + block_output

        row_layout = plgpu.Layout.WGMMA.reduce(1)
        initial_state = (
            fill_registers(online_softmax.MASK_VALUE, (block_q,), row_layout),
            fill_registers(0, (block_q,), row_layout),
            fill_registers(0, (block_q, head_dim), plgpu.Layout.WGMMA),
        )

        def make_kv_spec(column_block: int) -> plgpu.BlockSpec:
            return plgpu.BlockSpec(
                (num_terms, config.block_kv, head_dim),
                lambda step: (0, locate_kv_block(step), column_block),
                transforms=transforms,
            )

        plgpu.copy_gmem_to_smem(q_ref, q_smem, q_barrier)
        plgpu.barrier_wait(q_barrier)
        pipeline = plgpu.emit_pipeline(
            add_kv_block,
            grid=(num_steps,),
            in_specs=[make_kv_spec(0), make_kv_spec(v_ref.shape[2] // head_dim - 1)],
            max_concurrent_steps=config.num_stages,
            init_carry=initial_state,
        )
        return pipeline(k_ref, v_ref)

    q_smem_type = plgpu.SMEM(q_ref.shape, jnp.bfloat16, transforms=transforms)
    return pl.run_scoped(run_pipeline, q_smem_type, plgpu.Barrier())


def _combine_splits(
    split_maxes: Float[Array, "num_splits batch num_kv_heads num_rows"],
    split_sums: Float[Array, "num_splits batch num_kv_heads num_rows"],
    accumulators: Float[Array, "num_splits batch num_kv_heads num_rows head_dim"],
    sinks: Float[Array, "num_kv_heads num_rows"],
) -> Float[Array, "batch num_kv_heads num_rows head_dim"]:
    """Merges the splits' softmax states. The sink is added here, so that it counts only once."""
    global_max = jnp.maximum(split_maxes.max(axis=0), sinks)
    rescale = jnp.exp(split_maxes - global_max)
    denominator = (rescale * split_sums).sum(axis=0) + jnp.exp(sinks - global_max)
    return (rescale[..., None] * accumulators).sum(axis=0) / denominator[..., None]
