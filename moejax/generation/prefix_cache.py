"""The cached prefixes of one data-parallel rank, indexed by their tokens."""

import bisect
import collections
import dataclasses
import operator
from typing import NamedTuple

import numpy as np

from moejax.generation.pages import SequencePages

# A chat format may render this many tokens at the end of a prompt differently in the next turn, so
# a cached prefix keeps that many positions beyond each window.
MAX_REWRITTEN_TOKENS = 8
KEY_DTYPE = np.dtype(np.int64)  # a key is the bytes of one such integer for each token

_get_key = operator.attrgetter("key")


@dataclasses.dataclass(frozen=True, eq=False)
class CachedPrefix:
    """A reference to the pages that hold the first tokens of a sequence.

    Attributes:
        key: The tokens, as `SequenceState.get_cache_key` returns them.
        pages: All their full-attention pages, and the pages of the last window in other groups.
        has_prompt_state: Whether it is a whole prompt, whose last page has its final hidden state.
    """

    key: bytes
    pages: SequencePages
    has_prompt_state: bool = False

    @property
    def num_tokens(self) -> int:
        return len(self.key) // KEY_DTYPE.itemsize


class PrefixMatch(NamedTuple):
    """The result of a lookup.

    Attributes:
        prefix: The entry to resume from, if any.
        num_tokens: The number of its tokens that can be reused.
        common_length: The longest prefix in common with any entry, which may lack its windows.
    """

    prefix: CachedPrefix | None = None
    num_tokens: int = 0
    common_length: int = 0


class PrefixCache:
    """A set of prefixes, sorted by key for lookups and by recency for eviction."""

    def __init__(self) -> None:
        self._sorted_prefixes: list[CachedPrefix] = []
        self._prefixes_by_recency = collections.OrderedDict[bytes, CachedPrefix]()

    def __len__(self) -> int:
        return len(self._sorted_prefixes)

    def get_prefix(self, key: bytes) -> CachedPrefix | None:
        return self._prefixes_by_recency.get(key)

    def get_oldest_prefix(self) -> CachedPrefix:
        """Returns the least recently used prefix."""
        return next(iter(self._prefixes_by_recency.values()))

    def add_prefix(self, prefix: CachedPrefix) -> None:
        bisect.insort(self._sorted_prefixes, prefix, key=_get_key)
        self._prefixes_by_recency[prefix.key] = prefix

    def remove_prefix(self, prefix: CachedPrefix) -> None:
        del self._sorted_prefixes[self._find_index(prefix.key)]
        del self._prefixes_by_recency[prefix.key]

    def mark_used(self, prefix: CachedPrefix) -> None:
        self._prefixes_by_recency.move_to_end(prefix.key)

    def find_longest_prefix(self, key: bytes, max_tokens: int) -> PrefixMatch:
        """Returns the entry that can resume the most of the first `max_tokens` tokens of `key`.

        The common prefix only shortens with the distance from `key` in sorted order, so each
        direction is searched until no entry can improve on the best.
        """
        prefixes = self._sorted_prefixes
        middle = self._find_index(key)
        best = PrefixMatch()
        for indices in (range(middle, len(prefixes)), reversed(range(middle))):
            for index in indices:
                prefix = prefixes[index]
                length = min(count_common_tokens(prefix.key, key), max_tokens)
                if length <= best.num_tokens:
                    break
                best = best._replace(common_length=max(best.common_length, length))
                if contains_windows(prefix.pages, length):
                    best = best._replace(prefix=prefix, num_tokens=length)
        return best

    def _find_index(self, key: bytes) -> int:
        return bisect.bisect_left(self._sorted_prefixes, key, key=_get_key)


def contains_windows(pages: SequencePages, position: int) -> bool:
    """Returns whether `pages` begin early enough for the token at `position`, in every group."""
    return all(group.get_first_page(position) >= pages[group].start for group in pages)


def count_common_tokens(left_key: bytes, right_key: bytes) -> int:
    """Returns the number of leading tokens that two keys have in common."""
    length = min(len(left_key), len(right_key)) // KEY_DTYPE.itemsize
    left_tokens = np.frombuffer(left_key, KEY_DTYPE, length)
    differs = left_tokens != np.frombuffer(right_key, KEY_DTYPE, length)
    return int(differs.argmax()) if differs.any() else length
