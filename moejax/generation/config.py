"""The size limits of an engine."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

from moejax.errors import MoejaxError
from moejax.parallel.sharding import MeshLayout
from moejax.utils.math import ceil_div, next_power_of_two
from moejax.utils.validation import validate_integer

_CPU_BATCH_SIZE = 16
CPU_CHUNK_SIZE = 512
# An accelerator needs this many tokens in a step before it is limited by arithmetic.
_ACCELERATOR_BATCH_SIZE = 256
_ACCELERATOR_CHUNK_SIZE = 2048
_MIN_SAMPLES_WITH_DRAFTS = 64
_SAMPLES_PER_SLOT_WITH_DRAFTS = 4


class SchedulerConfig(NamedTuple):
    """The limits on which the scheduler, the cache and the compiled shapes depend.

    Attributes:
        batch_size: The maximum number of running sequences, over all ranks.
        chunk_size: The maximum number of prompt tokens in a step, on each rank.
        context: The maximum sequence length.
        min_slots: The number of sequences for which the cache has space even if fewer run.
        cache_tokens: The fixed capacity of the cache over all ranks, or None if it grows.
        dp_size: The number of data-parallel ranks.
        num_draft_tokens: The maximum number of draft tokens that follow a sequence's last token.
    """

    batch_size: int
    chunk_size: int
    context: int
    min_slots: int = 1
    cache_tokens: int | None = None
    dp_size: int = 1
    num_draft_tokens: int = 0

    @property
    def max_slots(self) -> int:
        """The maximum number of running sequences on each rank."""
        return next_power_of_two(ceil_div(self.batch_size, self.dp_size))

    @property
    def token_budget(self) -> int:
        """The maximum number of tokens in a step on each rank. Decoding never uses all of it."""
        return max(self.chunk_size, next_power_of_two(2 * self.max_slots + self.num_draft_tokens))

    def count_samples(self, num_slots: int) -> int:
        """Returns the maximum number of logit rows in a step of up to `num_slots` sequences."""
        limit = max(_SAMPLES_PER_SLOT_WITH_DRAFTS * num_slots, _MIN_SAMPLES_WITH_DRAFTS)
        return min(num_slots * (1 + self.num_draft_tokens), limit, self.token_budget)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The size limits of an `Engine`, which are validated on construction.

    Attributes:
        batch_size: Maximum number of sequences that run concurrently, or None for the device's
            default.
        chunk_size: Maximum number of prompt tokens that one step computes on each data-parallel
            rank, or None for the device's default.
        context: Maximum sequence length in tokens, or None for the model's.
        min_slots: Minimum number of sequences that the KV cache has space for.
        cache_tokens: The fixed capacity of the KV cache, "max" for as much as free memory allows,
            or None for a cache that grows.

    Raises:
        MoejaxError: If a field is not an integer in its range.
    """

    batch_size: int | None = None
    chunk_size: int | None = None
    context: int | None = None
    min_slots: int = 1
    cache_tokens: int | Literal["max"] | None = None

    def __post_init__(self) -> None:
        for name, minimum in (("batch_size", 1), ("chunk_size", 1), ("context", 2)):
            if getattr(self, name) is not None:
                self._validate_field(name, minimum=minimum)
        self._validate_field("min_slots", minimum=1, maximum=self.batch_size or math.inf)
        if self.cache_tokens not in (None, "max"):
            self._validate_field("cache_tokens", minimum=2)

    def get_batch_size(self, layout: MeshLayout) -> int:
        return self.batch_size or (_CPU_BATCH_SIZE if layout.is_cpu else _ACCELERATOR_BATCH_SIZE)

    def get_chunk_size(self, layout: MeshLayout) -> int:
        return self.chunk_size or (CPU_CHUNK_SIZE if layout.is_cpu else _ACCELERATOR_CHUNK_SIZE)

    def resolve_context(self, max_position_embeddings: int) -> int:
        """Returns the maximum sequence length for a model, which `context` must not exceed."""
        if self.context is None:
            return max_position_embeddings
        return validate_integer("context", self.context, minimum=2, maximum=max_position_embeddings)

    def build_scheduler_config(
        self, layout: MeshLayout, max_position_embeddings: int, num_draft_tokens: int
    ) -> SchedulerConfig:
        """Resolves every limit, except that a `cache_tokens` of "max" becomes None.

        Raises:
            MoejaxError: If a sequence of `context` tokens exceeds the model's limit or the cache.
        """
        dp_size = layout.get_shard_count("batch")
        context = self.resolve_context(max_position_embeddings)
        cache_tokens = None if self.cache_tokens == "max" else self.cache_tokens
        if cache_tokens:
            tokens_per_rank = ceil_div(cache_tokens, dp_size)
            if self.context and context > tokens_per_rank:
                raise MoejaxError(
                    f"context={context} exceeds the KV cache, which holds {tokens_per_rank} tokens "
                    f"on each data-parallel rank (cache_tokens={cache_tokens})"
                )
            context = min(context, tokens_per_rank)
        return SchedulerConfig(
            batch_size=self.get_batch_size(layout),
            chunk_size=self.get_chunk_size(layout),
            context=context,
            min_slots=self.min_slots,
            cache_tokens=cache_tokens,
            dp_size=dp_size,
            num_draft_tokens=num_draft_tokens,
        )

    def _validate_field(self, name: str, **bounds: Any) -> None:
        """Validates the field `name`, and stores it as a Python integer."""
        object.__setattr__(self, name, validate_integer(name, getattr(self, name), **bounds))
