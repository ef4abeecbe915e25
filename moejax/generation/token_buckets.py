"""The padded token counts of steps, which determine the compiled shapes."""

from moejax.utils.math import next_power_of_two

# Up to here a step is limited by reading weights, so padding costs little.
_SMALL_BUCKETS = (1, 4, 16, 64)
_MAX_BUCKETS = 10


class TokenBuckets:
    """Selects each step's bucket, so that no sequence waits for a compilation in mid-answer.

    A bucket is *enabled* when a call that may need it arrives, or when a step needs it while no
    answer is in progress. The engine compiles every enabled bucket before the next step. What is
    enabled depends on the current calls, and not on earlier ones, so a call is reproducible.

    Attributes:
        sizes: All buckets, ascending.
        enabled: The enabled buckets.
    """

    def __init__(self, token_budget: int) -> None:
        exponents = range(
            _SMALL_BUCKETS[-1].bit_length(), next_power_of_two(token_budget).bit_length()
        )
        small_sizes = [size for size in _SMALL_BUCKETS if size < token_budget]
        large_sizes = [1 << exponent for exponent in exponents if 1 << exponent < token_budget]
        large_sizes.append(token_budget)
        self.sizes = small_sizes + large_sizes[len(small_sizes) - _MAX_BUCKETS :]
        self.enabled: frozenset[int] = frozenset()
        self._permanent: frozenset[int] = frozenset()

    def enable_all_permanently(self) -> None:
        self._permanent = frozenset(self.sizes)
        self.enabled = self._permanent

    def reset_enabled(self) -> None:
        self.enabled = self._permanent

    def enable_range(self, min_tokens: int, max_tokens: int) -> None:
        """Enables the smallest bucket that fits each count from `min_tokens` to `max_tokens`."""
        first = self.get_smallest_bucket(min_tokens)
        last = self.get_smallest_bucket(max_tokens)
        self.enabled |= {size for size in self.sizes if first <= size <= last}

    def get_smallest_bucket(self, num_tokens: int) -> int:
        """Returns the smallest bucket that fits `num_tokens`, or else the largest."""
        return next((size for size in self.sizes if size >= num_tokens), self.sizes[-1])

    def select_enabled_bucket(self, num_tokens: int) -> int:
        return min(size for size in self.enabled if size >= num_tokens)
