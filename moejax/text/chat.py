"""The interface of a chat format, which renders conversations and parses replies."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from moejax.text.conversation import Conversation, ToolCall
from moejax.text.vocabulary import Detokenizer, Vocabulary

# Consecutive spans of token ids, each with whether it is included in the loss.
type MaskedSpans = list[tuple[list[int], bool]]


class DeltaMessage(NamedTuple):
    """What one or more tokens add to the assistant's reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    defects: tuple[str, ...] = ()  # descriptions of the model's violations of its format
    language: str = ""  # the detected language of a transcript

    def append_delta(self, other: DeltaMessage) -> DeltaMessage:
        """Returns this delta followed by `other`."""
        return DeltaMessage(
            self.text + other.text,
            self.reasoning + other.reasoning,
            self.tool_calls + other.tool_calls,
            self.defects + other.defects,
            self.language + other.language,
        )


class OutputParser:
    """Parses a reply as it streams. This base class treats all of it as answer text."""

    special_token_ids: Collection[int] = ()  # the tokens that the parser excludes from the text

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._detokenizer = Detokenizer(vocabulary)

    def add_token(self, token: int) -> DeltaMessage:
        """Returns what `token` adds to the reply. Undecided text is buffered."""
        return DeltaMessage(self._detokenizer.add_token(token))

    def flush(self) -> DeltaMessage:
        """Returns all buffered output."""
        return DeltaMessage(self._detokenizer.flush())

    def finish(self, *, is_truncated: bool) -> DeltaMessage:
        """Ends the reply. `is_truncated` is True if the token limit ended it, and not the model."""
        return self.flush()


class ChatFormat(Protocol):
    """The way in which a model represents conversations as tokens."""

    stop_tokens: frozenset[int]  # the ids that end a reply

    def render_prompt(self, conversation: Conversation) -> list[int]:
        """Returns the tokens of `conversation`, followed by the start of the assistant's reply."""

    def render_training_spans(self, conversation: Conversation) -> MaskedSpans:
        """Returns the tokens of a training conversation, which ends with an assistant message."""

    def build_grammar(self, conversation: Conversation) -> str:
        """Returns the llguidance Lark grammar of the replies that the schema and tools allow."""

    def create_parser(self, conversation: Conversation) -> OutputParser:
        """Returns a parser for one reply to `conversation`."""


def split_text_at_delimiter(text: str, delimiters: Sequence[str]) -> tuple[str, str, bool]:
    """Splits streamed `text` before the first of `delimiters`.

    Returns:
        The text before the delimiter, the remainder, and whether a delimiter was found. If none
        was found, the remainder is the longest suffix that later text could complete to one.
    """
    indices = [index for index in map(text.find, delimiters) if index >= 0]
    if indices:
        return text[: min(indices)], text[min(indices) :], True
    max_length = max(map(len, delimiters), default=0)
    for index in range(max(len(text) - max_length, 0), len(text)):
        if any(delimiter.startswith(text[index:]) for delimiter in delimiters):
            return text[:index], text[index:], False
    return text, "", False
