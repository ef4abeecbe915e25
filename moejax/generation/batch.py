"""The records that pass between the scheduler and the model runner. They hold no device array."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from moejax.generation.kv_cache_manager import CopyPages
from moejax.generation.outputs import Logprob
from moejax.generation.sequence import SequenceState
from moejax.layers.kv_cache import CacheGroup


class SampleAddress(NamedTuple):
    """Locates a sample among the logit rows of a step."""

    dp_rank: int
    sample_index: int


class ScheduledRow(NamedTuple):
    """The part of a step that advances one sequence.

    Attributes:
        sequence: The sequence.
        dp_rank: The data-parallel rank that computes the row.
        row_index: Its index among that rank's rows.
        token_index: The index of its first token among that rank's tokens.
        sample_index: The index of its first sample among that rank's samples.
        block_tables: Its pages in each group, from the first that it reads.
        start_position: The position of the row's first token.
        num_scheduled_tokens: The number of the sequence's tokens that the step computes. It is 0
            if the whole prompt is cached.
        draft_token_ids: The draft tokens that follow those.
        is_prefill: Whether the row is part of a prefill.
        samples_token: Whether the step samples a token, which is false in the middle of a prompt.
        prompt_state_page: If the row samples the first token, the page to which it writes the
            prompt's final hidden state or, if it has no tokens, from which it reads that.
        pending_sample: If the row's last token is not yet fetched, its sample in the previous step.
    """

    sequence: SequenceState
    dp_rank: int
    row_index: int
    token_index: int
    sample_index: int
    block_tables: dict[CacheGroup, array[int]]
    start_position: int
    num_scheduled_tokens: int
    draft_token_ids: Sequence[int]
    is_prefill: bool
    samples_token: bool
    prompt_state_page: int | None = None
    pending_sample: SampleAddress | None = None

    @property
    def end_position(self) -> int:
        return self.start_position + self.num_scheduled_tokens

    @property
    def query_len(self) -> int:
        return self.num_scheduled_tokens + len(self.draft_token_ids)

    @property
    def num_samples(self) -> int:
        """The number of its logit rows. In the middle of a prompt, one is checked to be finite."""
        return 1 + len(self.draft_token_ids)

    def get_prompt_targets(self) -> Sequence[int]:
        """Returns the prompt token that follows each scheduled token, if those are scored."""
        sequence = self.sequence
        if not sequence.request.needs_prompt_logprobs:
            return ()
        stop = min(self.end_position + 1, sequence.num_prompt_tokens)
        return sequence.token_ids[self.start_position + 1 : stop]


class InputBatch(NamedTuple):
    """One step of the model, with any mixture of decode rows and prefill chunks.

    Attributes:
        rows: The rows, in ascending order within each rank.
        token_bucket: The padded number of tokens on each rank.
    """

    rows: list[ScheduledRow]
    token_bucket: int

    @property
    def verifies_drafts(self) -> bool:
        return any(row.draft_token_ids for row in self.rows)


class DraftBatch(NamedTuple):
    """One run of the draft model, which continues each row from its sequence's last token.

    Attributes:
        rows: The rows, each of which has that one token.
        token_bucket: The bucket of a step that has only these rows.
    """

    rows: list[ScheduledRow]
    token_bucket: int


class SchedulerOutput(NamedTuple):
    """What the model runner does next.

    Attributes:
        page_copies: Copies that initialize the pages of new sequences. They run first.
        batch: The batch to run, or None if nothing can be dispatched now.
    """

    page_copies: Sequence[CopyPages] = ()
    batch: InputBatch | DraftBatch | None = None


class LogprobArrays(NamedTuple):
    """The log-probabilities of a step's tokens, and of the most likely tokens at each position."""

    token_logprobs: Float[np.ndarray, "dp_size columns"]
    top_logprobs: Float[np.ndarray, "dp_size columns top"]
    top_token_ids: Int[np.ndarray, "dp_size columns top"]

    def get_logprob(self, dp_rank: int, column: int, token: int, top_count: int) -> Logprob:
        """Returns the entry for `token`, with the `top_count` most likely tokens."""
        top_token_ids = self.top_token_ids[dp_rank, column, :top_count].tolist()
        top_logprobs = self.top_logprobs[dp_rank, column, :top_count].tolist()
        top = dict(zip(top_token_ids, top_logprobs, strict=True))
        return Logprob(token, float(self.token_logprobs[dp_rank, column]), top)


class ModelRunnerOutput(NamedTuple):
    """The results of one step, on the host.

    Attributes:
        sampled_token_ids: For each of `InputBatch.rows`, the token that was sampled after its
            scheduled tokens, and then after each draft token. None marks non-finite logits.
        logprobs: The log-probabilities of those tokens by sample index, if a row needs them.
        prompt_logprobs: The log-probabilities of the prompt targets by token index, if a row needs
            them.
        active_expert_count: The distinct experts that were selected, summed over layers, if a row
            needs that count, and otherwise 0.
    """

    sampled_token_ids: list[list[int | None]]
    logprobs: LogprobArrays | None = None
    prompt_logprobs: LogprobArrays | None = None
    active_expert_count: int = 0
