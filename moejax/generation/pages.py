"""Reference-counted page ids. Nothing here touches a device."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from moejax.layers.kv_cache import CacheGroup


class PageRange(NamedTuple):
    """The pages that hold consecutive positions of one sequence, in one cache group.

    Attributes:
        start: The index in the sequence of the first page. Earlier ones have left the window.
        page_ids: The id of each page in its pool.
    """

    start: int
    page_ids: array[int]

    @property
    def stop(self) -> int:
        return self.start + len(self.page_ids)

    def get_page_id(self, page_index: int) -> int:
        return self.page_ids[page_index - self.start]

    def select_pages(self, start: int, stop: int) -> PageRange:
        """Returns a copy of the part between the page indices `start` and `stop`."""
        start = max(start, self.start)
        return PageRange(start, self.page_ids[start - self.start : max(stop - self.start, 0)])


type SequencePages = dict[CacheGroup, PageRange]


class PageAllocator:
    """Counts the references to one group's pages on one data-parallel rank.

    A page is *pinned* while a running sequence refers to it. One that only cached prefixes refer to
    becomes free when those are evicted.
    """

    def __init__(self) -> None:
        self._free_page_ids: list[int] = []  # a stack
        self._reference_counts = np.zeros(0, np.int32)
        self._pin_counts = np.zeros(0, np.int32)

    @property
    def num_pages(self) -> int:
        return len(self._reference_counts)

    @property
    def num_free(self) -> int:
        return len(self._free_page_ids)

    def count_unpinned(self, page_ids: Iterable[int] | None = None) -> int:
        """Returns how many of `page_ids`, or of all pages, no running sequence refers to."""
        pin_counts = self._pin_counts
        if page_ids is not None:
            pin_counts = pin_counts[np.asarray(page_ids, np.int32)]
        return int(np.count_nonzero(pin_counts == 0))

    def grow_pool(self, num_pages: int) -> None:
        """Adds free pages, up to a total of `num_pages`."""
        padding = (0, num_pages - self.num_pages)
        self._free_page_ids += reversed(range(self.num_pages, num_pages))
        self._reference_counts = np.pad(self._reference_counts, padding)
        self._pin_counts = np.pad(self._pin_counts, padding)

    def allocate_pages(self, count: int) -> array[int]:
        """Returns `count` free pages, each with one pinning reference."""
        page_ids = array("i", [self._free_page_ids.pop() for _ in range(count)])
        self.add_references(page_ids, is_pinned=True)
        return page_ids

    def add_references(self, page_ids: array[int], *, is_pinned: bool) -> None:
        indices = np.asarray(page_ids)
        self._reference_counts[indices] += 1
        if is_pinned:
            self._pin_counts[indices] += 1

    def remove_references(self, page_ids: array[int], *, is_pinned: bool) -> None:
        """Removes one reference to each page, and frees those that have no other."""
        indices = np.asarray(page_ids)
        self._reference_counts[indices] -= 1
        if is_pinned:
            self._pin_counts[indices] -= 1
        self._free_page_ids += indices[self._reference_counts[indices] == 0][::-1].tolist()
