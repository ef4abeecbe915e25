"""Speculative decoding: proposers of draft tokens, acceptance estimates, and the draft length.

Each draft token activates more experts, which increases the weight bytes that a step reads. The
cost model uses byte counts instead of measured latency, so the result is the same in every process
and every run.
"""

import abc
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from moejax.checkpoint.reader import CheckpointReader
from moejax.errors import MoejaxError
from moejax.files.paths import Source
from moejax.loading.dflash import load_draft_model, read_draft_config
from moejax.loading.memory import count_parameters, estimate_decode_step_bytes
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.models.base import LanguageModel
from moejax.models.draft import DraftNetwork
from moejax.utils.memory import count_bytes
from moejax.utils.validation import validate_integer

if TYPE_CHECKING:
    from moejax.generation.sequence import SequenceState

DraftSource = Source | Callable[[list[int]], Sequence[int]] | None

_NGRAM_DRAFT = "lookup"
_MTP_DRAFT = "mtp"
_DEFAULT_MATCH_LENGTH = 8  # for a proposer that reports no confidence of its own

_MAX_NGRAM_LENGTH = 32
_MAX_TIED_MATCHES = 64
_TIE_BREAK_WINDOW = 18  # tokens before a match that are compared to break a tie
_TOKEN_ID_BITS = 21

# The prior acceptance rate of a draft token, indexed by the bit length of its match length.
_PRIOR_ACCEPTANCE_RATES = (0.1, 0.2, 0.4, 0.65, 0.85, 0.92, 0.96)
_PRIOR_WEIGHT = 4  # in draft tokens
# Applied at every output token, so that a proposer that was disabled is tried again.
_DECAY = 0.995
# Applied at every draft token, because a text may change from prose to a quotation.
_RECENCY_WEIGHT = 0.97

# The multiply-adds that a device performs in the time that it takes to read one byte.
_CPU_OPERATIONS_PER_BYTE = 10
_ACCELERATOR_OPERATIONS_PER_BYTE = 100
# n tokens of one sequence activate as many experts as n ** exponent tokens of different sequences.
_EXPERT_DIVERSITY_EXPONENT = 0.65
# The relative cost of a verification step, which waits for the host and has padding.
_VERIFICATION_OVERHEAD = 1.15


class DraftProposal(NamedTuple):
    """The draft tokens for one sequence.

    Attributes:
        token_ids: The proposed continuation.
        match_length: The confidence, as an equivalent number of consecutive accepted tokens.
    """

    token_ids: Sequence[int] = ()
    match_length: int = 0


class Proposer:
    """A source of draft tokens.

    Attributes:
        max_draft_tokens: The maximum length of a proposal.
        network: The draft model, which runs on the devices, or None for a `HostProposer`.
    """

    max_draft_tokens = 15
    network: DraftNetwork | None = None


class DraftModelProposer(Proposer):
    """Proposes the tokens of a draft model, which `ModelRunner.run_draft_model` runs."""

    def __init__(self, network: DraftNetwork) -> None:
        self.network = network
        self.max_draft_tokens = network.num_draft_tokens


class HostProposer(Proposer, abc.ABC):
    """A proposer that runs in Python, whose cost is taken to be zero."""

    @abc.abstractmethod
    def propose_tokens(self, token_ids: Sequence[int]) -> DraftProposal:
        """Returns a continuation of `token_ids`."""


class NgramProposer(HostProposer):
    """Finds the longest earlier match of the last tokens, and proposes what followed it."""

    def propose_tokens(self, token_ids: Sequence[int]) -> DraftProposal:
        tokens = np.array(token_ids)
        match_ends, ngram_length = _find_longest_matches(tokens)
        if not match_ends.size:
            return DraftProposal()
        # In a text that is being edited, the tokens before a change match too. That breaks ties.
        match_ends = match_ends[::-1][:_MAX_TIED_MATCHES]
        match_trigrams = _encode_trigrams(tokens, match_ends - ngram_length)
        suffix_trigrams = _encode_trigrams(tokens, len(tokens) - 1 - ngram_length)
        overlaps = np.isin(match_trigrams, suffix_trigrams).sum(axis=1)
        overlaps[match_ends >= len(tokens) - _TIE_BREAK_WINDOW] = 0  # the two windows intersect

        continuation = tokens[match_ends[overlaps.argmax()] + 1 :][: self.max_draft_tokens]
        repeated = np.resize(continuation, self.max_draft_tokens)  # a short one is periodic
        return DraftProposal(repeated.tolist(), ngram_length + int(overlaps.max()) // 2)


class CallableProposer(HostProposer):
    """Proposes what a user's function returns for the tokens so far."""

    def __init__(self, function: Callable[[list[int]], Sequence[int]], vocab_size: int) -> None:
        self._function = function
        self._max_token_id = vocab_size - 1

    def propose_tokens(self, token_ids: Sequence[int]) -> DraftProposal:
        draft_token_ids = [
            validate_integer("a draft token", token, minimum=0, maximum=self._max_token_id)
            for token in self._function(list(token_ids))[: self.max_draft_tokens]
        ]
        return DraftProposal(draft_token_ids, _DEFAULT_MATCH_LENGTH)


def build_proposer(draft: DraftSource, model: LanguageModel) -> Proposer | None:
    """Returns the proposer for `Engine`'s `draft` option, and loads any draft model."""
    if draft is None:
        return None
    if callable(draft):
        return CallableProposer(draft, model.config.vocab_size)
    _validate_draft_type(draft)
    if draft == _NGRAM_DRAFT:
        return NgramProposer()
    if draft == _MTP_DRAFT:
        return DraftModelProposer(_get_mtp_network(model))
    return DraftModelProposer(load_draft_model(draft, model))


def is_draft_checkpoint(draft: DraftSource) -> bool:
    """Returns whether `draft` names a draft model that has to be loaded."""
    return not (draft is None or callable(draft) or draft in (_NGRAM_DRAFT, _MTP_DRAFT))


def validate_draft(draft: DraftSource, checkpoint: ModelCheckpoint, num_layers: int | None) -> None:
    """Rejects a draft that does not match `checkpoint`, without reading any weights.

    Args:
        draft: `Engine`'s `draft` option.
        checkpoint: The target model's checkpoint.
        num_layers: The number of its layers that will be loaded, or None for all.
    """
    if draft is None or callable(draft):
        return
    _validate_draft_type(draft)
    if draft == _MTP_DRAFT:
        _get_mtp_network(checkpoint.unsharded_abstract_model)
    elif draft != _NGRAM_DRAFT:
        target_config = checkpoint.config.truncate_layers(num_layers)
        read_draft_config(CheckpointReader(draft, headers_only=True), target_config)


class AcceptanceEstimator:
    """Estimates the acceptance rates of one sequence's draft tokens, by match length.

    A proposal is compared with the output tokens that follow, even if no step verified it.
    """

    def __init__(self) -> None:
        self.proposal = DraftProposal()
        self._accepted_counts = [0.0] * len(_PRIOR_ACCEPTANCE_RATES)
        self._proposed_counts = [0.0] * len(_PRIOR_ACCEPTANCE_RATES)

    def estimate_acceptance(self, proposal: DraftProposal) -> list[float]:
        """Returns, for each draft token, the probability that it and all before it are accepted."""
        probability = 1.0
        probabilities = []
        for offset in range(len(proposal.token_ids)):
            bucket = _get_bucket_index(proposal.match_length + offset)
            prior_count = _PRIOR_WEIGHT * _PRIOR_ACCEPTANCE_RATES[bucket]
            accepted_count = self._accepted_counts[bucket] + prior_count
            probability *= accepted_count / (self._proposed_counts[bucket] + _PRIOR_WEIGHT)
            probabilities.append(probability)
        return probabilities

    def update_counts(self, token: int) -> None:
        """Compares an output token with the next token of the current proposal."""
        self._accepted_counts = [_DECAY * count for count in self._accepted_counts]
        self._proposed_counts = [_DECAY * count for count in self._proposed_counts]
        token_ids, match_length = self.proposal
        if not token_ids:
            return
        bucket = _get_bucket_index(match_length)
        self._proposed_counts[bucket] = _RECENCY_WEIGHT * self._proposed_counts[bucket] + 1
        self._accepted_counts[bucket] *= _RECENCY_WEIGHT
        if token_ids[0] == token:
            self._accepted_counts[bucket] += 1
            self.proposal = DraftProposal(token_ids[1:], match_length + 1)
        else:
            self.proposal = DraftProposal()


class DecodeCosts(NamedTuple):
    """The costs of a decode step in bytes read. Arithmetic counts as the equivalent bytes.

    Attributes:
        dense_weights: The weights that every step reads.
        expert_weights: The weights of all experts.
        inactive_expert_fraction: The fraction of the experts that one token does not select.
        per_token: The arithmetic for one token.
        draft_model_weights: The weights that a run of the draft model reads.
        draft_model_per_row: The draft model's arithmetic for one sequence.
    """

    dense_weights: float
    expert_weights: float
    inactive_expert_fraction: float
    per_token: float
    draft_model_weights: float = 0.0
    draft_model_per_row: float = 0.0

    @classmethod
    def from_model(cls, model: LanguageModel, network: DraftNetwork | None) -> DecodeCosts:
        num_experts = model.config.num_local_experts
        top_k = model.config.num_experts_per_tok
        is_cpu = model.context.mesh_layout.is_cpu
        intensity = _CPU_OPERATIONS_PER_BYTE if is_cpu else _ACCELERATOR_OPERATIONS_PER_BYTE
        dense_bytes = estimate_decode_step_bytes(model, 0)
        costs = cls(
            dense_weights=dense_bytes,
            expert_weights=estimate_decode_step_bytes(model, num_experts) - dense_bytes,
            inactive_expert_fraction=1 - top_k / max(num_experts, 1),
            per_token=estimate_decode_step_bytes(model, top_k, count_parameters) / intensity,
        )
        if network is None:
            return costs
        head = network.lm_head or model.lm_head or model.model.embed_tokens
        head_bytes = network.num_head_passes * count_bytes(head)
        operations = network.block_size * count_parameters([network.layers, head])
        return costs._replace(
            draft_model_weights=count_bytes(network.layers) + head_bytes,
            draft_model_per_row=operations / intensity,
        )


class SpeculationPolicy:
    """Selects the number of draft tokens to verify in each decode step.

    In its methods, `sequences` are the rows of the step, and `max_length` is the most draft
    tokens that the step has space for in each.
    """

    def __init__(self, proposer: Proposer, costs: DecodeCosts) -> None:
        self.proposer = proposer
        self._costs = costs

    def should_use_speculation(self, sequences: Sequence[SequenceState], max_length: int) -> bool:
        """Returns whether verifying drafts is expected to be faster than an ordinary step.

        It runs no draft model, and assumes a typical proposal instead. It does run a host
        proposer, whose proposals are kept to update the acceptance estimates.
        """
        if isinstance(self.proposer, HostProposer):
            return any(self.propose_drafts(sequences, max_length))
        proposal = DraftProposal([0] * self.proposer.max_draft_tokens, _DEFAULT_MATCH_LENGTH)
        proposals = [proposal] * len(sequences)
        costs = self._costs
        drafting_cost = costs.draft_model_weights + len(sequences) * costs.draft_model_per_row
        return any(self._select_draft_lengths(sequences, proposals, max_length, drafting_cost))

    def propose_drafts(
        self, sequences: Sequence[SequenceState], max_length: int
    ) -> list[Sequence[int]]:
        """Runs the host proposer, and returns the draft tokens to verify for each sequence."""
        assert isinstance(self.proposer, HostProposer)
        proposals = [self.proposer.propose_tokens(sequence.token_ids) for sequence in sequences]
        return self._truncate_proposals(sequences, proposals, max_length)

    def select_model_drafts(
        self,
        sequences: Sequence[SequenceState],
        draft_token_ids: Sequence[Sequence[int]],
        max_length: int,
    ) -> list[Sequence[int]]:
        """Returns the part of the draft model's tokens to verify for each sequence."""
        proposals = [DraftProposal(tokens, _DEFAULT_MATCH_LENGTH) for tokens in draft_token_ids]
        return self._truncate_proposals(sequences, proposals, max_length)

    def _truncate_proposals(
        self,
        sequences: Sequence[SequenceState],
        proposals: Sequence[DraftProposal],
        max_length: int,
    ) -> list[Sequence[int]]:
        for sequence, proposal in zip(sequences, proposals, strict=True):
            sequence.set_draft_proposal(proposal)
        lengths = self._select_draft_lengths(sequences, proposals, max_length, drafting_cost=0)
        return [
            proposal.token_ids[:length] for proposal, length in zip(proposals, lengths, strict=True)
        ]

    def _select_draft_lengths(
        self,
        sequences: Sequence[SequenceState],
        proposals: Sequence[DraftProposal],
        max_length: int,
        drafting_cost: float,
    ) -> list[int]:
        """Adds draft tokens in order of probability, and returns the fastest set of lengths."""
        num_rows = len(sequences)
        best_lengths = [0] * num_rows
        candidates = []
        for row_index, (sequence, proposal) in enumerate(zip(sequences, proposals, strict=True)):
            num_remaining = sequence.request.max_new_tokens - sequence.num_output_tokens - 1
            probabilities = sequence.acceptance_estimator.estimate_acceptance(proposal)
            probabilities = probabilities[: min(max_length, num_remaining)]
            candidates += [(probability, row_index) for probability in probabilities]

        best_speed = num_rows / self._estimate_cost(num_rows, num_rows)
        lengths = [0] * num_rows
        num_tokens = num_rows
        expected_tokens = float(num_rows)
        independent_tokens = float(num_rows)
        for probability, row_index in sorted(candidates, reverse=True):
            lengths[row_index] += 1
            length = lengths[row_index]
            num_tokens += 1
            expected_tokens += probability
            exponent = _EXPERT_DIVERSITY_EXPONENT
            independent_tokens += (length + 1) ** exponent - length**exponent
            step_cost = _VERIFICATION_OVERHEAD * self._estimate_cost(num_tokens, independent_tokens)
            speed = expected_tokens / (step_cost + drafting_cost)
            if speed > best_speed:
                best_speed = speed
                best_lengths = lengths.copy()
        return best_lengths

    def _estimate_cost(self, num_tokens: int, independent_tokens: float) -> float:
        """Returns the cost of a step that selects as many experts as `independent_tokens` would."""
        costs = self._costs
        active_fraction = 1 - costs.inactive_expert_fraction**independent_tokens
        weight_bytes = costs.dense_weights + costs.expert_weights * active_fraction
        return weight_bytes + num_tokens * costs.per_token


def _find_longest_matches(tokens: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns the end indices of the longest earlier matches of a suffix, and their length."""
    match_ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    length = 1
    while match_ends.size and length < min(_MAX_NGRAM_LENGTH, len(tokens) - 1):
        extends = (match_ends >= length) & (tokens[match_ends - length] == tokens[-1 - length])
        if not extends.any():
            break
        match_ends = match_ends[extends]
        length += 1
    return match_ends, length


def _encode_trigrams(tokens: np.ndarray, end_indices: np.ndarray | int) -> np.ndarray:
    """Returns each trigram in the window that ends at each of `end_indices`, as one integer."""
    indices = np.add.outer(end_indices, -np.arange(_TIE_BREAK_WINDOW))
    window = tokens.take(indices, mode="clip").astype(np.int64)
    bigrams = window[..., 2:] << _TOKEN_ID_BITS | window[..., 1:-1]
    return bigrams << _TOKEN_ID_BITS | window[..., :-2]


def _get_bucket_index(match_length: int) -> int:
    return min(match_length.bit_length(), len(_PRIOR_ACCEPTANCE_RATES) - 1)


def _validate_draft_type(draft: Any) -> None:
    if not isinstance(draft, str | os.PathLike):
        raise MoejaxError(
            f'draft must be "{_NGRAM_DRAFT}", "{_MTP_DRAFT}", a checkpoint or a function, '
            f"got {draft!r:.80}"
        )


def _get_mtp_network(model: LanguageModel) -> DraftNetwork:
    if not model.mtp:
        raise MoejaxError(
            f'draft="{_MTP_DRAFT}" is unavailable: '
            "the checkpoint has no multi-token-prediction layers"
        )
    return model.mtp
