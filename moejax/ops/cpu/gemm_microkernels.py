"""The matmul's vector code for many rows, as LLVM IR.

Weights and activations are both converted to 32-bit *words*, and one *step* multiplies one word of
each row by `TILE_N` words of weights. A word is one float32 or, if the processor has a bfloat16 dot
product, the pair of input features (i, i + 4). The 4-bit codes of such a pair are in the two halves
of a stored word, so one shift and one permute decode both.

Rows share a *panel* of weights, `[step, TILE_N]`, which is unpacked once and stays in the L1 cache.
A *segment* is a run of steps that share a scale and a bias.
"""

from collections.abc import Iterable, Iterator, Sequence

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from moejax.ops.cpu.dequantize import (
    ROW_MAJOR,
    TRANSPOSED,
    CodeDecoder,
    list_quantized_layouts,
    load_scales,
)
from moejax.ops.cpu.intrinsics import (
    CACHE_LINE_BYTES,
    I16,
    I32,
    I64,
    declare_llvm_intrinsic,
    emit_call,
    emit_prefetch,
)
from moejax.ops.cpu.simd import (
    BLOCK_K,
    F32_VECTOR,
    I32_VECTOR,
    ITEMSIZES,
    LANES,
    OCTET_K,
    TILE_N,
    VECTORS_PER_TILE,
    accumulate_product,
    add_offset,
    emit_loop,
    emit_switch,
    fma,
    load_unaligned_vector,
    load_widened_vector,
    make_f32_vector,
    reduce_lanes,
    round_vector_to_itemsize,
    shuffle_lanes,
    splat,
    store_vectors,
    uses_bfloat16_pairs,
)

# The accumulators of this many rows, one step's weights and one activation fill the registers.
GEMM_ROWS = 6
MAX_PANEL_BLOCKS = 4
# An unpacked row of activations holds its words, followed by the sum of each segment.
SEGMENT_SUMS_OFFSET = 4 * BLOCK_K * MAX_PANEL_BLOCKS
ACTIVATION_STRIDE = SEGMENT_SUMS_OFFSET + CACHE_LINE_BYTES

_UNROLL_FACTOR = 4
_MIN_RELATIVE_SCALE = 2.0**-50
# The order of a block's input features in bfloat16 pairs: 0, 4, 1, 5, 2, 6, 3, 7, 8, 12, ...
_PAIR_ORDER = [i + offset for i in range(BLOCK_K) if i % OCTET_K < 4 for offset in (0, 4)]


class Accumulators:
    """A `[row_count, TILE_N]` tile of float32 accumulators in registers, initially zero."""

    def __init__(self, builder: IRBuilder, row_count: int, itemsize: int) -> None:
        self._builder = builder
        self._itemsize = itemsize
        self._rows = [
            [cgutils.alloca_once(builder, F32_VECTOR, zfill=True) for _ in range(VECTORS_PER_TILE)]
            for _ in range(row_count)
        ]

    def accumulate_steps(self, steps: Iterable[list[Value]], activations: Value) -> None:
        """Adds the product of each step's weights and the matching word of each unpacked row."""
        builder = self._builder
        for step, weights in enumerate(steps):
            for row, registers in enumerate(self._rows):
                offset = row * ACTIVATION_STRIDE + 4 * step
                activation = splat(
                    builder, load_unaligned_vector(builder, activations, I32, offset)
                )
                for register, weight in zip(registers, weights, strict=True):
                    updated = accumulate_product(
                        builder, self._itemsize, builder.load(register), weight, activation
                    )
                    builder.store(updated, register)

    def add_accumulators(self, other: Accumulators) -> None:
        builder = self._builder
        for registers, other_registers in zip(self._rows, other._rows, strict=True):
            for register, addend in zip(registers, other_registers, strict=True):
                builder.store(builder.fadd(builder.load(register), builder.load(addend)), register)

    def scale_columns(self, scales: Sequence[Value]) -> None:
        builder = self._builder
        for registers in self._rows:
            for register, scale in zip(registers, scales, strict=True):
                scaled = builder.fmul(builder.load(register), builder.bitcast(scale, F32_VECTOR))
                builder.store(scaled, register)

    def add_to_output(self, output: Value, scales: Sequence[Value]) -> None:
        """Emits `output[row_count, TILE_N] += accumulators * scales[TILE_N]`."""
        builder = self._builder
        for row, registers in enumerate(self._rows):
            for index, (register, scale) in enumerate(zip(registers, scales, strict=True)):
                offset = 4 * (row * TILE_N + index * LANES)
                previous = load_unaligned_vector(builder, output, F32_VECTOR, offset)
                updated = fma(builder, previous, builder.load(register), scale)
                store_vectors(builder, [updated], output, offset)


@declare_llvm_intrinsic
def multiply_panel(
    builder: IRBuilder,
    row_count: Value,
    itemsize: Value,
    segment_count: Value,
    steps_per_segment: Value,
    activations: Value,
    panel: Value,
    scale_ratios: Value,
    scales: Value,
    output: Value,
) -> None:
    """Computes `output[row_count, TILE_N] += (activations @ panel) * scales[TILE_N]`.

    If there are several segments, the accumulators are multiplied by one row of `scale_ratios`
    after each segment. See `compute_scale_ratios`.
    """
    iteration_count = builder.udiv(steps_per_segment, I64(_UNROLL_FACTOR))
    for static_rows in emit_switch(builder, row_count, range(1, GEMM_ROWS + 1)):
        for static_itemsize in emit_switch(builder, itemsize, ITEMSIZES):
            accumulators = Accumulators(builder, static_rows, static_itemsize)
            emit_prefetch(builder, output, 4 * TILE_N * static_rows, cache_level=1)
            with emit_loop(builder, segment_count) as segment:
                with emit_loop(builder, iteration_count) as iteration:
                    index = add_offset(builder, iteration, segment, iteration_count)
                    weights = add_offset(builder, panel, index, 4 * TILE_N * _UNROLL_FACTOR)
                    steps = (
                        _load_tile_row(builder, weights, step) for step in range(_UNROLL_FACTOR)
                    )
                    words = add_offset(builder, activations, index, 4 * _UNROLL_FACTOR)
                    accumulators.accumulate_steps(steps, words)
                with builder.if_then(builder.icmp_signed(">", segment_count, I64(1))):
                    accumulators.scale_columns(_load_tile_row(builder, scale_ratios, segment))
            accumulators.add_to_output(output, load_widened_vector(builder, scales, 4, TILE_N))


@declare_llvm_intrinsic
def compute_scale_ratios(
    builder: IRBuilder, segment_count: Value, scales: Value, max_scales: Value
) -> None:
    """Replaces each row of `scales[segment_count, TILE_N]` by its ratio to the next row.

    The last row becomes its ratio to the column's largest magnitude, which is written to
    `max_scales[TILE_N]`. An accumulator can then stay in its register through all segments, as in
    Horner's rule. A scale that is negligible beside the largest is clamped, so no ratio overflows.
    """

    def compute_absolute_value(vector: Value) -> Value:
        return emit_call(builder, f"llvm.fabs.v{LANES}f32", F32_VECTOR, vector)

    def clamp_magnitude(vector: Value, minimum: Value) -> Value:
        return builder.select(
            builder.fcmp_ordered(">", compute_absolute_value(vector), minimum), vector, minimum
        )

    for index in range(VECTORS_PER_TILE):
        first_row = builder.add(scales, I64(4 * LANES * index))
        max_scale = cgutils.alloca_once(builder, F32_VECTOR, zfill=True)
        with emit_loop(builder, segment_count) as segment:
            address = add_offset(builder, first_row, segment, 4 * TILE_N)
            scale = load_unaligned_vector(builder, address, F32_VECTOR)
            builder.store(
                clamp_magnitude(compute_absolute_value(scale), builder.load(max_scale)), max_scale
            )
        store_vectors(builder, [builder.load(max_scale)], max_scales, 4 * LANES * index)

        next_relative_scale = cgutils.alloca_once_value(builder, make_f32_vector(1))
        with emit_loop(builder, segment_count) as reverse_index:
            segment = builder.sub(builder.sub(segment_count, I64(1)), reverse_index)
            address = add_offset(builder, first_row, segment, 4 * TILE_N)
            scale = load_unaligned_vector(builder, address, F32_VECTOR)
            relative_scale = clamp_magnitude(
                builder.fdiv(scale, builder.load(max_scale)), make_f32_vector(_MIN_RELATIVE_SCALE)
            )
            ratio = builder.fdiv(relative_scale, builder.load(next_relative_scale))
            store_vectors(builder, [ratio], address)
            builder.store(relative_scale, next_relative_scale)


@declare_llvm_intrinsic
def add_biases(
    builder: IRBuilder,
    scale_type: Value,
    row_count: Value,
    tile_count: Value,
    segment_sums: Value,
    biases: Value,
    output: Value,
) -> None:
    """Computes `output[tile, row, TILE_N] += segment_sums[row] * biases[tile, TILE_N]`."""
    with emit_loop(builder, tile_count) as tile:
        bias_vectors = load_scales(builder, scale_type, biases, tile)
        with emit_loop(builder, row_count) as row:
            sum_address = add_offset(builder, segment_sums, row, ACTIVATION_STRIDE)
            segment_sum = splat(builder, load_unaligned_vector(builder, sum_address, I32))
            output_row = add_offset(builder, row, tile, row_count)
            address = add_offset(builder, output, output_row, 4 * TILE_N)
            updated = []
            for index, bias in enumerate(bias_vectors):
                previous = load_unaligned_vector(builder, address, F32_VECTOR, 4 * LANES * index)
                updated.append(fma(builder, previous, segment_sum, bias))
            store_vectors(builder, updated, address)


@declare_llvm_intrinsic
def unpack_activations(
    builder: IRBuilder, itemsize: Value, block_count: Value, source: Value, destination: Value
) -> None:
    """Converts `block_count` blocks of one row to words, and prefetches the next `block_count`."""
    for static_itemsize in emit_switch(builder, itemsize, ITEMSIZES):
        block_bytes = static_itemsize * BLOCK_K
        unpacked_bytes = 4 * count_octet_steps(static_itemsize) * BLOCK_K // OCTET_K
        with emit_loop(builder, block_count) as block:
            address = add_offset(builder, source, block, block_bytes)
            prefetch_address = add_offset(builder, address, block_count, block_bytes)
            emit_prefetch(builder, prefetch_address, block_bytes)
            output = add_offset(builder, destination, block, unpacked_bytes)
            store_vectors(builder, _load_block_words(builder, address, static_itemsize), output)


@declare_llvm_intrinsic
def sum_activations(
    builder: IRBuilder, itemsize: Value, count: Value, source: Value, destination: Value
) -> None:
    """Stores the float32 sum of `count` activations. `count` is a multiple of `LANES`."""
    accumulator = cgutils.alloca_once(builder, F32_VECTOR, zfill=True)
    for static_itemsize in emit_switch(builder, itemsize, ITEMSIZES):
        with emit_loop(builder, builder.udiv(count, I64(LANES))) as index:
            address = add_offset(builder, source, index, static_itemsize * LANES)
            [vector] = load_widened_vector(builder, address, static_itemsize, LANES)
            updated = builder.fadd(builder.load(accumulator), builder.bitcast(vector, F32_VECTOR))
            builder.store(updated, accumulator)
    total = reduce_lanes(builder, builder.load(accumulator), builder.fadd)
    store_vectors(builder, [builder.extract_element(total, I32(0))], destination)


@declare_llvm_intrinsic
def unpack_weights(
    builder: IRBuilder,
    layout: Value,
    itemsize: Value,
    bits: Value,
    zero_point: Value,
    source: Value,
    row_stride: Value,
    panel: Value,
) -> None:
    """Unpacks one block of one tile into `panel`, for activations of `itemsize` bytes."""
    for static_itemsize in emit_switch(builder, itemsize, ITEMSIZES):
        layouts = [ROW_MAJOR, TRANSPOSED, *list_quantized_layouts(static_itemsize)]
        octet_bytes = 4 * TILE_N * count_octet_steps(static_itemsize)
        for static_layout in emit_switch(builder, layout, layouts):
            if static_layout == TRANSPOSED:
                _unpack_transposed_weights(builder, source, row_stride, panel, static_itemsize)
                continue
            decoder = None
            if static_layout != ROW_MAJOR:
                decoder = CodeDecoder.from_layout(
                    builder, static_layout, static_itemsize, bits, zero_point
                )
            with emit_loop(builder, BLOCK_K // OCTET_K) as octet:
                if decoder:
                    steps = decoder.decode_octet(builder, source, row_stride, octet)
                else:
                    octet_stride = builder.mul(row_stride, I64(OCTET_K))
                    address = add_offset(builder, source, octet, octet_stride)
                    steps = load_unquantized_steps(builder, address, row_stride, static_itemsize)
                output = add_offset(builder, panel, octet, octet_bytes)
                for step, vectors in enumerate(steps):
                    weights = decoder.apply_output_scale(builder, vectors) if decoder else vectors
                    store_vectors(builder, weights, output, 4 * TILE_N * step)


@declare_llvm_intrinsic
def unpack_scales(
    builder: IRBuilder,
    scale_type: Value,
    source: Value,
    prefetch_address: Value,
    destination: Value,
) -> None:
    """Converts `TILE_N` stored scales or biases to float32."""
    scales = load_scales(builder, scale_type, source, I64(0), prefetch_address)
    store_vectors(builder, scales, destination)


@declare_llvm_intrinsic
def dequantize_panel(
    builder: IRBuilder,
    itemsize: Value,
    row_count: Value,
    panel: Value,
    scales: Value,
    biases: Value,
    output: Value,
    output_stride: Value,
) -> None:
    """Computes `output[row_count, TILE_N] = panel * scales[TILE_N] + biases[TILE_N]`.

    The inputs are float32, and the output is rounded to `itemsize` bytes.
    """
    scale_vectors = load_widened_vector(builder, scales, 4, TILE_N)
    bias_vectors = load_widened_vector(builder, biases, 4, TILE_N)
    for static_itemsize in emit_switch(builder, itemsize, ITEMSIZES):
        with emit_loop(builder, row_count) as row:
            for index, values in enumerate(_load_tile_row(builder, panel, row)):
                bias = builder.bitcast(bias_vectors[index], F32_VECTOR)
                weights = fma(builder, bias, values, scale_vectors[index])
                weights = round_vector_to_itemsize(builder, weights, static_itemsize)
                address = add_offset(builder, output, row, output_stride)
                store_vectors(builder, [weights], address, static_itemsize * LANES * index)


def count_octet_steps(itemsize: int) -> int:
    return OCTET_K // 2 if uses_bfloat16_pairs(itemsize) else OCTET_K


def load_unquantized_steps(
    builder: IRBuilder, source: Value, row_stride: Value, itemsize: int, row_count: int = OCTET_K
) -> Iterator[list[Value]]:
    """Yields the weight vectors of one tile, for each step of `row_count` rows of weights.

    The two rows of a bfloat16 pair are `row_count // 2` apart.
    """
    rows = [add_offset(builder, source, row, row_stride) for row in range(row_count)]
    if not uses_bfloat16_pairs(itemsize):
        for row_address in rows:
            yield load_widened_vector(builder, row_address, itemsize, TILE_N)
        return
    i16_vector = ir.VectorType(I16, 2 * LANES)
    for low_row, high_row in zip(rows[: row_count // 2], rows[row_count // 2 :], strict=True):
        vectors = []
        for offset in range(0, 2 * TILE_N, 4 * LANES):
            low = load_unaligned_vector(builder, low_row, i16_vector, offset)
            high = load_unaligned_vector(builder, high_row, i16_vector, offset)
            for mask in _build_interleave_masks(2 * LANES):
                vectors.append(builder.bitcast(shuffle_lanes(builder, low, high, mask), I32_VECTOR))
        yield vectors


def _load_tile_row(builder: IRBuilder, address: Value, row: Value | int) -> list[Value]:
    """Loads one row of a `[row_count, TILE_N]` array of words."""
    return load_widened_vector(builder, add_offset(builder, address, row, 4 * TILE_N), 4, TILE_N)


def _load_block_words(builder: IRBuilder, address: Value, itemsize: int) -> list[Value]:
    """Loads one block of consecutive input features as words."""
    if not uses_bfloat16_pairs(itemsize):
        return load_widened_vector(builder, address, itemsize, BLOCK_K)
    block = load_unaligned_vector(builder, address, ir.VectorType(I16, BLOCK_K))
    return [builder.bitcast(shuffle_lanes(builder, block, block, _PAIR_ORDER), I32_VECTOR)]


def _build_interleave_masks(lane_count: int) -> list[list[int]]:
    """Returns the shuffle masks that interleave the low halves of two vectors, and the high."""
    interleaved = [i + offset for i in range(lane_count) for offset in (0, lane_count)]
    return [interleaved[:lane_count], interleaved[lane_count:]]


def _transpose_vectors(builder: IRBuilder, vectors: Sequence[Value]) -> Sequence[Value]:
    """Transposes a `[LANES, LANES]` matrix with log2(LANES) perfect shuffles."""
    half = LANES // 2
    for _ in range(LANES.bit_length() - 1):
        vectors = [
            shuffle_lanes(builder, vectors[i], vectors[i + half], mask)
            for i in range(half)
            for mask in _build_interleave_masks(LANES)
        ]
    return vectors


def _unpack_transposed_weights(
    builder: IRBuilder, source: Value, row_stride: Value, panel: Value, itemsize: int
) -> None:
    with emit_loop(builder, VECTORS_PER_TILE) as index:
        first_row = add_offset(builder, source, builder.mul(index, I64(LANES)), row_stride)
        output = add_offset(builder, panel, index, 4 * LANES)
        rows = [
            _load_block_words(builder, add_offset(builder, first_row, row, row_stride), itemsize)
            for row in range(LANES)
        ]
        for square_index, square in enumerate(zip(*rows, strict=True)):
            transposed = _transpose_vectors(builder, square)
            for step, vector in enumerate(transposed, start=square_index * LANES):
                store_vectors(builder, [vector], output, 4 * TILE_N * step)
