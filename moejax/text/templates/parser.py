"""Parses the streamed reply of a Jinja template's model into reasoning, answer and tool calls."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from moejax.text.chat import DeltaMessage, OutputParser, split_text_at_delimiter
from moejax.text.conversation import ARGUMENT_KEYS, FUNCTION_NAME, Conversation
from moejax.text.tool_calls.formats import CALL_CLOSERS
from moejax.text.tool_calls.parser import CallTextParser, Segment
from moejax.text.vocabulary import Vocabulary

_LOOKAHEAD = 64  # characters that decide whether a reply is a call without an opener
_BARE_CALL = re.compile(
    r"""\s*(?:```\w*\s*)?(?:\[\s*)?\{\s*["'](?:name|tool_name|tool_call_id|arguments)["']"""
)
_ARGUMENT_KEY = re.compile(rf"""["'](?:{"|".join(ARGUMENT_KEYS)})["']\s*:""")

# Text is buffered in the states start, bare_call and calls, and emitted at once in the others.
type _AnswerState = Literal["start", "text", "json", "bare_call", "calls"]
# `gap` is the whitespace before reasoning or an answer. A `header` may name the called function.
type ReasoningState = Literal["reasoning", "gap", "answer", "header"]


class ReasoningFormat(NamedTuple):
    """The delimiters around a model's reasoning and its answer."""

    opener: str
    closer: str
    answer_opener: str = ""  # empty if the answer has no delimiters
    answer_closer: str = ""
    message_opener: str = ""  # starts each message after the first

    @property
    def transitions(self) -> Mapping[str, ReasoningState]:
        """The state that each delimiter starts."""
        states: dict[str, ReasoningState] = {
            self.opener: "reasoning",
            self.closer: "gap",
            self.answer_opener: "answer",
            self.answer_closer: "header",
            self.message_opener: "header",
        }
        return {delimiter: state for delimiter, state in states.items() if delimiter}

    def get_initial_state(self, prompt: str) -> ReasoningState:
        ending = prompt.rstrip()
        states = (state for text, state in self.transitions.items() if ending.endswith(text))
        return next(states, "gap")


_THINK_TAGS = ReasoningFormat("<think>", "</think>")
_NORTH = ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>", "<|START_TEXT|>", "<|END_TEXT|>")
_INKLING = ReasoningFormat(
    opener="<|content_thinking|>",
    closer="<|end_message|>",
    answer_opener="<|content_text|>",
    answer_closer="<|end_message|>",
    message_opener="<|message_model|>",
)


def detect_reasoning_format(template_source: str) -> ReasoningFormat | None:
    """Returns the format whose delimiters are in `template_source`, or None."""
    for reasoning_format in (_THINK_TAGS, _NORTH, _INKLING):
        if reasoning_format.opener in template_source:
            return reasoning_format
    # DeepSeek-R1's template has only the closer, at which it removes earlier turns' reasoning.
    return _THINK_TAGS if _THINK_TAGS.closer in template_source else None


class ToolCallParser(OutputParser):
    """Parses everything from the first of `openers` as calls, however its text is tokenized.

    In an answer that is constrained to a JSON schema, an opener is ordinary text.
    """

    def __init__(
        self, vocabulary: Vocabulary, conversation: Conversation, openers: Sequence[str]
    ) -> None:
        super().__init__(vocabulary)
        self.openers = openers
        self._tools = {tool["name"]: tool for tool in conversation.tools}
        self._has_schema = conversation.schema is not None
        # A call without an opener would escape the grammar of a strict tool.
        self._allows_bare_calls = bool(openers) and not conversation.is_constrained
        delimiters = {*openers, *CALL_CLOSERS} if openers else set()
        self.special_token_ids = {
            token for name, token in vocabulary.special_token_ids.items() if name not in delimiters
        }
        self.state: _AnswerState = (
            "start" if self._has_schema or self._allows_bare_calls else "text"
        )
        self._pending_text = ""  # the reply's undecided start, or a possible prefix of an opener
        self._call_chunks: list[str] = []
        self._has_text = False

    def add_token(self, token: int) -> DeltaMessage:
        return (
            DeltaMessage()
            if token in self.special_token_ids
            else self.add_text(self._detokenizer.add_token(token))
        )

    def flush(self) -> DeltaMessage:
        return self.finish(is_truncated=True)

    def finish(self, *, is_truncated: bool) -> DeltaMessage:
        output = self.add_text(self._detokenizer.flush())
        if self.state == "start":
            output = output.append_delta(self._exit_start_state())
        if self.state == "bare_call":
            output = output.append_delta(self._finish_bare_call())
        output = output.append_delta(DeltaMessage(self._pending_text))
        self._pending_text = ""
        segments = self.parse_calls(self._pop_call_text(), is_complete=not is_truncated)
        return output.append_delta(self.join_segments(segments))

    def add_text(self, text: str) -> DeltaMessage:
        if self.state in ("calls", "bare_call"):
            self._call_chunks.append(text)
            return DeltaMessage()
        if self.state == "json":
            return DeltaMessage(text)
        self._pending_text += text
        if self.state == "start":
            first_character = self._pending_text.lstrip()[:1]
            undecided = ("", "{", "[", "`") if self._allows_bare_calls else ("",)
            if first_character in undecided and len(self._pending_text) < _LOOKAHEAD:
                return DeltaMessage()
            return self._exit_start_state()
        text, self._pending_text, has_opener = split_text_at_delimiter(
            self._pending_text, self.openers
        )
        if has_opener:
            self.state = "calls"
            self._call_chunks.append(self._pending_text)
            self._pending_text = ""
        self._has_text |= bool(text)
        return DeltaMessage(text)

    def parse_calls(self, text: str, *, is_complete: bool) -> list[Segment]:
        segments = CallTextParser(text, self._tools, is_complete=is_complete).parse_segments()
        return [segment for segment in segments if any(segment.output)]

    def join_segments(self, segments: Sequence[Segment]) -> DeltaMessage:
        outputs = [segment.output for segment in segments]
        text = "".join(output.text for output in outputs)
        return DeltaMessage(
            text if self._has_text else text.lstrip(),
            tool_calls=tuple(call for output in outputs for call in output.tool_calls),
            defects=tuple(dict.fromkeys(defect for output in outputs for defect in output.defects)),
        )

    def _exit_start_state(self) -> DeltaMessage:
        text = self._pending_text
        self._pending_text = ""
        if self._has_schema and not text.lstrip().startswith("<"):
            self.state = "json"
        elif self._allows_bare_calls and _BARE_CALL.match(text, 0, _LOOKAHEAD):
            self.state = "bare_call"
        else:
            self.state = "text"
        return self.add_text(text)

    def _finish_bare_call(self) -> DeltaMessage:
        """Accepts JSON without an opener as calls only if it is the whole reply, and is valid."""
        text = self._pop_call_text()
        output = self.join_segments(self.parse_calls(text, is_complete=False))
        is_call = bool(output.tool_calls and _ARGUMENT_KEY.search(text))
        if is_call and not output.text and not output.defects:
            return output
        self.state = "text"
        answer = self.add_text(text)
        if is_call and self.state == "text":
            return answer.append_delta(
                DeltaMessage(defects=("the answer resembles a tool call with no opener",))
            )
        return answer

    def _pop_call_text(self) -> str:
        text = "".join(self._call_chunks)
        self._call_chunks.clear()
        return text


class ReasoningParser(OutputParser):
    """Extracts the reasoning, and passes the answer and any calls to `answer_parser`.

    The end of `prompt` determines the initial state.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        answer_parser: ToolCallParser,
        reasoning_format: ReasoningFormat,
        prompt: str,
    ) -> None:
        super().__init__(vocabulary)
        self._answer_parser = answer_parser
        self._format = reasoning_format
        self._transitions = reasoning_format.transitions
        self._state = reasoning_format.get_initial_state(prompt)
        # Delimiters that also apply inside an answer are matched by id where they are special
        # tokens, so that an answer can quote them. All others are matched as text.
        special_tokens = {
            vocabulary.special_token_ids[delimiter]: delimiter
            for delimiter in self._transitions
            if delimiter in vocabulary.special_token_ids
        }
        self._delimiter_tokens = special_tokens if reasoning_format.answer_opener else {}
        self._text_delimiters = [
            *(self._transitions.keys() - self._delimiter_tokens.values()),
            *answer_parser.openers,
        ]
        self._skipped_tokens = set(answer_parser.special_token_ids) - special_tokens.keys()
        self.special_token_ids = {*self._skipped_tokens, *self._delimiter_tokens}
        self._pending_text = ""  # a possible prefix of a delimiter
        self._undecided_chunks: list[str] = []  # the text of a gap or header
        self._call_chunks: list[str] = []  # reasoning from its first call opener on
        self._has_reasoning = False
        self._answer_has_opener = False

    def add_token(self, token: int) -> DeltaMessage:
        if token in self._delimiter_tokens:
            return self._drain_text().append_delta(self._enter_state(self._delimiter_tokens[token]))
        return (
            DeltaMessage()
            if token in self._skipped_tokens
            else self._scan_text(self._detokenizer.add_token(token))
        )

    def flush(self) -> DeltaMessage:
        output = (
            self._drain_text().append_delta(self._end_header()).append_delta(self._recover_calls())
        )
        return output.append_delta(self._answer_parser.flush())

    def finish(self, *, is_truncated: bool) -> DeltaMessage:
        output = self._drain_text().append_delta(self._end_header())
        # In truncated reasoning, a call is a draft that the model may have gone on to reject.
        output = output.append_delta(
            self._emit_buffered_reasoning() if is_truncated else self._recover_calls()
        )
        output = output.append_delta(self._answer_parser.finish(is_truncated=is_truncated))
        if self._state == "reasoning" and not is_truncated and not output.tool_calls:
            defect = f"the reply ends in its reasoning, with no {self._format.closer}"
            return output.append_delta(DeltaMessage(defects=(defect,)))
        return output

    def _scan_text(self, text: str) -> DeltaMessage:
        output = DeltaMessage()
        self._pending_text += text
        while True:
            text, rest, has_delimiter = split_text_at_delimiter(
                self._pending_text, self._text_delimiters
            )
            output = output.append_delta(self._route_text(text))
            if not has_delimiter:
                self._pending_text = rest
                return output
            delimiter = next(filter(rest.startswith, self._text_delimiters))
            self._pending_text = rest.removeprefix(delimiter)
            if delimiter in self._transitions:
                output = output.append_delta(self._handle_delimiter(delimiter))
            else:
                output = output.append_delta(self._handle_call_opener(delimiter))

    def _drain_text(self) -> DeltaMessage:
        output = self._scan_text(self._detokenizer.flush())
        text = self._pending_text
        self._pending_text = ""
        return output.append_delta(self._route_text(text))

    def _handle_delimiter(self, delimiter: str) -> DeltaMessage:
        if self._state == "reasoning" and delimiter == self._format.opener and self._has_reasoning:
            return self._route_text(delimiter)
        answer_state = self._answer_parser.state
        if self._state != "answer" or (self._format.answer_opener and answer_state != "json"):
            return self._enter_state(delimiter)
        output = self._route_text(delimiter)
        self._answer_has_opener |= delimiter == self._format.opener
        if self._answer_has_opener or self._answer_parser.state != "text":
            return output
        # What precedes it may be reasoning without an opener, but has been streamed as the answer.
        self._answer_has_opener = True
        return output.append_delta(
            DeltaMessage(defects=(f"the answer contains an unmatched {delimiter}",))
        )

    def _handle_call_opener(self, opener: str) -> DeltaMessage:
        if self._state == "reasoning":
            self._call_chunks.append(opener)
            return DeltaMessage()
        if self._state == "header":
            if FUNCTION_NAME.fullmatch("".join(self._undecided_chunks).strip()):
                self._undecided_chunks.clear()
            return self._add_to_answer(opener)
        return self._route_text(opener)

    def _enter_state(self, delimiter: str) -> DeltaMessage:
        output = self._end_header()
        self._state = self._transitions[delimiter]
        return output

    def _route_text(self, text: str) -> DeltaMessage:
        if not text:
            return DeltaMessage()
        if self._state == "reasoning" and self._call_chunks:
            self._call_chunks.append(text)
            return DeltaMessage()
        if self._state == "reasoning":
            self._has_reasoning |= not text.isspace()
            return DeltaMessage(reasoning=text)
        if self._state == "header" or (self._state == "gap" and text.isspace()):
            self._undecided_chunks.append(text)
            return DeltaMessage()
        return self._add_to_answer(text)

    def _add_to_answer(self, text: str) -> DeltaMessage:
        text = "".join([*self._undecided_chunks, text])
        self._undecided_chunks.clear()
        if self._state == "gap":
            text = text.lstrip("\n")
        self._state = "answer"
        return self._emit_buffered_reasoning().append_delta(self._answer_parser.add_text(text))

    def _end_header(self) -> DeltaMessage:
        """Keeps a header that no call followed as answer text, and discards a gap."""
        if self._state == "header" and self._undecided_chunks:
            return self._add_to_answer("")
        self._undecided_chunks.clear()
        return DeltaMessage()

    def _emit_buffered_reasoning(self) -> DeltaMessage:
        reasoning = "".join(self._call_chunks)
        self._call_chunks.clear()
        return DeltaMessage(reasoning=reasoning)

    def _recover_calls(self) -> DeltaMessage:
        """Returns the calls that end the reasoning of a reply that has no answer.

        Qwen's models often put a call before the reasoning's closer, or omit the closer.
        """
        text = self._emit_buffered_reasoning().reasoning
        segments = self._answer_parser.parse_calls(text, is_complete=False)
        calls = list(itertools.takewhile(lambda segment: segment.output.tool_calls, segments[::-1]))
        if calls:
            output = self._answer_parser.join_segments(calls[::-1])
            return DeltaMessage(reasoning=text[: calls[-1].start]).append_delta(output)
        if segments:
            return DeltaMessage(
                reasoning=text, defects=("the reasoning contains a tool call's opener",)
            )
        return DeltaMessage()
