"""The online softmax update of one row, and the softmax gradient, as LLVM IR."""

import math

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from moejax.ops.cpu.intrinsics import I32, I64, declare_llvm_intrinsic
from moejax.ops.cpu.simd import (
    F32_VECTOR,
    I32_VECTOR,
    ITEMSIZES,
    LANES,
    add_offset,
    emit_loop,
    emit_switch,
    fma,
    load_unaligned_vector,
    load_widened_vector,
    make_f32_vector,
    make_i32_vector,
    reduce_lanes,
    round_vector_to_itemsize,
    splat,
    splat_i32,
    store_vectors,
)

# The float32 fields of one row's state in `update_online_softmax`.
STATE_LENGTH = 4
RUNNING_MAX, RUNNING_SUM, RESCALE, SCORE_SCALE = range(STATE_LENGTH)
# The float32 fields of one row's state in `compute_softmax_grad`.
GRAD_STATE_LENGTH = 3
INVERSE_SUM, MEAN_D_PROBS, GRAD_SCORE_SCALE = range(GRAD_STATE_LENGTH)

_ROUNDING_BIAS = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits
_LN2_HIGH = 0.693359375  # has few enough bits that its integer multiples are exact
_MIN_EXP_INPUT = -87  # the result is still a normal float32
_TAYLOR_DEGREE = 7


@declare_llvm_intrinsic
def update_online_softmax(
    builder: IRBuilder,
    itemsize: Value,
    scores: Value,
    count: Value,
    mask_start: Value,
    mask_stop: Value,
    state: Value,
    weights: Value,
) -> None:
    """Converts one row's block of scores to unnormalized probabilities.

    Args:
        builder: Where the code is emitted.
        itemsize: Element size of `weights`.
        scores: Address of the unscaled float32 scores.
        count: Number of scores. Reads and writes are rounded up to whole vectors.
        mask_start: Index of the first key that the query attends to.
        mask_stop: One past the index of the last such key.
        state: Address of the row's state. `RUNNING_MAX` and `RUNNING_SUM` are updated, and
            `RESCALE` is set to `exp(old_max - new_max)`.
        weights: Receives `exp(score - new_max)`, or zero for a masked key.
    """
    old_max, old_sum, _, scale = _load_softmax_state(builder, state, STATE_LENGTH)
    vector_count = _count_vectors(builder, count)
    mask_start = splat_i32(builder, mask_start)
    mask_stop = splat_i32(builder, mask_stop)
    zero = make_f32_vector(0)

    def load_mask_and_scores(index: Value) -> tuple[Value, Value]:
        first_key = splat_i32(builder, builder.mul(index, I64(LANES)))
        keys = builder.add(first_key, I32_VECTOR(list(range(LANES))))
        mask = builder.and_(
            builder.icmp_signed(">=", keys, mask_start), builder.icmp_signed("<", keys, mask_stop)
        )
        address = add_offset(builder, scores, index, 4 * LANES)
        return mask, builder.fmul(load_unaligned_vector(builder, address, F32_VECTOR), scale)

    def compute_maximum(left: Value, right: Value) -> Value:
        return builder.select(builder.fcmp_ordered(">", left, right), left, right)

    accumulator = cgutils.alloca_once_value(builder, old_max)
    with emit_loop(builder, vector_count) as index:
        mask, score = load_mask_and_scores(index)
        masked_score = builder.select(mask, score, old_max)
        builder.store(compute_maximum(masked_score, builder.load(accumulator)), accumulator)
    new_max = reduce_lanes(builder, builder.load(accumulator), compute_maximum)

    builder.store(zero, accumulator)
    for static_itemsize in emit_switch(builder, itemsize, ITEMSIZES):
        with emit_loop(builder, vector_count) as index:
            mask, score = load_mask_and_scores(index)
            weight = builder.select(mask, _emit_exp(builder, builder.fsub(score, new_max)), zero)
            builder.store(builder.fadd(builder.load(accumulator), weight), accumulator)
            rounded = round_vector_to_itemsize(builder, weight, static_itemsize)
            address = add_offset(builder, weights, index, static_itemsize * LANES)
            store_vectors(builder, [rounded], address)
    rescale = _emit_exp(builder, builder.fsub(old_max, new_max))
    block_sum = reduce_lanes(builder, builder.load(accumulator), builder.fadd)
    new_sum = fma(builder, block_sum, old_sum, rescale)
    for field, value in ((RUNNING_MAX, new_max), (RUNNING_SUM, new_sum), (RESCALE, rescale)):
        store_vectors(builder, [builder.extract_element(value, I32(0))], state, 4 * field)


@declare_llvm_intrinsic
def compute_softmax_grad(
    builder: IRBuilder,
    itemsize: Value,
    weights: Value,
    d_probs: Value,
    count: Value,
    state: Value,
    probs: Value,
    d_scores: Value,
) -> None:
    """Computes the probabilities and the score gradients of one row's block of keys.

    Args:
        builder: Where the code is emitted.
        itemsize: Element size of `weights`, `probs` and `d_scores`.
        weights: Address of the unnormalized probabilities.
        d_probs: Address of the float32 gradients of the probabilities.
        count: Number of keys. Reads and writes are rounded up to whole vectors.
        state: Address of the row's `INVERSE_SUM`, `MEAN_D_PROBS` and `GRAD_SCORE_SCALE`.
        probs: Receives the normalized probabilities.
        d_scores: Receives the gradients of the unscaled scores.
    """
    inverse_sum, mean_d_probs, scale = _load_softmax_state(builder, state, GRAD_STATE_LENGTH)
    for static_itemsize in emit_switch(builder, itemsize, ITEMSIZES):
        with emit_loop(builder, _count_vectors(builder, count)) as index:
            offset = builder.mul(index, I64(static_itemsize * LANES))
            [weight] = load_widened_vector(
                builder, builder.add(weights, offset), static_itemsize, LANES
            )
            prob = builder.fmul(builder.bitcast(weight, F32_VECTOR), inverse_sum)
            address = add_offset(builder, d_probs, index, 4 * LANES)
            centered = builder.fsub(
                load_unaligned_vector(builder, address, F32_VECTOR), mean_d_probs
            )
            d_score = builder.fmul(builder.fmul(prob, centered), scale)
            for value, output in ((prob, probs), (d_score, d_scores)):
                rounded = round_vector_to_itemsize(builder, value, static_itemsize)
                store_vectors(builder, [rounded], builder.add(output, offset))


def _load_softmax_state(builder: IRBuilder, state: Value, length: int) -> list[Value]:
    """Returns each float32 field of `state` in every lane of a vector."""
    return [
        splat(builder, load_unaligned_vector(builder, state, ir.FloatType(), 4 * field))
        for field in range(length)
    ]


def _count_vectors(builder: IRBuilder, element_count: Value) -> Value:
    return builder.udiv(builder.add(element_count, I64(LANES - 1)), I64(LANES))


def _emit_exp(builder: IRBuilder, x: Value) -> Value:
    """Returns `exp(x)` for x <= 0 to float32 precision, and propagates NaN.

    It is computed as `2 ** n` times the Taylor series of the remainder `x - n * ln(2)`.
    """
    minimum = make_f32_vector(_MIN_EXP_INPUT)
    x = builder.select(builder.fcmp_ordered("<", x, minimum), minimum, x)
    rounding_bias = make_f32_vector(_ROUNDING_BIAS)
    biased_exponent = fma(builder, rounding_bias, x, make_f32_vector(1 / math.log(2)))
    exponent = builder.fsub(biased_exponent, rounding_bias)
    for ln2_term in (_LN2_HIGH, math.log(2) - _LN2_HIGH):
        x = fma(builder, x, exponent, make_f32_vector(-ln2_term))
    series = make_f32_vector(1 / math.factorial(_TAYLOR_DEGREE))
    for power in reversed(range(_TAYLOR_DEGREE)):
        series = fma(builder, make_f32_vector(1 / math.factorial(power)), series, x)
    exponent_field = builder.add(builder.bitcast(biased_exponent, I32_VECTOR), make_i32_vector(127))
    power_of_two = builder.shl(exponent_field, make_i32_vector(23))
    return builder.fmul(series, builder.bitcast(power_of_two, F32_VECTOR))
