"""The results of generation, and the conversion of a sequence's tokens into them."""

import collections
import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from moejax.errors import MoejaxError
from moejax.text.chat import DeltaMessage, OutputParser, split_text_at_delimiter
from moejax.text.conversation import ToolCall

_MAX_UNREAD_PIECES = 64
_MAX_UNREAD_PIECES_PER_SEQUENCE = 16  # the tokens of one step with drafts

FinishReason = Literal["stop", "length", "tool_calls"]


class Logprob(NamedTuple):
    """The log-probability of one token, before any temperature, top-k, top-p or schema.

    Attributes:
        token: The token id.
        logprob: The natural logarithm of its probability.
        top: The log-probabilities of the most likely tokens at this position, by token id, in
            descending order.
    """

    token: int
    logprob: float
    top: dict[int, float]


@dataclasses.dataclass(frozen=True)
class Piece:
    """One new token of a completion, with the text that became final with it.

    Attributes:
        index: Index of the completion: the prompt's index times `n`, plus the sample's index.
        token: The token id. It is None only when a prompt is scored with `max_tokens=0`.
        text: New text of the answer. It is empty while a character or a possible stop string is
            incomplete.
        reasoning: New text of the model's reasoning.
        finish_reason: "stop", "length" or "tool_calls" in a completion's last piece, else None.
        tool_calls: The tool calls that this token completed.
        defects: The violations of the chat format that were detected at this token.
        logprob: The token's log-probability, if `logprobs` was set.
        prompt_logprobs: In a completion's first piece, the prompt's log-probabilities, if
            `prompt_logprobs` was set.
        reused: In a completion's first piece, the number of prompt tokens in the prefix cache.
        language: The language of a transcript, in the one piece that determines it.
    """

    index: int
    token: int | None
    text: str
    reasoning: str
    finish_reason: FinishReason | None
    tool_calls: tuple[ToolCall, ...] = ()
    defects: tuple[str, ...] = ()
    logprob: Logprob | None = None
    prompt_logprobs: tuple[Logprob, ...] = ()
    reused: int = dataclasses.field(default=0, compare=False)
    language: str = ""


@dataclasses.dataclass
class Completion:
    """The complete output for one sample of a prompt.

    Attributes:
        tokens: The generated token ids, including any stop token.
        text: The answer, without the stop token or stop string.
        reasoning: The model's reasoning, if its chat format separates that from the answer.
        finish_reason: "stop", "length" or "tool_calls".
        tool_calls: The tool calls in the reply.
        defects: Descriptions of the model's violations of its chat format.
        logprobs: The log-probability of each generated token, if `logprobs` was set.
        prompt_logprobs: The log-probability of each prompt token from the second on, if
            `prompt_logprobs` was set.
        reused: The number of prompt tokens that were in the prefix cache.
        language: The language of a transcript.
    """

    tokens: list[int] = dataclasses.field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    finish_reason: FinishReason = "length"
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    defects: list[str] = dataclasses.field(default_factory=list)
    logprobs: list[Logprob] = dataclasses.field(default_factory=list)
    prompt_logprobs: list[Logprob] = dataclasses.field(default_factory=list)
    reused: int = dataclasses.field(default=0, compare=False)
    language: str = ""

    @classmethod
    def from_pieces(cls, pieces: Sequence[Piece]) -> Completion:
        """Concatenates the pieces of one completion.

        Args:
            pieces: Pieces with the same `index`, in the order in which they were generated.

        Returns:
            The completion. Its `finish_reason` is "length" if the last piece has none.
        """
        finish_reason = pieces[-1].finish_reason if pieces else None
        return cls(
            tokens=[piece.token for piece in pieces if piece.token is not None],
            text="".join(piece.text for piece in pieces),
            reasoning="".join(piece.reasoning for piece in pieces),
            finish_reason=finish_reason or "length",
            tool_calls=[call for piece in pieces for call in piece.tool_calls],
            defects=[defect for piece in pieces for defect in piece.defects],
            logprobs=[piece.logprob for piece in pieces if piece.logprob],
            prompt_logprobs=[logprob for piece in pieces for logprob in piece.prompt_logprobs],
            reused=sum(piece.reused for piece in pieces),
            language="".join(piece.language for piece in pieces),
        )

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant message, to append to its conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        return message

    def to_dict(self) -> dict[str, Any]:
        """Converts the completion to JSON types.

        Returns:
            `tokens`, `text`, `reasoning` and `finish_reason`, followed by those of `tool_calls`,
            `defects` and `language` that are not empty.
        """
        fields = {
            "tokens": self.tokens,
            "text": self.text,
            "reasoning": self.reasoning,
            "finish_reason": self.finish_reason,
        }
        optional_fields = {
            "tool_calls": self.message.get("tool_calls"),
            "defects": self.defects,
            "language": self.language,
        }
        return fields | {name: value for name, value in optional_fields.items() if value}


@dataclasses.dataclass
class PhaseStatistics:
    """Totals over the prefill steps, or the decode steps, in which one call took part.

    A step in which the call has rows of both kinds counts as a prefill step, and its time is
    divided in proportion to their tokens.

    Attributes:
        tokens: The number of the call's tokens that these steps computed.
        steps: The number of steps.
        seconds: The time during which one of the steps was in flight. It includes compilation,
            and any pause of the caller between two steps, because the devices work through it.
        active_expert_count: The number of distinct experts that were selected, summed over layers
            and steps. It is 0 unless `Engine.count_active_experts` is true.
    """

    tokens: int = 0
    steps: int = 0
    seconds: float = 0.0
    active_expert_count: int = 0

    @property
    def tokens_per_second(self) -> float:
        """The throughput, or 0 if no step has run."""
        return self.tokens / self.seconds if self.seconds else 0.0


@dataclasses.dataclass
class Statistics:
    """The token counts and timings of one call.

    Attributes:
        prefill: Totals over the prefill steps.
        decode: Totals over the decode steps.
        reused: The number of prompt tokens that were in the prefix cache.
        drafted: The number of draft tokens that were verified.
        accepted: The number of draft tokens that were accepted.
        preempted: The number of times that a sequence was suspended, to free its pages or its slot.
    """

    prefill: PhaseStatistics = dataclasses.field(default_factory=PhaseStatistics)
    decode: PhaseStatistics = dataclasses.field(default_factory=PhaseStatistics)
    reused: int = 0
    drafted: int = 0
    accepted: int = 0
    preempted: int = 0


@dataclasses.dataclass(eq=False)
class OutputQueue:
    """Collects the pieces of all sequences of one call. The thread that runs a step adds to it.

    Attributes:
        num_unfinished: The number of sequences whose last piece has not been added.
        pieces: The pieces that the caller has not consumed.
        statistics: The call's token counts and timings.
        error: The error that ended the call, if any.
        is_cancelled: Whether the caller has cancelled the call.
        is_streamed: Whether the caller reads the pieces as they arrive, instead of at the end.
        last_prefill_step: The scheduler's count of prefill steps when it last prefilled a sequence
            of this call. Calls take turns in that order.
    """

    num_unfinished: int = 0
    pieces: collections.deque[Piece] = dataclasses.field(default_factory=collections.deque)
    statistics: Statistics = dataclasses.field(default_factory=Statistics)
    error: MoejaxError | None = None
    is_cancelled: bool = False
    is_streamed: bool = True
    last_prefill_step: int = 0

    @property
    def is_finished(self) -> bool:
        """Whether no more pieces will be added."""
        return not self.num_unfinished or self.is_cancelled or self.error is not None

    @property
    def is_stalled(self) -> bool:
        """Whether the caller has stopped reading, so that other calls should go first."""
        max_unread = _MAX_UNREAD_PIECES + _MAX_UNREAD_PIECES_PER_SEQUENCE * self.num_unfinished
        return self.is_streamed and len(self.pieces) > max_unread

    def add_piece(self, piece: Piece) -> None:
        self.pieces.append(piece)
        if piece.finish_reason:
            self.num_unfinished -= 1

    def cancel(self) -> None:
        self.is_cancelled = True

    def fail(self, error: MoejaxError) -> None:
        """Ends the call with `error`, unless it has already finished."""
        if not self.is_finished:
            self.error = error.with_traceback(None)  # the frames would keep the weights alive

    def get_phase_statistics(self, *, is_prefill: bool) -> PhaseStatistics:
        return self.statistics.prefill if is_prefill else self.statistics.decode


class OutputProcessor:
    """Detokenizes one sequence incrementally, and applies its stop conditions.

    Args:
        index: The `index` of every piece.
        parser: Converts tokens to text, reasoning and tool calls. None produces no text.
        max_tokens: The maximum number of tokens to output.
        stop_tokens: Token ids that finish the sequence.
        stop_strings: Strings that finish the sequence, and are excluded from its text.
    """

    def __init__(
        self,
        index: int,
        parser: OutputParser | None,
        max_tokens: int,
        stop_tokens: Collection[int],
        stop_strings: Sequence[str],
    ) -> None:
        self.index = index
        self._parser = parser
        self._num_remaining_tokens = max_tokens
        self._stop_tokens = stop_tokens
        self._stop_strings = stop_strings
        self._buffered_text = ""  # a suffix of the text that may begin a stop string
        self._has_tool_calls = False

    def process_token(
        self,
        token: int,
        *,
        logprob: Logprob | None = None,
        prompt_logprobs: tuple[Logprob, ...] = (),
        reused: int = 0,
    ) -> Piece:
        """Returns the piece for the next token. The keyword arguments become its fields."""
        if not self._num_remaining_tokens:  # the prompt was only scored
            return Piece(
                self.index, None, "", "", "length", prompt_logprobs=prompt_logprobs, reused=reused
            )
        self._num_remaining_tokens -= 1
        finish_reason: FinishReason | None = None
        if token in self._stop_tokens:
            finish_reason = "stop"
        elif not self._num_remaining_tokens:
            finish_reason = "length"

        delta = self._parse_token(token, finish_reason)
        self._has_tool_calls |= bool(delta.tool_calls)
        text, self._buffered_text, stop_string = split_text_at_delimiter(
            self._buffered_text + delta.text, self._stop_strings
        )
        if stop_string:
            finish_reason = "stop"
        elif finish_reason:
            text += self._buffered_text
        if finish_reason == "stop" and self._has_tool_calls:
            finish_reason = "tool_calls"
        return Piece(
            index=self.index,
            token=token,
            text=text,
            reasoning=delta.reasoning,
            finish_reason=finish_reason,
            tool_calls=delta.tool_calls,
            defects=delta.defects,
            logprob=logprob,
            prompt_logprobs=prompt_logprobs,
            reused=reused,
            language=delta.language,
        )

    def _parse_token(self, token: int, finish_reason: FinishReason | None) -> DeltaMessage:
        """Parses `token`. A stop token is skipped, unless it is part of the chat format."""
        delta = DeltaMessage()
        if self._parser is None:
            return delta
        if finish_reason != "stop" or token in self._parser.special_token_ids:
            delta = self._parser.add_token(token)
        if finish_reason:
            delta = delta.append_delta(self._parser.finish(is_truncated=finish_reason == "length"))
        return delta
