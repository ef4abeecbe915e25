"""The CPU kernel for `logit_threshold`: a radix selection, with one task for each row.

Each round sums the candidates' weights by one digit of their logits, and keeps only those with the
digit at which the sum from the top reaches its target. Only the first round reads every token.

Indices in the inner loops are unsigned, because numba checks signed ones for wraparound.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from moejax.ops.cpu import ffi, threads
from moejax.ops.cpu.intrinsics import (
    CACHE_LINE_BYTES,
    allocate_memory,
    copy_bytes,
    free_memory,
    jitable,
    load_i32,
    view_float32,
    zero_bytes,
)
from moejax.ops.cpu.softmax import (
    RUNNING_MAX,
    RUNNING_SUM,
    SCORE_SCALE,
    STATE_LENGTH,
    update_online_softmax,
)
from moejax.ops.operands import LogitThresholdOperands

_LOGITS, _MIN_LOGITS, _TEMPERATURE, _TOP_K, _TOP_P = range(5)

_DIGIT_SHIFTS = (21, 10, 0)  # the last two digits overlap by one bit
_NUM_BINS = 1 << 11
# Consecutive tokens add to different histograms, so that they do not wait for each other. Short
# sums also round less.
_NUM_HISTOGRAMS = 4
_BOUNDING_FRACTION = 16
_HISTOGRAM_BYTES = 4 * _NUM_BINS * _NUM_HISTOGRAMS


class _NoAttributes(NamedTuple):
    pass


def launch_kernel(launch: ffi.Launcher, operands: LogitThresholdOperands) -> Array:
    arrays = [
        operands.logits,
        operands.min_logits,
        operands.temperature,
        operands.top_k,
        operands.top_p,
    ]
    [output] = launch(arrays, _NoAttributes(), operands.min_logits.shape)
    return output


@jitable
def handle_call(frame: int) -> None:
    row_count = ffi.get_dimension_size(ffi.get_operand(frame, _LOGITS), 0)
    threads.run_job(frame, threads.create_job(0), row_count, threads.count_available_threads(frame))


@jitable
def run_tasks(frame: int, job_handle: int, task_index: int) -> None:
    """Runs the task `task_index`, and then claims and runs others until none remain."""
    vocab_size = ffi.get_dimension_size(ffi.get_operand(frame, _LOGITS), 1)
    row_bytes = 4 * vocab_size + CACHE_LINE_BYTES  # vector loads and stores pass the end
    scratch = allocate_memory(2 * row_bytes + _HISTOGRAM_BYTES)
    while task_index >= 0:
        threshold = _find_threshold(frame, task_index, scratch, row_bytes)
        view_float32(ffi.get_result_data(frame, 0), 1, task_index + 1)[0, task_index] = threshold
        task_index = threads.finish_and_claim_task(job_handle)
    free_memory(scratch)


@jitable
def _find_threshold(frame: int, row: int, scratch: int, row_bytes: int) -> np.float32:
    min_logit = _load_row_value(frame, _MIN_LOGITS, row)
    top_k = load_i32(ffi.get_operand_data(frame, _TOP_K), row)
    top_p = _load_row_value(frame, _TOP_P, row)
    if top_k <= 0 and top_p >= 1:
        return min_logit

    vocab_size = ffi.get_dimension_size(ffi.get_operand(frame, _LOGITS), 1)
    source = ffi.get_operand_data(frame, _LOGITS) + 4 * row * vocab_size
    logits = scratch
    weights = logits + row_bytes
    histograms = weights + row_bytes
    if top_k <= 0:
        count = _copy_included_logits(source, vocab_size, min_logit, logits)
        if count == 0:
            return min_logit
        temperature = _load_row_value(frame, _TEMPERATURE, row)
        target_weight = np.float64(top_p) * _compute_weights(
            logits, count, temperature, weights, histograms
        )
        return _select_logit(logits, weights, count, target_weight, histograms)

    # The k-th logit of some tokens is a lower bound, which excludes most of the others.
    for num_tokens in (vocab_size // _BOUNDING_FRACTION, vocab_size):
        count = _copy_included_logits(source, num_tokens, min_logit, logits)
        if count >= top_k:
            view_float32(weights, 1, count)[:] = 1
            min_logit = _select_logit(logits, weights, count, np.float64(top_k), histograms)
    return min_logit


@jitable
def _select_logit(
    logits: int, weights: int, count: int, target_weight: np.float64, histograms: int
) -> np.float32:
    """Returns the logit at which the weights from the top reach `target_weight`."""
    for shift in _DIGIT_SHIFTS:
        digit, target_weight = _select_digit(
            logits, weights, count, shift, target_weight, histograms
        )
        count = _keep_digit(logits, weights, count, shift, digit)
    return view_float32(logits, 1, 1)[0, 0]


@jitable
def _copy_included_logits(source: int, count: int, min_logit: np.float32, destination: int) -> int:
    """Copies the logits that reach `min_logit`, and returns their number."""
    if min_logit == -np.inf:
        copy_bytes(destination, source, 4 * count)
        return count
    logits = view_float32(source, 1, count)
    included = view_float32(destination, 1, count)
    included_count = 0
    for index in range(count):
        if logits[0, np.uint64(index)] >= min_logit:
            included[0, included_count] = logits[0, index]
            included_count += 1
    return included_count


@jitable
def _compute_weights(
    logits: int, count: int, temperature: np.float32, weights: int, state_address: int
) -> np.float32:
    """Writes the unnormalized probabilities to `weights`, and returns their sum."""
    values = view_float32(logits, 1, count)
    shifted = view_float32(weights, 1, count)
    max_key = np.int32(_get_ordered_key(logits, 0))
    for index in range(count):
        max_key = max(max_key, np.int32(_get_ordered_key(logits, index)))
    max_logit = np.int32(max_key ^ ((max_key >> 31) & 0x7FFFFFFF)).view(np.float32)
    for index in range(count):  # before the division, which a low temperature would overflow
        shifted[0, np.uint64(index)] = (values[0, np.uint64(index)] - max_logit) / temperature

    state = view_float32(state_address, 1, STATE_LENGTH)
    state[0, RUNNING_MAX] = 0
    state[0, RUNNING_SUM] = 0
    state[0, SCORE_SCALE] = 1
    update_online_softmax(4, weights, count, 0, count, state_address, weights)
    return state[0, RUNNING_SUM]


@jitable
def _select_digit(
    logits: int, weights: int, count: int, shift: int, target_weight: np.float64, histograms: int
) -> tuple[int, np.float64]:
    """Returns the highest digit that completes `target_weight`, and the weight that it must add.

    If rounding leaves the total short of the target, it returns the lowest digit with any weight.
    """
    zero_bytes(histograms, _HISTOGRAM_BYTES)
    sums = view_float32(histograms, _NUM_HISTOGRAMS, _NUM_BINS)
    token_weights = view_float32(weights, 1, count)
    for index in range(count):
        histogram_index = np.uint64(index & (_NUM_HISTOGRAMS - 1))
        digit_index = np.uint64(_get_digit(logits, index, shift))
        sums[histogram_index, digit_index] += token_weights[0, np.uint64(index)]

    selected_digit = 0
    missing_weight = target_weight
    for digit in range(_NUM_BINS - 1, -1, -1):
        digit_weight = 0.0
        for histogram in range(_NUM_HISTOGRAMS):
            digit_weight += sums[histogram, digit]
        if digit_weight > 0:
            selected_digit = digit
            missing_weight = target_weight
            target_weight -= digit_weight
            if target_weight <= 0:
                break
    return selected_digit, missing_weight


@jitable
def _keep_digit(logits: int, weights: int, count: int, shift: int, digit: int) -> int:
    """Moves the candidates that have `digit` to the front, and returns their number."""
    values = view_float32(logits, 1, count)
    token_weights = view_float32(weights, 1, count)
    kept_count = 0
    for index in range(count):  # It stores every token, because a branch would be mispredicted.
        is_kept = _get_digit(logits, index, shift) == digit
        values[0, np.uint64(kept_count)] = values[0, np.uint64(index)]
        token_weights[0, np.uint64(kept_count)] = token_weights[0, np.uint64(index)]
        kept_count += int(is_kept)
    return kept_count


@jitable
def _get_digit(logits: int, index: int, shift: int) -> int:
    unsigned_key = _get_ordered_key(logits, index) + (1 << 31)
    return (unsigned_key >> shift) & (_NUM_BINS - 1)


@jitable
def _get_ordered_key(logits: int, index: int) -> int:
    """Returns a signed 32-bit integer that has the same order as the float at `index`."""
    bits = load_i32(logits, index)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@jitable
def _load_row_value(frame: int, operand_index: int, row: int) -> np.float32:
    return view_float32(ffi.get_operand_data(frame, operand_index) + 4 * row, 1, 1)[0, 0]
