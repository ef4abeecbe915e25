"""The target processor's vector width, and helpers that emit vector code as LLVM IR."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils
from numba.core.registry import cpu_target

from moejax.ops.cpu.intrinsics import I16, I32, I64, emit_call, to_pointer
from moejax.quant.scheme import CODES_PER_BLOCK, NIBBLES_PER_WORD

# The features that numba compiles for: the host's, unless NUMBA_CPU_FEATURES overrides them.
CPU_FEATURES = frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
HAS_BFLOAT16_DOT = "+avx512bf16" in CPU_FEATURES
LANES = 16 if "+avx512f" in CPU_FEATURES else 8  # 32-bit elements in a vector
I32_VECTOR = ir.VectorType(I32, LANES)
F32_VECTOR = ir.VectorType(ir.FloatType(), LANES)
ITEMSIZES = (2, 4)  # of bfloat16 and float32

# A matmul multiplies rows of K input features by weights with N output features (columns).
VECTORS_PER_TILE = 4 if LANES == 16 else 2
TILE_N = LANES * VECTORS_PER_TILE  # columns in a tile, which a microkernel computes together
BLOCK_K = CODES_PER_BLOCK  # input features in a block
OCTET_K = NIBBLES_PER_WORD  # input features in an octet, which is a quarter of a block


def uses_bfloat16_pairs(itemsize: int) -> bool:
    """Returns whether operands of `itemsize` bytes are multiplied two to a 32-bit lane."""
    return itemsize == 2 and HAS_BFLOAT16_DOT


def make_i32_vector(value: int) -> Value:
    return I32_VECTOR([value] * LANES)


def make_f32_vector(value: float) -> Value:
    return F32_VECTOR([float(value)] * LANES)


def load_unaligned_vector(
    builder: IRBuilder, address: Value, value_type: ir.Type, offset: int = 0
) -> Value:
    return builder.load(to_pointer(builder, address, value_type, offset), align=1)


def load_widened_vector(
    builder: IRBuilder, address: Value, itemsize: int, count: int
) -> list[Value]:
    """Loads `count` consecutive bfloat16 or 32-bit elements as int32 vectors of float32 bits."""
    offsets = range(0, count * itemsize, LANES * itemsize)
    if itemsize == 4:
        return [load_unaligned_vector(builder, address, I32_VECTOR, offset) for offset in offsets]
    i16_vector = ir.VectorType(I16, LANES)
    vectors = [load_unaligned_vector(builder, address, i16_vector, offset) for offset in offsets]
    return [
        builder.shl(builder.zext(vector, I32_VECTOR), make_i32_vector(16)) for vector in vectors
    ]


def round_vector_to_itemsize(builder: IRBuilder, vector: Value, itemsize: int) -> Value:
    """Rounds a float32 vector to bfloat16, with ties to even, if `itemsize` is 2."""
    if itemsize == 4:
        return vector
    bits = builder.bitcast(vector, I32_VECTOR)
    is_odd = builder.and_(builder.lshr(bits, make_i32_vector(16)), make_i32_vector(1))
    rounding_bias = builder.add(make_i32_vector(0x7FFF), is_odd)
    rounded = builder.lshr(builder.add(bits, rounding_bias), make_i32_vector(16))
    return builder.trunc(rounded, ir.VectorType(I16, LANES))


def store_vectors(
    builder: IRBuilder, vectors: Sequence[Value], address: Value, offset: int = 0
) -> None:
    """Stores `vectors` one full vector apart, starting `offset` bytes after `address`."""
    for index, vector in enumerate(vectors):
        pointer = to_pointer(builder, address, vector.type, offset + 4 * LANES * index)
        builder.store(vector, pointer, align=1)


def add_offset(builder: IRBuilder, base: Value, index: Value | int, stride: Value | int) -> Value:
    """Returns `base + index * stride`."""
    return builder.add(base, builder.mul(_to_i64(index), _to_i64(stride)))


def shuffle_lanes(builder: IRBuilder, left: Value, right: Value, lanes: Sequence[int]) -> Value:
    """Returns the elements at the indices `lanes` of the concatenation of `left` and `right`."""
    return builder.shuffle_vector(left, right, ir.VectorType(I32, len(lanes))(list(lanes)))


def reduce_lanes(
    builder: IRBuilder, vector: Value, combine: Callable[[Value, Value], Value]
) -> Value:
    """Reduces `vector` with `combine`, and returns the result in every lane."""
    for bit in range(LANES.bit_length() - 1):
        partner_lanes = [lane ^ (1 << bit) for lane in range(LANES)]
        vector = combine(vector, shuffle_lanes(builder, vector, vector, partner_lanes))
    return vector


def splat(builder: IRBuilder, scalar: Value) -> Value:
    """Returns a vector with `scalar` in every lane."""
    vector = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return shuffle_lanes(builder, vector, vector, [0] * LANES)


def splat_i32(builder: IRBuilder, scalar: Value) -> Value:
    """Returns an int32 vector with the int64 `scalar`, truncated, in every lane."""
    return splat(builder, builder.trunc(scalar, I32))


def fma(builder: IRBuilder, addend: Value, left: Value, right: Value) -> Value:
    """Returns `addend + left * right`. The factors may be float32 vectors or their bits."""
    left = builder.bitcast(left, F32_VECTOR)
    right = builder.bitcast(right, F32_VECTOR)
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", F32_VECTOR, left, right, addend)


def accumulate_product(
    builder: IRBuilder, itemsize: int, accumulator: Value, left: Value, right: Value
) -> Value:
    """Returns `accumulator + left * right`, where a lane holds a float32 or a bfloat16 pair."""
    if uses_bfloat16_pairs(itemsize):
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return emit_call(builder, name, F32_VECTOR, accumulator, left, right)
    return fma(builder, accumulator, left, right)


def emit_switch(builder: IRBuilder, value: Value, cases: Sequence[int]) -> Iterator[int]:
    """Emits a switch on the run-time `value`, and yields each case with `builder` in its block.

    The body of a `for` loop over this function is therefore specialized for each case.
    """
    exit_block = builder.append_basic_block()
    switch = builder.switch(value, exit_block)
    for case in cases:
        case_block = builder.append_basic_block()
        switch.add_case(I64(case), case_block)
        builder.position_at_end(case_block)
        yield case
        builder.branch(exit_block)
    builder.position_at_end(exit_block)


@contextmanager
def emit_loop(builder: IRBuilder, trip_count: Value | int) -> Iterator[Value]:
    """Emits a run-time loop around the body of the `with` statement, and yields its index."""
    with cgutils.for_range(builder, _to_i64(trip_count)) as loop:
        yield loop.index


def _to_i64(value: Value | int) -> Value:
    return I64(value) if isinstance(value, int) else value
