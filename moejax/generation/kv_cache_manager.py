"""Assigns KV cache pages to the sequences of one data-parallel rank, and shares their prefixes.

All cache addresses are decided here, without access to a device. Every group of layers has its own
pool of pages. Three rules make sharing safe:

- A sequence writes only at or after its first uncomputed position, and only to pages that it
  allocated. If a reused prefix ends inside a page, the sequence gets a copy of that page.
- A position's entries depend only on the tokens up to it.
- The devices run copies and steps in the order in which they were planned, so a page can be reused
  or shared as soon as its last step is scheduled.
"""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moejax.generation.pages import PageAllocator, PageRange, SequencePages
from moejax.generation.prefix_cache import (
    MAX_REWRITTEN_TOKENS,
    CachedPrefix,
    PrefixCache,
    PrefixMatch,
    contains_windows,
    count_common_tokens,
)
from moejax.generation.sequence import SequenceState
from moejax.layers.kv_cache import CacheGroup

_MIN_REUSED_TOKENS = 16
# A prefix keeps its tokens on the host, and long ones may differ by a single page.
_MIN_CACHED_PREFIXES = 32
_CACHED_PREFIXES_PER_SLOT = 8


class CopyPages(NamedTuple):
    """Copies one page in some groups of one rank. `page_ids` has each source and target."""

    dp_rank: int
    page_ids: dict[CacheGroup, tuple[int, int]]


class KVCacheManager:
    """Tracks which sequences and cached prefixes refer to each page of one rank.

    Args:
        groups: The cache groups, of which the first has full attention.
        dp_rank: The data-parallel rank.
        num_draft_tokens: The number of positions that drafts may write after a sequence's tokens.

    Attributes:
        num_slots: The maximum number of running sequences, which is 0 before the first resize.
        allocators: The page allocator of each group.
        prefix_cache: The cached prefixes.
    """

    def __init__(self, groups: Sequence[CacheGroup], dp_rank: int, num_draft_tokens: int) -> None:
        self.dp_rank = dp_rank
        self.num_slots = 0
        self.allocators = {group: PageAllocator() for group in groups}
        self.prefix_cache = PrefixCache()
        self._full_group = groups[0]
        self._window_groups = groups[1:]
        self._num_draft_tokens = num_draft_tokens
        self._pages_by_sequence: dict[SequenceState, SequencePages] = {}

    @property
    def num_running(self) -> int:
        return len(self._pages_by_sequence)

    @property
    def capacity(self) -> int:
        """The length of the longest sequence that fits."""
        num_pages = self.allocators[self._full_group].num_pages
        return max(num_pages * self._full_group.page_size - self._num_draft_tokens, 0)

    def get_running_sequences(self) -> list[SequenceState]:
        """Returns the sequences that have pages, in order of admission."""
        return list(self._pages_by_sequence)

    def get_pages(self, sequence: SequenceState) -> SequencePages:
        return self._pages_by_sequence[sequence]

    def get_block_tables(self, sequence: SequenceState) -> dict[CacheGroup, array[int]]:
        """Returns each group's pages, from the first that the next uncomputed token reads."""
        position = sequence.num_computed_tokens
        return {
            group: pages.page_ids[group.get_first_page(position) - pages.start :]
            for group, pages in self.get_pages(sequence).items()
        }

    def get_prompt_state_page(self, sequence: SequenceState) -> int:
        """Returns the page of the last prompt token, which also holds its final hidden state."""
        page_index = (sequence.num_prompt_tokens - 1) // self._full_group.page_size
        return self.get_pages(sequence)[self._full_group].get_page_id(page_index)

    def grow_pools(self, num_slots: int, num_pages: Mapping[CacheGroup, int]) -> None:
        """Records that the cache arrays have grown. Page ids stay valid."""
        self.num_slots = num_slots
        for group, allocator in self.allocators.items():
            allocator.grow_pool(num_pages[group])

    # Admission.

    def match_prefix(self, sequence: SequenceState) -> PrefixMatch | None:
        """Returns the longest prefix of the waiting `sequence` that is worth reusing.

        Returns:
            None if a running sequence is about to compute a longer one, which it will then cache.
        """
        max_tokens = sequence.max_reusable_tokens
        key = sequence.get_cache_key(sequence.num_tokens)
        whole_prompt = self.prefix_cache.get_prefix(key)
        if whole_prompt and whole_prompt.has_prompt_state and sequence.can_reuse_prompt_state:
            return PrefixMatch(whole_prompt, whole_prompt.num_tokens, whole_prompt.num_tokens)

        pending_lengths = self._share_unfinished_prompts(sequence, key)
        match = self.prefix_cache.find_longest_prefix(key, max_tokens)
        if match.num_tokens < _MIN_REUSED_TOKENS and not sequence.num_output_tokens:
            match = PrefixMatch(common_length=match.common_length)
        for running, length in pending_lengths.items():
            if length == sequence.num_tokens or length - match.num_tokens >= _MIN_REUSED_TOKENS:
                running.add_branch_position(length)
                return None
        return match

    def can_admit(self, sequence: SequenceState, match: PrefixMatch) -> bool:
        """Returns whether `sequence` fits, with one spare page per growing sequence."""
        if self.num_running == self.num_slots:
            return False
        shared_pages = self._select_shared_pages(match)
        for group, allocator in self.allocators.items():
            shared = shared_pages[group]
            if group.window:  # whose other pages are allocated one step at a time
                num_required = 1
            else:
                num_pages = group.count_pages(sequence.num_tokens + self._num_draft_tokens)
                num_required = num_pages - shared.stop + self._count_growing_sequences()
            num_available = allocator.count_unpinned() - allocator.count_unpinned(shared.page_ids)
            if num_required > num_available:
                return False
        return True

    def admit_sequence(self, sequence: SequenceState, match: PrefixMatch) -> CopyPages | None:
        """Gives `sequence` its prefix, and the full-attention pages for its other tokens.

        Returns:
            The copy that must run before the sequence's first step, if there is one.
        """
        pages = self._select_shared_pages(match)
        self._add_references(pages, is_pinned=True)
        self._pages_by_sequence[sequence] = pages
        if match.prefix:
            self.prefix_cache.mark_used(match.prefix)
        if match.common_length - match.num_tokens >= _MIN_REUSED_TOKENS:
            # The windows at that position are gone, so the next such prompt should find them.
            sequence.add_branch_position(match.common_length)
        sequence.enter_running_state(self.dp_rank, match.num_tokens)

        # An allocation may evict the source, whose contents last until the next step writes.
        copied_page_ids = {}
        for group, page_range in pages.items():
            num_tokens = match.num_tokens
            if not group.window:
                num_tokens = sequence.num_tokens + self._num_draft_tokens
            page_index = page_range.stop
            self._extend_pages(group, page_range, num_tokens)
            if match.prefix and match.num_tokens % group.page_size:
                source_id = match.prefix.pages[group].get_page_id(page_index)
                copied_page_ids[group] = (source_id, page_range.get_page_id(page_index))
        return CopyPages(self.dp_rank, copied_page_ids) if copied_page_ids else None

    # Steps.

    def reserve_pages(self, sequence: SequenceState, num_new_tokens: int) -> bool:
        """Allocates the pages for a step, and for drafts after it. Returns whether they fit."""
        num_tokens = sequence.num_computed_tokens + num_new_tokens + self._num_draft_tokens
        for group, page_range in self.get_pages(sequence).items():
            num_missing = group.count_pages(num_tokens) - page_range.stop
            if num_missing > 0:
                if num_missing > self.allocators[group].count_unpinned():
                    return False
                self._extend_pages(group, page_range, num_tokens)
        return True

    def record_step(self, sequence: SequenceState, start_position: int, ends_prompt: bool) -> None:
        """Caches the prefixes that a scheduled step completes, and slides the windows."""
        position = sequence.num_computed_tokens
        num_prompt_tokens = sequence.num_prompt_tokens
        for branch_position in sequence.pop_branch_positions():
            self._cache_prefix(sequence, branch_position)
        if ends_prompt:
            self._cache_prefix(sequence, position, has_prompt_state=True)
        elif self._window_groups and position < num_prompt_tokens:
            # A later prompt is likeliest to diverge near the end, so the distance to it halves.
            previous_distance = num_prompt_tokens - start_position
            if (num_prompt_tokens - position).bit_length() < previous_distance.bit_length():
                self._cache_prefix(sequence, position)

        if position < num_prompt_tokens:
            position = max(position - MAX_REWRITTEN_TOKENS, 0)
        pages = self.get_pages(sequence)
        for group in self._window_groups:
            first_page = group.get_first_page(position)
            if first_page > pages[group].start:
                expired = pages[group].select_pages(0, first_page)
                self.allocators[group].remove_references(expired.page_ids, is_pinned=True)
                pages[group] = pages[group].select_pages(first_page, pages[group].stop)

    def release_sequence(self, sequence: SequenceState) -> None:
        """Unpins the pages of `sequence`, whose computed tokens become a cached prefix."""
        self._cache_prefix(sequence, sequence.num_computed_tokens)
        # The prompt is evicted after its answer, which the next turn may rewrite or omit.
        prompt_key = sequence.get_cache_key(sequence.num_prompt_tokens)
        if prompt := self.prefix_cache.get_prefix(prompt_key):
            self.prefix_cache.mark_used(prompt)
        self._remove_references(self._pages_by_sequence.pop(sequence), is_pinned=True)

    def _count_growing_sequences(self) -> int:
        group = self._full_group
        return sum(
            pages[group].stop < group.count_pages(sequence.max_num_tokens)
            for sequence, pages in self._pages_by_sequence.items()
        )

    def _share_unfinished_prompts(
        self, sequence: SequenceState, key: bytes
    ) -> dict[SequenceState, int]:
        """Caches what the prompts in progress have computed of `key`.

        Returns:
            For each one that has yet to reach the end of the common prefix, its length.
        """
        pending_lengths = {}
        for running, pages in self._pages_by_sequence.items():
            if running.num_computed_tokens >= running.num_prompt_tokens:
                continue
            running_key = running.get_cache_key(running.num_prompt_tokens)
            length = min(count_common_tokens(running_key, key), sequence.max_reusable_tokens)
            if running_key == key and sequence.can_reuse_prompt_state:
                length = sequence.num_tokens
            if length > running.num_computed_tokens:
                pending_lengths[running] = length
            elif length >= _MIN_REUSED_TOKENS and contains_windows(pages, length):
                self._cache_prefix(running, length)
        return pending_lengths

    def _select_shared_pages(self, match: PrefixMatch) -> SequencePages:
        """Returns the pages of the match that are full, and that its next token reads."""
        if match.prefix is None:
            return {group: PageRange(0, array("i")) for group in self.allocators}
        return {
            group: pages.select_pages(
                group.get_first_page(match.num_tokens), match.num_tokens // group.page_size
            )
            for group, pages in match.prefix.pages.items()
        }

    def _cache_prefix(
        self, sequence: SequenceState, num_tokens: int, *, has_prompt_state: bool = False
    ) -> None:
        if not num_tokens:
            return
        key = sequence.get_cache_key(num_tokens)
        if duplicate := self.prefix_cache.get_prefix(key):
            if duplicate.has_prompt_state or not has_prompt_state:
                self.prefix_cache.mark_used(duplicate)
                return
            self._evict_prefix(duplicate)
        first_position = max(num_tokens - MAX_REWRITTEN_TOKENS, 0)
        pages = {
            group: pages.select_pages(
                group.get_first_page(first_position), group.count_pages(num_tokens)
            )
            for group, pages in self.get_pages(sequence).items()
        }
        self._add_references(pages, is_pinned=False)
        self.prefix_cache.add_prefix(CachedPrefix(key, pages, has_prompt_state))
        max_prefixes = _MIN_CACHED_PREFIXES + _CACHED_PREFIXES_PER_SLOT * self.num_slots
        if len(self.prefix_cache) > max_prefixes:
            self._evict_prefix(self.prefix_cache.get_oldest_prefix())

    def _extend_pages(self, group: CacheGroup, pages: PageRange, num_tokens: int) -> None:
        """Extends `pages` to `num_tokens` positions. Enough pages must be unpinned."""
        allocator = self.allocators[group]
        num_missing = group.count_pages(num_tokens) - pages.stop
        while allocator.num_free < num_missing:
            self._evict_prefix(self.prefix_cache.get_oldest_prefix())
        pages.page_ids.extend(allocator.allocate_pages(num_missing))

    def _evict_prefix(self, prefix: CachedPrefix) -> None:
        self.prefix_cache.remove_prefix(prefix)
        self._remove_references(prefix.pages, is_pinned=False)

    def _add_references(self, pages: SequencePages, *, is_pinned: bool) -> None:
        for group, page_range in pages.items():
            self.allocators[group].add_references(page_range.page_ids, is_pinned=is_pinned)

    def _remove_references(self, pages: SequencePages, *, is_pinned: bool) -> None:
        for group, page_range in pages.items():
            self.allocators[group].remove_references(page_range.page_ids, is_pinned=is_pinned)
