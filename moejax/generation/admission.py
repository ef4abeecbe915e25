"""Decides which sequences run: admission that is fair among calls, and preemption."""

import collections
from collections.abc import Iterator, Sequence

from moejax.errors import MoejaxError
from moejax.generation.kv_cache_manager import CopyPages, KVCacheManager
from moejax.generation.outputs import OutputQueue
from moejax.generation.prefix_cache import PrefixMatch
from moejax.generation.sequence import SequenceState

# In choosing a rank, one more running sequence costs as much as this many uncached tokens.
_TOKENS_PER_RUNNING_SEQUENCE = 64


class AdmissionQueue:
    """Moves sequences between waiting and running. A call is identified by its `OutputQueue`.

    The call with the fewest running sequences is admitted first. If nothing is free, it takes the
    slot and pages of a call that has at least two more. A call whose reader has stalled comes after
    all others. A preempted sequence leaves its tokens in the prefix cache, and recomputes whatever
    has been evicted when it resumes.

    Args:
        managers: The cache manager of each data-parallel rank.
        batch_size: The maximum number of running sequences.
    """

    def __init__(self, managers: Sequence[KVCacheManager], batch_size: int) -> None:
        self._managers = managers
        self._batch_size = batch_size
        # The least recently admitted call is first.
        self._waiting: dict[OutputQueue, collections.deque[SequenceState]] = {}

    def get_running_sequences(self) -> list[SequenceState]:
        """Returns the running sequences of each rank in turn, in order of admission."""
        return [
            sequence for manager in self._managers for sequence in manager.get_running_sequences()
        ]

    def iter_waiting_sequences(self) -> Iterator[SequenceState]:
        for sequences in self._waiting.values():
            yield from (sequence for sequence in sequences if sequence.needs_step)

    def add_sequences(self, sequences: Sequence[SequenceState]) -> None:
        for sequence in sequences:
            self._get_waiting_sequences(sequence).append(sequence)

    def release_finished_sequences(self) -> None:
        """Frees the pages of each sequence that needs no more steps."""
        for sequence in self.get_running_sequences():
            if not sequence.needs_step:
                self._managers[sequence.dp_rank].release_sequence(sequence)
                sequence.leave_running_state()
        self.remove_finished_calls()

    def remove_finished_calls(self) -> None:
        """Drops the waiting sequences of calls that have been cancelled or have failed."""
        self._waiting = {
            call: sequences
            for call, sequences in self._waiting.items()
            if sequences and not call.is_finished
        }

    def admit_sequences(self) -> list[CopyPages]:
        """Starts as many waiting sequences as fit, and returns the copies that they need."""
        page_copies: list[CopyPages] = []
        deferred: list[SequenceState] = []  # which wait for a prefix, and keep a slot reserved
        while sequence := self._pop_next_sequence(deferred):
            if placement := self._find_placement(sequence, deferred):
                manager, match = placement
                if match is None:
                    deferred.append(sequence)
                    continue
                if page_copy := manager.admit_sequence(sequence, match):
                    page_copies.append(page_copy)
                call = sequence.request.output_queue
                self._waiting[call] = self._waiting.pop(call)
            elif not self.get_running_sequences():
                self._fail_oversized_sequence(sequence)
            else:
                self._get_waiting_sequences(sequence).appendleft(sequence)
                if not self._preempt_for_call(sequence.request.output_queue, deferred):
                    break
        for sequence in reversed(deferred):
            self._get_waiting_sequences(sequence).appendleft(sequence)
        return page_copies

    def reserve_pages(self, sequence: SequenceState, num_new_tokens: int) -> None:
        """Allocates the pages of a step, which may preempt other sequences or `sequence` itself."""
        manager = self._managers[sequence.dp_rank]
        while not manager.reserve_pages(sequence, num_new_tokens):
            victim = _select_victim(manager.get_running_sequences())
            if manager.num_running == 1:
                self._fail_oversized_sequence(sequence)
            self._preempt_sequence(victim)
            if victim is sequence:
                return

    def _pop_next_sequence(self, deferred: Sequence[SequenceState]) -> SequenceState | None:
        """Removes the first waiting sequence of the call that has the fewest slots."""
        if not self._waiting:
            return None
        slot_counts = _count_by_call([*self.get_running_sequences(), *deferred])
        while calls := [call for call, sequences in self._waiting.items() if sequences]:
            call = min(calls, key=lambda call: (call.is_stalled, slot_counts[call]))
            sequence = self._waiting[call].popleft()
            if sequence.needs_step:
                return sequence
        return None

    def _find_placement(
        self, sequence: SequenceState, deferred: list[SequenceState]
    ) -> tuple[KVCacheManager, PrefixMatch | None] | None:
        """Returns the best rank that has space, and its prefix or None to wait for one."""
        num_running = sum(manager.num_running for manager in self._managers)
        if num_running + len(deferred) >= self._batch_size:
            return None
        placements = []
        for manager in self._managers:
            if manager.num_running < manager.num_slots:
                match = manager.match_prefix(sequence)
                if match is None or manager.can_admit(sequence, match):
                    placements.append((manager, match))

        def estimate_cost(placement: tuple[KVCacheManager, PrefixMatch | None]) -> int:
            manager, match = placement
            num_uncached = sequence.num_tokens - match.num_tokens if match else 0
            return num_uncached + _TOKENS_PER_RUNNING_SEQUENCE * manager.num_running

        return min(placements, key=estimate_cost, default=None)

    def _preempt_for_call(self, call: OutputQueue, deferred: list[SequenceState]) -> bool:
        """Takes a slot from a stalled call, or from one that has at least two more than `call`."""
        holders = [*self.get_running_sequences(), *deferred]
        slot_counts = _count_by_call(holders)
        victim = _select_victim(holders)
        victim_call = victim.request.output_queue
        victim_share = (victim_call.is_stalled, slot_counts[victim_call])
        if victim_share < (call.is_stalled, slot_counts[call] + 2):
            return False
        if victim in deferred:
            deferred.remove(victim)
            self._get_waiting_sequences(victim).appendleft(victim)
        else:
            self._preempt_sequence(victim)
        return True

    def _preempt_sequence(self, sequence: SequenceState) -> None:
        self._managers[sequence.dp_rank].release_sequence(sequence)
        sequence.preempt()
        self._get_waiting_sequences(sequence).appendleft(sequence)

    def _fail_oversized_sequence(self, sequence: SequenceState) -> None:
        error = MoejaxError(
            f"a sequence of {sequence.num_tokens} tokens does not fit in the KV cache, for which "
            f"free memory allows {self._managers[0].capacity} tokens"
        )
        sequence.request.output_queue.fail(error)

    def _get_waiting_sequences(self, sequence: SequenceState) -> collections.deque[SequenceState]:
        return self._waiting.setdefault(sequence.request.output_queue, collections.deque())


def _count_by_call(sequences: Sequence[SequenceState]) -> collections.Counter[OutputQueue]:
    return collections.Counter(sequence.request.output_queue for sequence in sequences)


def _select_victim(sequences: Sequence[SequenceState]) -> SequenceState:
    """Returns the last of `sequences` in a stalled call, or else in a call with the most."""
    counts = _count_by_call(sequences)
    priorities = {call: (call.is_stalled, count) for call, count in counts.items()}
    return max(reversed(sequences), key=lambda sequence: priorities[sequence.request.output_queue])
