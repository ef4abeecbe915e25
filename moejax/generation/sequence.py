"""The state of one sequence, from its submission until it finishes."""

import dataclasses
import enum
import hashlib
from array import array
from collections.abc import Sequence

import numpy as np

from moejax.errors import MoejaxError
from moejax.generation.outputs import Logprob, OutputProcessor, OutputQueue
from moejax.generation.prefix_cache import KEY_DTYPE
from moejax.generation.sampling_params import SamplingParams
from moejax.generation.speculative import AcceptanceEstimator, DraftProposal
from moejax.models.multimodal import PlaceholderRange
from moejax.text.grammar.constraint import Constraint


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """What the caller specified for one sequence, and where its output goes.

    Attributes:
        sampling_params: The prompt's settings.
        max_new_tokens: The maximum number of tokens to sample, which is at least 1.
        seed: The entropy that, with a position, determines the random numbers for that position.
        output_processor: Converts the sequence's tokens to pieces.
        output_queue: Receives the pieces of every sequence of the call.
        constraint: The grammar matcher for structured output, if any.
        placeholder_ranges: The positions of the prompt's images and audio.
        count_active_experts: Whether the call's statistics include the active experts.
    """

    sampling_params: SamplingParams
    max_new_tokens: int
    seed: tuple[int, ...]
    output_processor: OutputProcessor
    output_queue: OutputQueue
    constraint: Constraint | None = None
    placeholder_ranges: Sequence[PlaceholderRange] = ()
    count_active_experts: bool = False

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.sampling_params.prompt_logprobs is not None


class SequenceStatus(enum.Enum):
    """The stages of a sequence. Preemption returns it from `RUNNING` to `WAITING`."""

    WAITING = enum.auto()  # it has no pages
    RUNNING = enum.auto()  # it has pages
    DRAINING = enum.auto()  # its last step is in flight, and its pages are released
    FINISHED = enum.auto()


class SequenceState:
    """Owns all mutable state of one sequence. Other modules change it only through its methods.

    The counters include steps that are dispatched but whose outputs are not yet fetched.

    Attributes:
        request: The caller's settings, and the destination of the output.
        status: The current stage.
        token_ids: The prompt, followed by the output tokens that have been fetched.
        num_prompt_tokens: The length of the prompt.
        num_output_tokens: The number of tokens sampled.
        num_computed_tokens: The number of tokens whose keys and values are in its pages.
        dp_rank: The data-parallel rank that has its pages.
        acceptance_estimator: The acceptance rates of this sequence's draft tokens.
    """

    def __init__(self, prompt_token_ids: Sequence[int], request: Request) -> None:
        self.request = request
        self.status = SequenceStatus.WAITING
        self.token_ids = array("i", prompt_token_ids)
        self.num_prompt_tokens = len(prompt_token_ids)
        self.num_output_tokens = 0
        self.num_computed_tokens = 0
        self.dp_rank = 0
        self.acceptance_estimator = AcceptanceEstimator()
        self._branch_positions: set[int] = set()
        self._num_reused_tokens: int | None = None  # set when it first runs
        self._prompt_logprobs: list[Logprob] = []

    @property
    def num_tokens(self) -> int:
        return self.num_prompt_tokens + self.num_output_tokens

    @property
    def max_num_tokens(self) -> int:
        return self.num_prompt_tokens + self.request.max_new_tokens

    @property
    def num_uncomputed_tokens(self) -> int:
        return self.num_tokens - self.num_computed_tokens

    @property
    def is_finished(self) -> bool:
        """Whether it has stopped, or its call has been cancelled or has failed."""
        return self.status is SequenceStatus.FINISHED or self.request.output_queue.is_finished

    @property
    def needs_step(self) -> bool:
        return not self.is_finished and self.num_output_tokens < self.request.max_new_tokens

    @property
    def is_prefill(self) -> bool:
        """Whether its next step computes its prompt, or recomputes tokens after a preemption."""
        return not self.num_output_tokens or self.num_uncomputed_tokens > 1

    @property
    def is_scoring_prompt(self) -> bool:
        """Whether some of its prompt's log-probabilities may still have to be computed."""
        return self.request.needs_prompt_logprobs and not self.num_output_tokens

    @property
    def can_reuse_prompt_state(self) -> bool:
        """Whether its next token can be sampled from the hidden state of an identical prompt."""
        return not self.num_output_tokens and not self.request.needs_prompt_logprobs

    @property
    def max_reusable_tokens(self) -> int:
        """The longest prefix whose outputs it does not need."""
        return len(self._prompt_logprobs) if self.is_scoring_prompt else self.num_tokens - 1

    def get_cache_key(self, num_tokens: int) -> bytes:
        """Returns the bytes that identify up to `num_tokens` leading tokens in the prefix cache.

        Placeholder tokens are all equal, so a hash of the file replaces the first of each range.
        """
        tokens = np.array(self.token_ids[:num_tokens], KEY_DTYPE)
        for start, digest in list_media_hashes(self.request.placeholder_ranges):
            content_hash = hashlib.blake2b(digest.encode(), digest_size=KEY_DTYPE.itemsize)
            tokens[start : start + 1] = int.from_bytes(content_hash.digest(), signed=True)
        return tokens.tobytes()

    # Status transitions.

    def enter_running_state(self, dp_rank: int, num_cached_tokens: int) -> None:
        """Moves from WAITING to RUNNING, with its first `num_cached_tokens` already computed."""
        assert self.status is SequenceStatus.WAITING
        self.status = SequenceStatus.RUNNING
        self.dp_rank = dp_rank
        self.num_computed_tokens = num_cached_tokens
        if self._num_reused_tokens is None:
            self._num_reused_tokens = num_cached_tokens
            self.request.output_queue.statistics.reused += num_cached_tokens

    def preempt(self) -> None:
        """Moves from RUNNING back to WAITING. It keeps its tokens, and resumes from them."""
        assert self.status is SequenceStatus.RUNNING
        self.status = SequenceStatus.WAITING
        self.num_computed_tokens = 0
        self._branch_positions.clear()
        self.request.output_queue.statistics.preempted += 1

    def leave_running_state(self) -> None:
        """Moves to DRAINING if the last token is still to be fetched, and otherwise to FINISHED."""
        self.status = SequenceStatus.FINISHED if self.is_finished else SequenceStatus.DRAINING

    # Updates when a step is scheduled.

    def advance_tokens(self, num_tokens: int, *, samples_token: bool) -> None:
        """Counts the tokens of a scheduled step. Draft tokens count only once they are accepted."""
        self.num_computed_tokens += num_tokens
        if samples_token:
            self.num_output_tokens += 1

    def set_draft_proposal(self, proposal: DraftProposal) -> None:
        """Sets the proposal with which the following output tokens are compared."""
        self.acceptance_estimator.proposal = proposal

    def add_branch_position(self, position: int) -> None:
        """Requests a cached prefix at `position`, where another prompt diverges from this one."""
        self._branch_positions.add(position)

    def pop_branch_positions(self) -> list[int]:
        """Removes and returns the branch positions that have been computed."""
        positions = sorted(
            position for position in self._branch_positions if position <= self.num_computed_tokens
        )
        self._branch_positions.difference_update(positions)
        return positions

    # Updates when the outputs of a step are fetched.

    def set_prompt_logprobs(self, start_position: int, logprobs: Sequence[Logprob]) -> None:
        """Stores the scores of a chunk, which a preemption may have caused to be recomputed."""
        self._prompt_logprobs[start_position : start_position + len(logprobs)] = logprobs

    def accept_draft_token(self) -> None:
        """Counts a draft token as computed, and the token after it as sampled."""
        self.num_computed_tokens += 1
        self.num_output_tokens += 1

    def append_token(self, token: int, logprob: Logprob | None) -> None:
        """Appends a sampled token, queues its piece, and finishes on a stop condition."""
        request = self.request
        is_first_token = len(self.token_ids) == self.num_prompt_tokens
        self.token_ids.append(token)
        self.acceptance_estimator.update_counts(token)
        if request.constraint:
            try:
                request.constraint.accept_token(token)
            except MoejaxError as error:
                request.output_queue.fail(error)
                return
        piece = request.output_processor.process_token(
            token,
            logprob=logprob,
            prompt_logprobs=tuple(self._prompt_logprobs) if is_first_token else (),
            reused=(self._num_reused_tokens or 0) if is_first_token else 0,
        )
        request.output_queue.add_piece(piece)
        if piece.finish_reason:
            self.status = SequenceStatus.FINISHED


def list_media_hashes(placeholder_ranges: Sequence[PlaceholderRange]) -> list[tuple[int, str]]:
    """Returns each range's start and content digest, since placeholder tokens are all equal."""
    return [
        (placeholder_range.start, placeholder_range.multimodal_input.digest)
        for placeholder_range in placeholder_ranges
    ]
