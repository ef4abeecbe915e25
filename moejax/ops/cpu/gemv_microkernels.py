"""The matmul's vector code for a few rows, which streams weights from memory, as LLVM IR.

`gemm_microkernels` defines the terms *word*, *step* and *segment*.
"""

from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from moejax.ops.cpu.dequantize import (
    LOOKUP_4BIT,
    MAX_BITS_BY_LAYOUT,
    CodeDecoder,
    list_quantized_layouts,
    load_scales,
)
from moejax.ops.cpu.gemm_microkernels import (
    Accumulators,
    count_octet_steps,
    load_unquantized_steps,
)
from moejax.ops.cpu.intrinsics import I16, I32, I64, declare_llvm_intrinsic, emit_prefetch
from moejax.ops.cpu.simd import (
    F32_VECTOR,
    ITEMSIZES,
    LANES,
    TILE_N,
    VECTORS_PER_TILE,
    accumulate_product,
    add_offset,
    emit_loop,
    emit_switch,
    load_unaligned_vector,
    load_widened_vector,
    shuffle_lanes,
    splat,
    store_vectors,
    uses_bfloat16_pairs,
)

GEMV_ROWS = 4  # maximum rows in one call of a microkernel
_STREAM_COUNT = 4  # sequential streams in which unquantized weights are read
_STREAM_PREFETCH_DISTANCE = 1024  # bytes


@declare_llvm_intrinsic
def multiply_unquantized_weights(
    builder: IRBuilder,
    row_count: Value,
    itemsize: Value,
    feature_count: Value,
    tile_count: Value,
    row_pointers: Value,
    weights: Value,
    row_stride: Value,
    output: Value,
) -> None:
    """Adds the product over `feature_count` input features to `output[tile, row, TILE_N]`.

    `feature_count` is a multiple of `BLOCK_K`, and `row_pointers` holds the address of each row of
    activations. The input features are split into `_STREAM_COUNT` ranges, and each iteration reads
    one row of weights from each range, because long sequential streams are read fastest.
    """
    stream_length = builder.udiv(feature_count, I64(_STREAM_COUNT))
    stream_stride = builder.mul(stream_length, row_stride)
    for static_rows in emit_switch(builder, row_count, range(1, GEMV_ROWS + 1)):
        rows = [
            load_unaligned_vector(builder, row_pointers, I64, 8 * row) for row in range(static_rows)
        ]
        for static_itemsize in emit_switch(builder, itemsize, ITEMSIZES):
            with emit_loop(builder, stream_length) as feature:
                activations = [
                    _splat_activations(builder, row, feature, stream_length, static_itemsize)
                    for row in rows
                ]
                with emit_loop(builder, tile_count) as tile:
                    weight_row = add_offset(builder, weights, feature, row_stride)
                    source = add_offset(builder, weight_row, tile, static_itemsize * TILE_N)
                    _prefetch_streams(builder, source, stream_stride, static_itemsize)
                    output_tile = add_offset(builder, output, tile, 4 * TILE_N * static_rows)
                    _accumulate_streams(
                        builder, activations, source, stream_stride, static_itemsize, output_tile
                    )


def _splat_activations(
    builder: IRBuilder, row: Value, feature: Value, stream_length: Value, itemsize: int
) -> list[Value]:
    """Returns one row's word for each step of `load_unquantized_steps`, in every lane."""
    first_address = add_offset(builder, row, feature, itemsize)
    addresses = [
        add_offset(builder, first_address, stream_length, itemsize * stream)
        for stream in range(_STREAM_COUNT)
    ]
    if itemsize == 4:
        return [
            splat(builder, load_unaligned_vector(builder, address, I32)) for address in addresses
        ]
    low_halves = [
        builder.zext(load_unaligned_vector(builder, address, I16), I32) for address in addresses
    ]
    words = [builder.shl(half, I32(16)) for half in low_halves]
    if uses_bfloat16_pairs(itemsize):
        pair_count = _STREAM_COUNT // 2
        words = [builder.or_(low_halves[i], words[i + pair_count]) for i in range(pair_count)]
    return [splat(builder, word) for word in words]


def _prefetch_streams(
    builder: IRBuilder, source: Value, stream_stride: Value, itemsize: int
) -> None:
    for stream in range(_STREAM_COUNT):
        address = add_offset(builder, source, stream, stream_stride)
        prefetch_address = builder.add(address, I64(_STREAM_PREFETCH_DISTANCE))
        emit_prefetch(builder, prefetch_address, itemsize * TILE_N, cache_level=1)


def _accumulate_streams(
    builder: IRBuilder,
    activations: list[list[Value]],
    source: Value,
    stream_stride: Value,
    itemsize: int,
    output: Value,
) -> None:
    """Adds one row of weights from each stream, times `activations[row][step]`, to one tile."""
    accumulators = [
        builder.bitcast(vector, F32_VECTOR)
        for vector in load_widened_vector(builder, output, 4, TILE_N * len(activations))
    ]
    steps = load_unquantized_steps(builder, source, stream_stride, itemsize, _STREAM_COUNT)
    for step, weights in enumerate(steps):
        for index, accumulator in enumerate(accumulators):
            row, vector_index = divmod(index, VECTORS_PER_TILE)
            accumulators[index] = accumulate_product(
                builder, itemsize, accumulator, weights[vector_index], activations[row][step]
            )
    store_vectors(builder, accumulators, output)


@declare_llvm_intrinsic
def multiply_quantized_weights(
    builder: IRBuilder,
    layout: Value,
    row_count: Value,
    itemsize: Value,
    bits: Value,
    zero_point: Value,
    scale_type: Value,
    first_octet: Value,
    octet_count: Value,
    tile_count: Value,
    activations: Value,
    codes: Value,
    row_stride: Value,
    prefetch_address: Value,
    prefetch_bytes: Value,
    scales: Value,
    scales_prefetch_address: Value,
    output: Value,
    output_tile_stride: Value,
) -> Value:
    """Adds the product over one segment of a block to `output[tile, row, TILE_N]`.

    The segment has `octet_count` octets, an even number, starting at `first_octet`. Decoding a row
    of codes is slow, so each octet of each tile also prefetches the next `prefetch_bytes` of a
    later block, in address order from `prefetch_address`.

    Returns:
        The address at which prefetching should continue.
    """
    row_bytes = builder.mul(tile_count, I64(4 * TILE_N))
    cursor = cgutils.alloca_once_value(builder, prefetch_address)
    offset_in_row = builder.urem(builder.sub(prefetch_address, codes), row_stride)
    bytes_left_in_row = cgutils.alloca_once_value(builder, builder.sub(row_bytes, offset_in_row))

    def prefetch_next_rows(static_layout: int) -> None:
        address = builder.load(cursor)
        remaining = builder.sub(builder.load(bytes_left_in_row), prefetch_bytes)
        emit_prefetch(builder, address, MAX_BITS_BY_LAYOUT[static_layout] * TILE_N, cache_level=1)
        is_row_end = builder.icmp_signed("<=", remaining, I64(0))
        address = builder.add(address, prefetch_bytes)
        row_gap = builder.select(is_row_end, builder.sub(row_stride, row_bytes), I64(0))
        builder.store(builder.add(address, row_gap), cursor)
        remaining = builder.select(is_row_end, builder.add(remaining, row_bytes), remaining)
        builder.store(remaining, bytes_left_in_row)

    def emit_tile(
        decoder: CodeDecoder, static_rows: int, static_itemsize: int, tile: Value
    ) -> None:
        # With fast lookups or few accumulators, a single row is bound by the latency of each
        # multiply-add, so it alternates between two independent sets of accumulators.
        is_latency_bound = decoder.layout == LOOKUP_4BIT or VECTORS_PER_TILE < 4
        chain_count = 2 if static_rows == 1 and is_latency_bound else 1
        chains = [Accumulators(builder, static_rows, static_itemsize) for _ in range(chain_count)]
        octet_bytes = 4 * count_octet_steps(static_itemsize)
        block = add_offset(builder, codes, tile, 4 * TILE_N)
        with emit_loop(builder, builder.udiv(octet_count, I64(chain_count))) as iteration:
            for index, chain in enumerate(chains):
                base_octet = add_offset(builder, first_octet, iteration, chain_count)
                octet = builder.add(base_octet, I64(index))
                prefetch_next_rows(decoder.layout)
                words = add_offset(builder, activations, octet, octet_bytes)
                steps = decoder.decode_octet(builder, block, row_stride, octet)
                chain.accumulate_steps(steps, words)
        accumulators, *other_chains = chains
        for chain in other_chains:
            accumulators.add_accumulators(chain)
        if decoder.output_scale:
            accumulators.scale_columns([decoder.output_scale] * VECTORS_PER_TILE)
        tile_scales = load_scales(builder, scale_type, scales, tile, scales_prefetch_address)
        output_tile = add_offset(builder, output, tile, output_tile_stride)
        accumulators.add_to_output(output_tile, tile_scales)

    for static_itemsize in emit_switch(builder, itemsize, ITEMSIZES):
        for static_layout in emit_switch(builder, layout, list_quantized_layouts(static_itemsize)):
            decoder = CodeDecoder.from_layout(
                builder, static_layout, static_itemsize, bits, zero_point
            )
            for static_rows in emit_switch(builder, row_count, range(1, GEMV_ROWS + 1)):
                with emit_loop(builder, tile_count) as tile:
                    emit_tile(decoder, static_rows, static_itemsize, tile)
    return builder.load(cursor)


@declare_llvm_intrinsic
def compute_dot_products(
    builder: IRBuilder,
    itemsize: Value,
    feature_count: Value,
    activations: Value,
    weights: Value,
    row_stride: Value,
    prefetch_address: Value,
    output: Value,
) -> None:
    """Computes `output[LANES] = weights[LANES, feature_count] @ activations[feature_count]`.

    It prefetches as many bytes of weights as it reads, starting at `prefetch_address`.
    """
    for static_itemsize in emit_switch(builder, itemsize, ITEMSIZES):
        # Adjacent bfloat16 elements are loaded as a pair, without widening.
        load_size = 4 if uses_bfloat16_pairs(static_itemsize) else static_itemsize
        accumulators = [cgutils.alloca_once(builder, F32_VECTOR, zfill=True) for _ in range(LANES)]
        row_bytes = builder.mul(feature_count, I64(static_itemsize))
        with emit_loop(builder, builder.udiv(row_bytes, I64(load_size * LANES))) as iteration:
            offset = builder.mul(iteration, I64(load_size * LANES))
            [x] = load_widened_vector(builder, builder.add(activations, offset), load_size, LANES)
            prefetch_start = add_offset(builder, prefetch_address, offset, LANES)
            emit_prefetch(builder, prefetch_start, load_size * LANES * LANES)
            for row, accumulator in enumerate(accumulators):
                address = add_offset(builder, builder.add(weights, offset), row, row_stride)
                [weight] = load_widened_vector(builder, address, load_size, LANES)
                previous = builder.load(accumulator)
                updated = accumulate_product(builder, static_itemsize, previous, weight, x)
                builder.store(updated, accumulator)
        partial_sums = [builder.load(accumulator) for accumulator in accumulators]
        store_vectors(builder, [_sum_vectors_horizontally(builder, partial_sums)], output)


def _sum_vectors_horizontally(builder: IRBuilder, vectors: list[Value]) -> Value:
    """Returns a vector whose lane i is the sum of the lanes of `vectors[i]`."""

    def add_adjacent_lanes(left: Value, right: Value) -> Value:
        even_lanes = shuffle_lanes(builder, left, right, range(0, 2 * LANES, 2))
        odd_lanes = shuffle_lanes(builder, left, right, range(1, 2 * LANES, 2))
        return builder.fadd(even_lanes, odd_lanes)

    while len(vectors) > 1:
        vectors = list(map(add_adjacent_lanes, vectors[::2], vectors[1::2], strict=True))
    return vectors[0]
