"""Integer arithmetic, and the size buckets that limit the number of compiled shapes."""

from typing import TYPE_CHECKING, overload

if TYPE_CHECKING:
    import jax

_MIN_BUCKET_LENGTH = 16
_BUCKET_STEP = 512


@overload
def ceil_div(dividend: int, divisor: int) -> int: ...
@overload
def ceil_div(dividend: jax.Array, divisor: int) -> jax.Array: ...
def ceil_div(dividend: int | jax.Array, divisor: int) -> int | jax.Array:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def next_power_of_two(value: int) -> int:
    """Returns the smallest power of two that is at least `value`."""
    return 1 << max(value - 1, 0).bit_length()


def get_bucket_length(token_count: int) -> int:
    """Returns the padded length: a power of two from 16 to 512, then a multiple of 512."""
    if token_count <= _BUCKET_STEP:
        return max(_MIN_BUCKET_LENGTH, next_power_of_two(token_count))
    return round_up(token_count, _BUCKET_STEP)
