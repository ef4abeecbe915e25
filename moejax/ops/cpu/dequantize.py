"""Emits the vector code that decodes quantized codes, and converts stored scales to float32."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from moejax.ops.cpu.intrinsics import I8, I16, I64, emit_call, emit_prefetch
from moejax.ops.cpu.simd import (
    CPU_FEATURES,
    F32_VECTOR,
    I32_VECTOR,
    LANES,
    OCTET_K,
    TILE_N,
    VECTORS_PER_TILE,
    add_offset,
    emit_switch,
    load_unaligned_vector,
    load_widened_vector,
    make_f32_vector,
    make_i32_vector,
    shuffle_lanes,
    splat_i32,
    uses_bfloat16_pairs,
)
from moejax.quant.scheme import SUPPORTED_BITS
from moejax.quant.tensor import FLOAT4_MAGNITUDES

# Weight layouts, which determine how weights are stored and decoded.
ROW_MAJOR = 0  # unquantized [in_features, out_features]
TRANSPOSED = 1  # [out_features, in_features]
LOOKUP_4BIT = 2  # codes index a table without realignment
LOOKUP_NARROW = 3  # codes of 2 or 3 bits are extracted from the bit stream, then index a table
CONVERT_WIDE = 4  # codes of up to 7 bits are extracted from the bit stream, then converted
CONVERT_8BIT = 5  # codes are converted without realignment
MAX_BITS_BY_LAYOUT = {LOOKUP_4BIT: 4, LOOKUP_NARROW: 3, CONVERT_WIDE: 7, CONVERT_8BIT: 8}

FLOAT4_ZERO_POINT = -1  # a sentinel zero point, which means that codes are E2M1 floats
_SCALE_ITEMSIZES = {"e8m0": 1, "e4m3": 1, "float16": 2, "bfloat16": 2, "float32": 4}
SCALE_TYPES = tuple(_SCALE_ITEMSIZES)  # kernels identify a scale type by its index here
FLOAT32_SCALE_TYPE = SCALE_TYPES.index("float32")

# AVX-512 looks up floats with one permute. AVX2 looks up 32 bytes with one shuffle, and then
# converts them.
_HAS_FLOAT_LOOKUP = LANES == 16
_HAS_BYTE_LOOKUP = LANES == 8 and "+avx2" in CPU_FEATURES

_I16_VECTOR = ir.VectorType(I16, 2 * LANES)
_I8_VECTOR = ir.VectorType(I8, 4 * LANES)
_FLOAT4_VALUES = [math.copysign(value, sign) for sign in (1, -1) for value in FLOAT4_MAGNITUDES]
_INTEGER_EXPONENT = 127 + 23  # the biased exponent at which a float32's last bit has the value 1


def select_layout(bits: int, zero_point: int, itemsize: int) -> int:
    """Returns the layout for decoding `bits`-bit codes for activations of `itemsize` bytes."""
    if bits == 4 and (zero_point == FLOAT4_ZERO_POINT or _HAS_FLOAT_LOOKUP or _HAS_BYTE_LOOKUP):
        return LOOKUP_4BIT
    if bits < 4 and uses_bfloat16_pairs(itemsize):
        return LOOKUP_NARROW
    return CONVERT_8BIT if bits == 8 else CONVERT_WIDE


def list_quantized_layouts(itemsize: int) -> list[int]:
    """Returns every layout that `select_layout` can return for `itemsize`."""
    affine_layouts = {select_layout(bits, 0, itemsize) for bits in SUPPORTED_BITS}
    return sorted({LOOKUP_4BIT, *affine_layouts})


class CodeDecoder(NamedTuple):
    """Emits the decoding of codes whose bit width and zero point are known only at run time.

    Attributes:
        layout: One of the quantized layouts.
        is_paired: Whether a decoded lane holds two bfloat16 values instead of one float32.
        bits: The width of a code.
        zero_point: The code whose value is zero, or `FLOAT4_ZERO_POINT`.
        table: The vector that codes index, if the layout and the processor use one.
        output_scale: If set, the factor by which decoded values must still be multiplied.
    """

    layout: int
    is_paired: bool
    bits: Value
    zero_point: Value
    table: Value | None = None
    output_scale: Value | None = None

    @classmethod
    def from_layout(
        cls, builder: IRBuilder, layout: int, itemsize: int, bits: Value, zero_point: Value
    ) -> CodeDecoder:
        """Returns a decoder, and emits the construction of its table."""
        is_paired = uses_bfloat16_pairs(itemsize)
        if _HAS_BYTE_LOOKUP and layout == LOOKUP_4BIT:
            table, output_scale = _build_byte_table(builder, zero_point)
            return cls(layout, is_paired, bits, zero_point, table, output_scale)
        if _HAS_FLOAT_LOOKUP and layout in (LOOKUP_4BIT, LOOKUP_NARROW):
            table = _build_float_table(builder, bits, zero_point, is_paired)
            return cls(layout, is_paired, bits, zero_point, table)
        return cls(layout, is_paired, I64(8) if layout == CONVERT_8BIT else bits, zero_point)

    def decode_octet(
        self, builder: IRBuilder, block: Value, row_stride: Value, octet: Value
    ) -> Iterator[list[Value]]:
        """Yields the weight vectors of one tile, for each step of an octet.

        Args:
            builder: Where the code is emitted.
            block: Address of the tile's first word in a block of 32 input features.
            row_stride: Bytes between consecutive words of one column.
            octet: Index of the octet within the block.
        """
        if self.layout == LOOKUP_4BIT:
            words = load_widened_vector(
                builder, add_offset(builder, block, octet, row_stride), 4, TILE_N
            )
            if self.output_scale:
                yield from self._decode_via_byte_table(builder, words)
                return
            step_count = OCTET_K // 2 if self.is_paired else OCTET_K
            shifts = [make_i32_vector(4 * step) for step in range(step_count)]
        else:
            bit_offset = builder.mul(octet, builder.mul(self.bits, I64(OCTET_K)))
            first_half = self._load_four_codes(builder, block, row_stride, bit_offset)
            bit_offset = add_offset(builder, bit_offset, 4, self.bits)
            second_half = self._load_four_codes(builder, block, row_stride, bit_offset)
            if self.layout != LOOKUP_NARROW:
                yield from self._convert_codes(builder, first_half, second_half)
                return
            shifts = [splat_i32(builder, builder.mul(self.bits, I64(step))) for step in range(4)]
            words = [
                _pack_halves(builder, first, second, use_high_halves=False)
                for first, second in zip(first_half, second_half, strict=True)
            ]
        for shift in shifts:
            yield [
                self._decode_via_float_table(builder, builder.lshr(word, shift)) for word in words
            ]

    def apply_output_scale(self, builder: IRBuilder, vectors: list[Value]) -> list[Value]:
        if not self.output_scale:
            return vectors
        return [builder.fmul(vector, self.output_scale) for vector in vectors]

    def _decode_via_byte_table(
        self, builder: IRBuilder, words: list[Value]
    ) -> Iterator[list[Value]]:
        """Decodes 4-bit codes with AVX2's byte shuffle.

        Each signed byte is then moved to the top of its lane, which takes one instruction.
        `output_scale` compensates for that factor of 2 ** 24.
        """

        def look_up_nibbles(word: Value, nibble_index: int) -> Value:
            shifted = builder.lshr(word, make_i32_vector(4 * nibble_index))
            codes = builder.bitcast(builder.and_(shifted, make_i32_vector(0x0F0F0F0F)), _I8_VECTOR)
            return emit_call(builder, "llvm.x86.avx2.pshuf.b", _I8_VECTOR, self.table, codes)

        def convert_byte(values: Value, byte_index: int) -> Value:
            zero_lane = 4 * LANES  # the first element of the second operand
            lanes = [i - 3 + byte_index if i % 4 == 3 else zero_lane for i in range(4 * LANES)]
            shifted = shuffle_lanes(builder, values, _I8_VECTOR(None), lanes)
            return builder.sitofp(builder.bitcast(shifted, I32_VECTOR), F32_VECTOR)

        by_nibble = [[look_up_nibbles(word, index) for word in words] for index in (0, 1)]
        for byte_index, vectors in itertools.product(range(4), by_nibble):
            yield [convert_byte(values, byte_index) for values in vectors]

    def _load_four_codes(
        self, builder: IRBuilder, block: Value, row_stride: Value, bit_offset: Value
    ) -> list[Value]:
        """Loads 32 bits of each column from `bit_offset` on, without reading past the block."""
        row = builder.lshr(bit_offset, I64(5))
        has_next_row = builder.icmp_unsigned("<", builder.add(row, I64(1)), self.bits)
        next_row = builder.add(row, builder.zext(has_next_row, I64))
        low_words, high_words = (
            load_widened_vector(builder, add_offset(builder, block, index, row_stride), 4, TILE_N)
            for index in (row, next_row)
        )
        shift = splat_i32(builder, builder.and_(bit_offset, I64(31)))
        return [
            emit_call(builder, f"llvm.fshr.v{LANES}i32", I32_VECTOR, high, low, shift)
            for low, high in zip(low_words, high_words, strict=True)
        ]

    def _convert_codes(
        self, builder: IRBuilder, first_half: list[Value], second_half: list[Value]
    ) -> Iterator[list[Value]]:
        """Yields the steps of an octet, given the results of `_load_four_codes` for its halves."""
        if self.is_paired:  # bfloat16 represents every 8-bit integer exactly
            for index in range(4):
                yield [
                    _pack_halves(
                        builder,
                        self._convert_code(builder, first, index),
                        self._convert_code(builder, second, index),
                    )
                    for first, second in zip(first_half, second_half, strict=True)
                ]
        else:
            for half, index in itertools.product((first_half, second_half), range(4)):
                yield [self._convert_code(builder, codes, index) for codes in half]

    def _convert_code(self, builder: IRBuilder, codes: Value, index: int) -> Value:
        """Returns the float32 bits of `code - zero_point`, for code `index` of each lane.

        The code becomes the mantissa of a float whose exponent matches the code's bit position.
        """
        bit_position = builder.mul(self.bits, I64(index % 2))
        mask = builder.shl(builder.sub(builder.shl(I64(1), self.bits), I64(1)), bit_position)
        exponent = builder.shl(builder.sub(I64(_INTEGER_EXPONENT), bit_position), I64(23))
        codes = builder.lshr(codes, splat_i32(builder, builder.mul(self.bits, I64(index // 2 * 2))))
        mantissa = builder.and_(codes, splat_i32(builder, mask))
        code_bits = builder.or_(mantissa, splat_i32(builder, exponent))
        zero_mantissa = builder.shl(self.zero_point, bit_position)
        zero_bits = splat_i32(builder, builder.or_(zero_mantissa, exponent))
        difference = builder.fsub(
            builder.bitcast(code_bits, F32_VECTOR), builder.bitcast(zero_bits, F32_VECTOR)
        )
        return builder.bitcast(difference, I32_VECTOR)

    def _decode_via_float_table(self, builder: IRBuilder, codes: Value) -> Value:
        """Decodes the codes in the lowest bits of each lane, or of each half of a lane."""
        if self.table is None:
            return _decode_float4(builder, codes)
        if not self.is_paired:
            name = "llvm.x86.avx512.permvar.si.512"
            return emit_call(builder, name, I32_VECTOR, self.table, codes)
        name = "llvm.x86.avx512.permvar.hi.512"
        indices = builder.bitcast(codes, _I16_VECTOR)
        pairs = emit_call(builder, name, _I16_VECTOR, self.table, indices)
        return builder.bitcast(pairs, I32_VECTOR)


def _pack_halves(
    builder: IRBuilder, first: Value, second: Value, *, use_high_halves: bool = True
) -> Value:
    """Combines the high or the low 16 bits of each lane of `first` and `second` into one lane."""
    start = 1 if use_high_halves else 0
    lanes = [i + offset for i in range(start, 2 * LANES, 2) for offset in (0, 2 * LANES)]
    first = builder.bitcast(first, _I16_VECTOR)
    second = builder.bitcast(second, _I16_VECTOR)
    return builder.bitcast(shuffle_lanes(builder, first, second, lanes), I32_VECTOR)


def _build_float_table(
    builder: IRBuilder, bits: Value, zero_point: Value, is_paired: bool
) -> Value:
    """Returns the value of each code, repeated to fill the vector that a permute indexes."""
    mask = builder.sub(builder.shl(I64(1), bits), I64(1))
    is_float4 = builder.icmp_signed("==", zero_point, I64(FLOAT4_ZERO_POINT))

    def compute_values(codes: range) -> Value:
        masked_codes = builder.and_(I32_VECTOR(list(codes)), splat_i32(builder, mask))
        levels = builder.sub(masked_codes, splat_i32(builder, zero_point))
        float4_values = F32_VECTOR([_FLOAT4_VALUES[code % 16] for code in codes])
        values = builder.select(is_float4, float4_values, builder.sitofp(levels, F32_VECTOR))
        return builder.bitcast(values, I32_VECTOR)

    if not is_paired:
        return compute_values(range(16))
    pairs = _pack_halves(builder, compute_values(range(0, 32, 2)), compute_values(range(1, 32, 2)))
    return builder.bitcast(pairs, _I16_VECTOR)


def _build_byte_table(builder: IRBuilder, zero_point: Value) -> tuple[Value, Value]:
    """Returns each code's value as an int8, in both halves of a vector, and the output scale.

    E2M1 values are doubled to make them integers.
    """
    codes = [*range(16)] * 2
    is_float4 = builder.icmp_signed("==", zero_point, I64(FLOAT4_ZERO_POINT))
    zero_point_word = builder.mul(zero_point, I64(0x01010101))
    zero_points = builder.bitcast(splat_i32(builder, zero_point_word), _I8_VECTOR)
    float4_table = _I8_VECTOR([int(2 * _FLOAT4_VALUES[code]) for code in codes])
    output_scale = builder.select(is_float4, make_f32_vector(2.0**-25), make_f32_vector(2.0**-24))
    affine_table = builder.sub(_I8_VECTOR(codes), zero_points)
    return builder.select(is_float4, float4_table, affine_table), output_scale


def _decode_float4(builder: IRBuilder, codes: Value) -> Value:
    """Returns the float32 bits of the E2M1 code in the lowest 4 bits of each lane."""
    sign = builder.and_(builder.shl(codes, make_i32_vector(28)), make_i32_vector(1 << 31))
    magnitude = builder.and_(codes, make_i32_vector(7))
    subnormal = builder.mul(magnitude, make_i32_vector(0x3F000000))
    normal = builder.shl(builder.add(magnitude, make_i32_vector(252)), make_i32_vector(22))
    is_subnormal = builder.icmp_unsigned("<", magnitude, make_i32_vector(2))
    return builder.or_(builder.select(is_subnormal, subnormal, normal), sign)


def load_scales(
    builder: IRBuilder,
    scale_type: Value,
    row_address: Value,
    tile: Value,
    prefetch_address: Value | None = None,
) -> list[Value]:
    """Loads one tile of a row of scales or biases, as float32 bits.

    Args:
        builder: Where the code is emitted.
        scale_type: An index into `SCALE_TYPES`.
        row_address: Address of the row's first element.
        tile: Index of the tile within the row.
        prefetch_address: Address of a later row, whose same tile is prefetched.
    """
    outputs = [cgutils.alloca_once(builder, I32_VECTOR) for _ in range(VECTORS_PER_TILE)]
    for type_index in emit_switch(builder, scale_type, range(len(SCALE_TYPES))):
        type_name = SCALE_TYPES[type_index]
        itemsize = _SCALE_ITEMSIZES[type_name]
        tile_bytes = itemsize * TILE_N
        tile_address = add_offset(builder, row_address, tile, tile_bytes)
        if prefetch_address:
            later_tile = add_offset(builder, prefetch_address, tile, tile_bytes)
            emit_prefetch(builder, later_tile, tile_bytes)
        for index, output in enumerate(outputs):
            address = add_offset(builder, tile_address, index, itemsize * LANES)
            builder.store(_load_scale_vector(builder, type_name, address), output)
    return [builder.load(output) for output in outputs]


def _load_scale_vector(builder: IRBuilder, type_name: str, address: Value) -> Value:
    itemsize = _SCALE_ITEMSIZES[type_name]
    if type_name in ("bfloat16", "float32"):
        return load_widened_vector(builder, address, itemsize, LANES)[0]
    if type_name == "float16" and "+f16c" in CPU_FEATURES:
        values = load_unaligned_vector(builder, address, ir.VectorType(ir.HalfType(), LANES))
        return builder.bitcast(builder.fpext(values, F32_VECTOR), I32_VECTOR)
    stored_type = ir.VectorType(I8 if itemsize == 1 else I16, LANES)
    bits = builder.zext(load_unaligned_vector(builder, address, stored_type), I32_VECTOR)
    if type_name == "e8m0":
        return builder.shl(bits, make_i32_vector(23))
    if type_name == "e4m3":
        return _decode_minifloat(builder, bits, exponent_bits=4, mantissa_bits=3)
    return _decode_minifloat(builder, bits, exponent_bits=5, mantissa_bits=10)


def _decode_minifloat(
    builder: IRBuilder, bits: Value, *, exponent_bits: int, mantissa_bits: int
) -> Value:
    """Converts a narrow float in the lowest bits of each lane to float32 bits.

    Subnormals are converted as integers, because XLA's threads flush float32 subnormals to zero.
    """
    sign_position = exponent_bits + mantissa_bits
    exponent_bias = (1 << (exponent_bits - 1)) - 1
    magnitude = builder.and_(bits, make_i32_vector((1 << sign_position) - 1))
    aligned = builder.shl(magnitude, make_i32_vector(23 - mantissa_bits))
    normal = builder.add(aligned, make_i32_vector((127 - exponent_bias) << 23))
    min_subnormal = make_f32_vector(2.0 ** (1 - exponent_bias - mantissa_bits))
    subnormal = builder.fmul(builder.sitofp(magnitude, F32_VECTOR), min_subnormal)
    subnormal = builder.bitcast(subnormal, I32_VECTOR)
    is_subnormal = builder.icmp_unsigned("<", magnitude, make_i32_vector(1 << mantissa_bits))
    sign = builder.shl(builder.lshr(bits, make_i32_vector(sign_position)), make_i32_vector(31))
    return builder.or_(builder.select(is_subnormal, subnormal, normal), sign)
