"""Decides how many pages the KV cache has, and estimates the memory that generation needs."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from moejax.generation.config import SchedulerConfig
from moejax.generation.prefix_cache import MAX_REWRITTEN_TOKENS, count_common_tokens
from moejax.generation.sequence import SequenceState
from moejax.generation.step import StaticModelSpec, StepCache
from moejax.layers.kv_cache import CacheGroup, build_abstract_cache, get_attention_group
from moejax.parallel import distributed
from moejax.utils import memory
from moejax.utils.math import ceil_div, next_power_of_two, round_up

# A growing cache starts with this much on each rank, so that most calls share compiled shapes.
_MIN_TOKENS = 4096
_MIN_SLOTS = 4
_SIZES_PER_DOUBLING = 16
# The number of cached prefixes whose windows fit beside those of the running sequences.
_MIN_CACHED_WINDOWS = 8
_FIXED_TOKENS_PER_CACHED_WINDOW = 2048

# Allowances, not measurements: the activations of a step and the compiled code, and the float32
# copies of each sample's logits that the sampler makes.
_ACTIVATION_BYTES = 10**9
_NUM_LOGIT_COPIES = 4
_BYTES_PER_LOGIT = 4
# The share of free memory that the cache takes, unless one sequence needs more. A host's memory
# also serves other programs.
_HOST_MEMORY_SHARE = 0.25
_ACCELERATOR_MEMORY_SHARE = 0.9


class CacheSize(NamedTuple):
    """The size of the cache on each data-parallel rank.

    Attributes:
        num_slots: The maximum number of running sequences.
        num_tokens: The number of positions that a full-attention layer holds.
    """

    num_slots: int = 0
    num_tokens: int = 0


class CacheMemory(NamedTuple):
    """The peak memory of generation in bytes, without the weights.

    Attributes:
        cache: The KV cache.
        cache_growth: One array of the previous cache, which is alive while it is copied.
        working: Activations and logits.
    """

    cache: int
    cache_growth: int
    working: int

    @property
    def total(self) -> int:
        return sum(self)


class CacheSizer:
    """Converts between sequences, pages and bytes, for one model and one set of limits.

    Args:
        model_spec: The model, and any draft model.
        config: The engine's limits.
    """

    def __init__(self, model_spec: StaticModelSpec, config: SchedulerConfig) -> None:
        self._model_spec = model_spec
        self._cache_spec = model_spec.get_cache_spec()
        self._vocab_size = model_spec.unflatten_modules()[0].config.vocab_size
        self._config = config

    def count_pages(self, size: CacheSize) -> dict[CacheGroup, int]:
        """Returns the number of each group's pages on one rank."""
        config = self._config
        num_cached_windows = max(
            _MIN_CACHED_WINDOWS, 2 * ceil_div(config.min_slots, config.dp_size)
        )
        if config.cache_tokens:
            fixed_count = size.num_tokens // _FIXED_TOKENS_PER_CACHED_WINDOW
            num_cached_windows = max(num_cached_windows, fixed_count)
        num_pages = {}
        for group in self._model_spec.cache_groups:
            num_pages[group] = group.count_pages(size.num_tokens + config.num_draft_tokens)
            if group.window:
                running = size.num_slots * group.count_window_pages(1 + config.num_draft_tokens)
                cached = num_cached_windows * group.count_window_pages(MAX_REWRITTEN_TOKENS)
                prefill = group.count_pages(config.chunk_size)
                num_pages[group] = min(num_pages[group], running + cached + prefill)
        return num_pages

    def build_abstract_cache(self, size: CacheSize) -> StepCache:
        """Returns the cache's pytree, with a `jax.ShapeDtypeStruct` for each array."""
        dp_size = self._config.dp_size
        num_pages = {group: dp_size * count for group, count in self.count_pages(size).items()}
        return build_abstract_cache(self._cache_spec, num_pages)

    def get_required_size(self, sequences: Sequence[SequenceState]) -> CacheSize:
        """Returns the size at which a batch of the longest `sequences` is never preempted."""
        config = self._config
        by_length = sorted(sequences, key=lambda sequence: -sequence.max_num_tokens)
        batch = by_length[: config.batch_size : config.dp_size]  # those of the fullest rank
        page_size = get_attention_group().page_size
        num_tokens = -_count_shared_tokens(batch, page_size)
        lengths = [sequence.max_num_tokens for sequence in batch]
        lengths += lengths[:1] * (ceil_div(config.min_slots, config.dp_size) - len(batch))
        num_tokens += sum(
            round_up(length + config.num_draft_tokens, page_size) for length in lengths
        )
        return self.round_size(len(batch), num_tokens)

    def round_size(self, num_sequences: int, num_tokens: int) -> CacheSize:
        """Returns the size that a new cache has for so many sequences and tokens on each rank."""
        config = self._config
        if config.cache_tokens:
            return CacheSize(config.max_slots, ceil_div(config.cache_tokens, config.dp_size))
        min_slots = max(_MIN_SLOTS, ceil_div(config.min_slots, config.dp_size))
        num_slots = min(next_power_of_two(max(num_sequences, min_slots)), config.max_slots)
        num_tokens = max(num_tokens, _MIN_TOKENS)
        granularity = next_power_of_two(num_tokens) // (2 * _SIZES_PER_DOUBLING)
        return CacheSize(num_slots, round_up(num_tokens, granularity))

    def estimate_memory(
        self, size: CacheSize, count_bytes: Callable[[Any], int] = memory.get_required_bytes
    ) -> CacheMemory:
        """Estimates the memory at `size`. `count_bytes` measures a tree of abstract arrays."""
        array_bytes = list(map(count_bytes, jax.tree.leaves(self.build_abstract_cache(size))))
        num_logits = self._config.count_samples(size.num_slots) * self._vocab_size
        return CacheMemory(
            cache=sum(array_bytes),
            cache_growth=max(array_bytes),
            working=_ACTIVATION_BYTES + _NUM_LOGIT_COPIES * _BYTES_PER_LOGIT * num_logits,
        )

    def check_memory(self, size: CacheSize) -> None:
        """Raises `MoejaxError` unless a cache of `size` fits in free memory."""
        mesh = self._model_spec.mesh_layout.mesh
        with distributed.propagate_errors(mesh):
            description = f"a KV cache of {self._config.cache_tokens} tokens"
            required_bytes = self.estimate_memory(size).cache
            memory.check_free_memory(description, required_bytes, mesh, "lower cache_tokens")

    def limit_to_memory(
        self, size: CacheSize, current: CacheSize, *, min_tokens: int, reserved_bytes: int = 0
    ) -> CacheSize:
        """Reduces the tokens of `size` to the cache's share of free memory, in every process.

        Args:
            size: The requested size.
            current: The size of the cache that the new one replaces.
            min_tokens: Up to this many tokens may exceed the share, and take all free memory.
            reserved_bytes: Memory that is free now, and that weights are about to take.
        """
        layout = self._model_spec.mesh_layout
        share = _HOST_MEMORY_SHARE if layout.is_cpu else _ACCELERATOR_MEMORY_SHARE
        local_free_bytes = memory.get_min_free_bytes(layout.mesh.local_devices)
        free_bytes = min(distributed.all_gather_object(local_free_bytes, layout.mesh))
        free_bytes += self.estimate_memory(current).cache - reserved_bytes

        def is_too_large(num_tokens: int) -> bool:
            required = self.estimate_memory(size._replace(num_tokens=num_tokens))
            if num_tokens <= max(min_tokens, _MIN_TOKENS):
                return required.cache > free_bytes
            return required.cache + required.cache_growth > share * (free_bytes - required.working)

        if not is_too_large(size.num_tokens):
            return size
        num_fitting = bisect.bisect_left(range(1, size.num_tokens), True, key=is_too_large)
        return size._replace(num_tokens=max(num_fitting, 1))


def plan_cache_growth(current: CacheSize, required: CacheSize) -> CacheSize:
    """Returns a size that covers both. Tokens at least double, because growth compiles again."""
    num_tokens = current.num_tokens
    if required.num_tokens > num_tokens:
        num_tokens = max(required.num_tokens, 2 * num_tokens)
    return CacheSize(max(current.num_slots, required.num_slots), num_tokens)


def _count_shared_tokens(sequences: Iterable[SequenceState], page_size: int) -> int:
    """Returns the number of prompt tokens that are saved by sharing whole pages."""
    keys = sorted(
        sequence.get_cache_key(sequence.num_prompt_tokens - 1)
        for sequence in sequences
        if not sequence.request.needs_prompt_logprobs
    )
    common_lengths = itertools.starmap(count_common_tokens, itertools.pairwise(keys))
    return sum(length - length % page_size for length in common_lengths)
