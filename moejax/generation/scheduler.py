"""Decides which tokens each step computes, with continuous batching and chunked prefill.

The scheduler is plain Python: `schedule` describes the next step, and `update_from_output` takes
its results. It can schedule a step while the previous one is in flight, so that the devices do not
wait for the host. Its decisions depend on tokens and never on timing, so the processes of a job
each run their own scheduler in lockstep.
"""

import collections
import itertools
from collections.abc import Mapping, Sequence

from moejax.errors import MoejaxError
from moejax.generation.admission import AdmissionQueue
from moejax.generation.batch import (
    DraftBatch,
    InputBatch,
    ModelRunnerOutput,
    SampleAddress,
    ScheduledRow,
    SchedulerOutput,
)
from moejax.generation.config import SchedulerConfig
from moejax.generation.kv_cache_manager import KVCacheManager
from moejax.generation.outputs import OutputQueue
from moejax.generation.sequence import SequenceState, SequenceStatus
from moejax.generation.speculative import SpeculationPolicy
from moejax.generation.token_buckets import TokenBuckets
from moejax.layers.kv_cache import CacheGroup
from moejax.models.base import NON_FINITE_LOGITS_MESSAGE
from moejax.utils.math import ceil_div

type _Drafts = Mapping[SequenceState, Sequence[int]]


class Scheduler:
    """Turns sequences into batches. It is not thread-safe.

    Every step has one token of each sequence that decodes, then their draft tokens, and then as
    many prompt tokens as the token budget leaves.

    Args:
        config: The engine's limits.
        groups: The cache groups, of which the first has full attention.
        speculation: Selects the draft tokens to verify, or None to decode one token at a time.

    Attributes:
        cache_managers: The page manager of each data-parallel rank.
        token_buckets: The padded sizes of steps.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        groups: Sequence[CacheGroup],
        speculation: SpeculationPolicy | None = None,
    ) -> None:
        self.cache_managers = [
            KVCacheManager(groups, dp_rank, config.num_draft_tokens)
            for dp_rank in range(config.dp_size)
        ]
        self.token_buckets = TokenBuckets(config.token_budget)
        self._config = config
        self._speculation = speculation
        self._admission = AdmissionQueue(self.cache_managers, config.batch_size)
        self._output_queues: set[OutputQueue] = set()  # of the calls that may be unfinished
        self._prefill_step_counter = itertools.count(1)

    @property
    def is_idle(self) -> bool:
        """Whether `remove_finished_requests` last left no call, and none was added since."""
        return not self._output_queues

    def add_sequences(self, sequences: Sequence[SequenceState]) -> None:
        self._output_queues.update(sequence.request.output_queue for sequence in sequences)
        self._admission.add_sequences(sequences)
        if len(self.token_buckets.enabled) < len(self.token_buckets.sizes):
            self._enable_token_buckets()

    def list_unfinished_sequences(self) -> list[SequenceState]:
        """Returns the running and waiting sequences that need another step."""
        running = self._admission.get_running_sequences()
        running = [sequence for sequence in running if sequence.needs_step]
        return [*running, *self._admission.iter_waiting_sequences()]

    def schedule(self, in_flight_batch: InputBatch | None = None) -> SchedulerOutput:
        """Returns the next work for the model runner, and advances the sequences that it includes.

        The caller reports back on a `DraftBatch` with `schedule_verification`, and on an
        `InputBatch` with `update_from_output`.

        Args:
            in_flight_batch: The batch that is dispatched but whose outputs are not yet fetched.

        Returns:
            An output with no batch if there is no work, or if the next step depends on the outputs
            of `in_flight_batch`.
        """
        if in_flight_batch and in_flight_batch.verifies_drafts:
            return SchedulerOutput()
        self._admission.release_finished_sequences()
        page_copies = self._admission.admit_sequences()
        return SchedulerOutput(page_copies, self._schedule_running_sequences(in_flight_batch))

    def schedule_verification(
        self, draft_batch: DraftBatch, draft_token_ids: Sequence[Sequence[int]]
    ) -> InputBatch | None:
        """Returns the step that verifies the draft model's tokens for `draft_batch`."""
        assert self._speculation
        sequences = [row.sequence for row in draft_batch.rows]
        max_length = self._get_max_draft_length()
        drafts = self._speculation.select_model_drafts(sequences, draft_token_ids, max_length)
        return self._schedule_step(dict(zip(sequences, drafts, strict=True)))

    def update_from_output(
        self, batch: InputBatch, output: ModelRunnerOutput, elapsed_seconds: float = 0.0
    ) -> None:
        """Appends the sampled tokens of `batch` to their sequences, and updates the statistics.

        A row that was scheduled before its sequence's stop token was fetched is discarded.
        """
        _record_step_statistics(batch, output, elapsed_seconds)
        for row, token_ids in zip(batch.rows, output.sampled_token_ids, strict=True):
            if not row.sequence.is_finished:
                _update_sequence(row, token_ids, output)

    def abort_all_requests(self, message: str) -> None:
        """Fails every unfinished call with `message`."""
        for output_queue in self._output_queues:
            output_queue.fail(MoejaxError(message))

    def remove_finished_requests(self) -> None:
        """Releases the calls that have finished, and their pages if no other call remains."""
        self._output_queues = {queue for queue in self._output_queues if not queue.is_finished}
        self._admission.remove_finished_calls()
        if self.is_idle:
            self._admission.release_finished_sequences()
            self.token_buckets.reset_enabled()

    def _enable_token_buckets(self) -> None:
        """Enables the buckets that the unfinished sequences may need while an answer is running."""
        config = self._config
        sequences = self.list_unfinished_sequences()
        if len(sequences) > config.batch_size:
            self.token_buckets.enable_range(1, config.token_budget)
            return
        num_rows = min(len(sequences), config.max_slots)
        if len(sequences) > 1:
            prefilling = (sequence for sequence in sequences if sequence.is_prefill)
            prompts = {sequence.token_ids.tobytes(): sequence for sequence in prefilling}
            lengths = [sequence.num_uncomputed_tokens for sequence in prompts.values()]
            num_tokens = max([ceil_div(sum(lengths), config.dp_size), *lengths])
            num_tokens = max(min(num_tokens, config.chunk_size), num_rows)
            self.token_buckets.enable_range(num_tokens, num_tokens)
        if any(sequence.request.max_new_tokens > 1 for sequence in sequences):
            max_tokens = min(
                num_rows * (1 + config.num_draft_tokens), config.count_samples(num_rows)
            )
            self.token_buckets.enable_range(min(num_rows, 2), max_tokens)

    def _schedule_running_sequences(
        self, in_flight_batch: InputBatch | None
    ) -> InputBatch | DraftBatch | None:
        """Reserves the pages of the decode rows, and decides whether they have drafts."""
        for sequence in self._list_running_sequences(is_prefill=False):
            if sequence.status is SequenceStatus.RUNNING:
                self._admission.reserve_pages(sequence, 1)
        decoding = self._list_running_sequences(is_prefill=False)
        speculation = self._speculation if decoding else None
        max_length = self._get_max_draft_length() if speculation else 0

        if in_flight_batch:
            pending_samples = {
                row.sequence: SampleAddress(row.dp_rank, row.sample_index)
                for row in in_flight_batch.rows
                if row.samples_token
            }
            # A grammar and a draft both need the last token on the host.
            if any(sequence.request.constraint for sequence in pending_samples):
                return None
            if speculation and speculation.should_use_speculation(decoding, max_length):
                return None
            return self._schedule_step({}, pending_samples)
        if speculation and speculation.proposer.network is None:
            drafts = speculation.propose_drafts(decoding, max_length)
            return self._schedule_step(dict(zip(decoding, drafts, strict=True)))
        if speculation and speculation.should_use_speculation(decoding, max_length):
            rows, num_tokens = self._build_rows(dict.fromkeys(decoding, 1), {}, {})
            return DraftBatch(rows, self._select_token_bucket(num_tokens))
        return self._schedule_step({})

    def _schedule_step(
        self, drafts: _Drafts, pending_samples: Mapping[SequenceState, SampleAddress] | None = None
    ) -> InputBatch | None:
        """Batches the decode rows with their `drafts`, followed by prefill chunks."""
        drafts = {
            sequence: _truncate_draft_to_grammar(sequence, draft)
            for sequence, draft in drafts.items()
        }
        token_counts = dict.fromkeys(self._list_decode_rows(), 1)
        token_counts |= self._select_prefill_chunks(token_counts, drafts)
        token_counts = {  # reserving a chunk's pages may have preempted any of them
            sequence: count
            for sequence, count in token_counts.items()
            if sequence.status is SequenceStatus.RUNNING
        }
        if not token_counts:
            return None
        rows, num_tokens = self._build_rows(token_counts, drafts, pending_samples or {})
        batch = InputBatch(rows, self._select_token_bucket(num_tokens))
        for row in rows:
            row.sequence.advance_tokens(row.num_scheduled_tokens, samples_token=row.samples_token)
            ends_prompt = row.prompt_state_page is not None
            manager = self.cache_managers[row.dp_rank]
            manager.record_step(row.sequence, row.start_position, ends_prompt)
        return batch

    def _select_prefill_chunks(
        self, decoding: Mapping[SequenceState, int], drafts: _Drafts
    ) -> dict[SequenceState, int]:
        """Divides what the decode rows leave of the budget among prompts, and reserves pages.

        Calls take turns, and a call's prompts go in order of admission.
        """
        prefilling = self._list_running_sequences(is_prefill=True)
        if not prefilling:
            return {}
        token_budget = self._config.token_budget
        if self._is_answer_in_progress():
            token_budget = max(self.token_buckets.enabled)
        budgets = [token_budget] * self._config.dp_size
        for sequence in decoding:
            budgets[sequence.dp_rank] -= 1 + len(drafts.get(sequence, ()))
        budgets = [min(budget, self._config.chunk_size) for budget in budgets]

        chunk_lengths = {}
        prefilling.sort(key=lambda sequence: sequence.request.output_queue.last_prefill_step)
        for sequence in prefilling:
            if budgets[sequence.dp_rank] > 0 and sequence.status is SequenceStatus.RUNNING:
                length = min(sequence.num_uncomputed_tokens, budgets[sequence.dp_rank])
                self._admission.reserve_pages(sequence, length)
                chunk_lengths[sequence] = length
                budgets[sequence.dp_rank] -= max(length, 1)
                sequence.request.output_queue.last_prefill_step = next(self._prefill_step_counter)
        return chunk_lengths

    def _build_rows(
        self,
        token_counts: Mapping[SequenceState, int],
        drafts: _Drafts,
        pending_samples: Mapping[SequenceState, SampleAddress],
    ) -> tuple[list[ScheduledRow], int]:
        """Returns a row for each sequence, and the number of tokens on the fullest rank."""
        rows = []
        row_counts = [0] * self._config.dp_size
        token_indices = [0] * self._config.dp_size
        sample_indices = [0] * self._config.dp_size
        for sequence, num_tokens in token_counts.items():
            dp_rank = sequence.dp_rank
            manager = self.cache_managers[dp_rank]
            samples_token = num_tokens == sequence.num_uncomputed_tokens
            ends_prompt = samples_token and not sequence.num_output_tokens
            row = ScheduledRow(
                sequence=sequence,
                dp_rank=dp_rank,
                row_index=row_counts[dp_rank],
                token_index=token_indices[dp_rank],
                sample_index=sample_indices[dp_rank],
                block_tables=manager.get_block_tables(sequence),
                start_position=sequence.num_computed_tokens,
                num_scheduled_tokens=num_tokens,
                draft_token_ids=drafts.get(sequence, ()),
                is_prefill=sequence.is_prefill,
                samples_token=samples_token,
                prompt_state_page=manager.get_prompt_state_page(sequence) if ends_prompt else None,
                pending_sample=pending_samples.get(sequence) if samples_token else None,
            )
            rows.append(row)
            row_counts[dp_rank] += 1
            token_indices[dp_rank] += max(
                row.query_len, 1
            )  # so that no step has more rows than tokens
            sample_indices[dp_rank] += row.num_samples
        return rows, max(token_indices)

    def _select_token_bucket(self, num_tokens: int) -> int:
        if not self._is_answer_in_progress():
            self.token_buckets.enable_range(num_tokens, num_tokens)
        return self.token_buckets.select_enabled_bucket(num_tokens)

    def _is_answer_in_progress(self) -> bool:
        running = self._admission.get_running_sequences()
        return any(sequence.num_output_tokens for sequence in running)

    def _get_max_draft_length(self) -> int:
        """Returns the longest draft that every running sequence can have in one step."""
        num_rows = max(manager.num_running for manager in self.cache_managers)
        max_samples = self._config.count_samples(self.cache_managers[0].num_slots)
        return min(max_samples, max(self.token_buckets.enabled)) // num_rows - 1

    def _list_decode_rows(self) -> list[SequenceState]:
        """Returns the sequences that decode in this step.

        The sample that computed a shared prompt waits one step, in which the others draw their
        first tokens. A repeated call then has the same batches, so it rounds in the same way.
        """
        sampling_calls = {
            sequence.request.output_queue
            for sequence in self._list_running_sequences(is_prefill=True)
            if not sequence.num_uncomputed_tokens
        }
        return [
            sequence
            for sequence in self._list_running_sequences(is_prefill=False)
            if sequence.num_output_tokens > 1 or sequence.request.output_queue not in sampling_calls
        ]

    def _list_running_sequences(self, *, is_prefill: bool) -> list[SequenceState]:
        running = self._admission.get_running_sequences()
        return [sequence for sequence in running if sequence.is_prefill == is_prefill]


def _truncate_draft_to_grammar(sequence: SequenceState, draft: Sequence[int]) -> Sequence[int]:
    constraint = sequence.request.constraint
    return draft[: constraint.count_allowed_tokens(draft)] if constraint else draft


def _record_step_statistics(
    batch: InputBatch, output: ModelRunnerOutput, elapsed_seconds: float
) -> None:
    """Adds the step and its time to the statistics of each call that it advanced."""
    token_counts = collections.defaultdict[OutputQueue, dict[bool, int]](collections.Counter)
    for row in batch.rows:
        if not row.sequence.is_finished:
            token_counts[row.sequence.request.output_queue][row.is_prefill] += max(row.query_len, 1)
    for output_queue, counts_by_phase in token_counts.items():
        for is_prefill, count in counts_by_phase.items():
            share = count / sum(counts_by_phase.values())
            output_queue.get_phase_statistics(is_prefill=is_prefill).seconds += (
                share * elapsed_seconds
            )
        phase = output_queue.get_phase_statistics(is_prefill=True in counts_by_phase)
        phase.steps += 1
        phase.active_expert_count += output.active_expert_count


def _update_sequence(
    row: ScheduledRow, sampled_token_ids: Sequence[int | None], output: ModelRunnerOutput
) -> None:
    """Appends the row's sampled tokens, up to the first that differs from its draft token."""
    sequence = row.sequence
    params = sequence.request.sampling_params
    output_queue = sequence.request.output_queue
    phase = output_queue.get_phase_statistics(is_prefill=row.is_prefill)
    phase.tokens += row.num_scheduled_tokens
    output_queue.statistics.drafted += len(row.draft_token_ids)

    if output.prompt_logprobs and params.prompt_logprobs is not None:
        prompt_logprobs = [
            output.prompt_logprobs.get_logprob(row.dp_rank, column, token, params.prompt_logprobs)
            for column, token in enumerate(row.get_prompt_targets(), row.token_index)
        ]
        sequence.set_prompt_logprobs(row.start_position, prompt_logprobs)

    draft_token_ids = [*row.draft_token_ids, None]  # no draft token matches the last sample
    for offset, token in enumerate(sampled_token_ids):
        if token is None:
            output_queue.fail(MoejaxError(NON_FINITE_LOGITS_MESSAGE))
            return
        if row.samples_token:
            logprob = None
            if output.logprobs and params.logprobs is not None:
                column = row.sample_index + offset
                logprob = output.logprobs.get_logprob(row.dp_rank, column, token, params.logprobs)
            sequence.append_token(token, logprob)
        if sequence.is_finished or token != draft_token_ids[offset]:
            return
        sequence.accept_draft_token()
        output_queue.statistics.accepted += 1
        phase.tokens += 1
