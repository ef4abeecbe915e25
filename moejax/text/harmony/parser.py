"""Parses a harmony reply as it streams, including the malformed headers that gpt-oss generates.

Any sequence of tokens is accepted, and its text is kept.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from moejax.text.chat import DeltaMessage, OutputParser
from moejax.text.conversation import Tool, ToolCall
from moejax.text.harmony.tokens import (
    CALL,
    CHANNEL,
    CONSTRAIN,
    END,
    FUNCTION_PREFIX,
    MESSAGE,
    RETURN,
    START,
)
from moejax.text.tool_calls.arguments import parse_arguments
from moejax.text.vocabulary import Vocabulary

_MAX_HEADER_LENGTH = 256  # in characters; a longer header is missing its <|message|> token
_MESSAGE_SEPARATOR = "\n"  # as in vLLM

_CHANNELS = ("analysis", "commentary", "final")
_CONTENT_TYPES = ("json", "code")
_KEYWORDS = ("assistant", "to=", *_CHANNELS, *_CONTENT_TYPES)
_NON_TOOL_RECIPIENTS = ("", "assistant", "user", "all")
_ANY_CHANNEL = f"(?i:{'|'.join(_CHANNELS)})"
_FIELD_END = r"(?=\s*(?:<\||\{|to=|json\b|\Z))"
_ROLE = re.compile(rf"(?:assistant)?(?:\s*(?P<channel>{_ANY_CHANNEL}))?(?=\s*(?:<\||to=|\Z))")
_OTHER_ROLE = re.compile(r"user|system|developer|functions\.[\w.-]*", re.ASCII)
_NAMESPACE = re.compile(r"\A(?:functions?[./:])*")
_GLUED_FIELDS = re.compile(rf"(?:[._-]?(?:{'|'.join(_CONTENT_TYPES)}|{_ANY_CHANNEL}))*[.-]*")


class _Header(NamedTuple):
    is_reasoning: bool  # whether the content must stay out of the answer
    function: str | None  # the name of the function that the message calls
    stray_text: str  # what the header contains beside its fields
    defects: tuple[str, ...]


class _HeaderParser:
    """Parses headers, and resolves their recipients against the names of the offered tools."""

    def __init__(self, tool_names: Collection[str]) -> None:
        self._tool_names = tool_names
        bare_names = [re.escape(name) for name in tool_names if name not in _KEYWORDS]
        any_name = "|".join([r"functions\.[\w.-]{1,128}", *bare_names])
        alternatives = (
            r"to=(?P<recipient>(?:functions?[/:])?[\w.-]{0,128})",
            rf"(?:<\|channel\|>\s*)?(?P<bare_recipient>{any_name}){_FIELD_END}",
            rf"<\|channel\|>\s*(?P<channel>{_ANY_CHANNEL})?",
            r"<\|constrain\|>\s*(?:json)?",
            rf"(?:{'|'.join(_CONTENT_TYPES)}|{_ANY_CHANNEL}){_FIELD_END}",
        )
        field = rf"\s*(?:{'|'.join(alternatives)})"
        self._field = re.compile(field, re.ASCII)
        # A keyword or a tool's name is a field only directly after another field.
        self._field_run = re.compile(rf"(?=\s*(?:<\||\bto=))(?:{field})++", re.ASCII)

    def split_content(self, text: str) -> tuple[str, str]:
        """Splits a message that has no `<|message|>` token into its header and its content."""
        role = _ROLE.match(text)
        role_end = role.end() if role else 0
        fields = self._field_run.match(text, role_end)
        header_end = fields.end() if fields else role_end
        return text[:header_end], text[header_end:]

    def is_truncated(self, text: str, *, has_role: bool) -> bool:
        """Returns whether `text` is the start of a valid header, and so contains no content."""
        header, content = self.split_content(text)
        is_partial_keyword = any(keyword.startswith(content.strip()) for keyword in _KEYWORDS)
        return is_partial_keyword and bool(header or has_role)

    def parse_header(self, text: str, *, has_role: bool) -> _Header:
        """Parses the `text` before `<|message|>`. The prompt contains the first message's role."""
        other_role = _OTHER_ROLE.match(text) if has_role else None
        role = other_role or _ROLE.match(text)
        body = text[role.end() :] if role else text
        runs = self._field_run.finditer(body)
        fields = [field for run in runs for field in self._field.finditer(body, *run.span())]
        stray_text = self._field_run.sub("", body).strip()

        channels = _get_groups(fields, "channel")
        defects = []
        if not channels:
            defects.append("a header names none of the channels analysis, commentary and final")
            channels = _get_groups([role], "channel") if role and not other_role else []
        channel = channels[0].lower() if channels else ""
        if text.count(CHANNEL) > 1:
            defects.append("a header has several channels")

        recipients = _get_groups(fields, "recipient")
        bare_recipients = _get_groups(fields, "bare_recipient")
        if bare_recipients and (other_role or channel == "final"):
            stray_text = " ".join([*bare_recipients, stray_text]).strip()
        elif bare_recipients:
            defects.append(f"the recipient {bare_recipients[0]!r} has no 'to='")
            recipients += bare_recipients
        if stray_text:
            defects.append("a header contains other text")
        if other_role:
            defects.append("a message is not the assistant's")

        function, call_defects = self._select_function(recipients, channel)
        is_reasoning = channel == "analysis" or bool(other_role) or function is not None
        return _Header(is_reasoning, function, stray_text, (*defects, *call_defects))

    def _select_function(
        self, recipients: Sequence[str], channel: str
    ) -> tuple[str | None, list[str]]:
        """Returns the name of the function that `recipients` address, if any, and the defects."""
        functions = []
        defects = []
        for recipient in recipients:
            name = self._resolve_name(recipient)
            if name in self._tool_names and recipient not in _NON_TOOL_RECIPIENTS:
                functions.append(name)
                if recipient != FUNCTION_PREFIX + name:
                    defects.append(
                        f"the recipient {recipient!r} was read as {FUNCTION_PREFIX + name!r}"
                    )
                continue
            defects.append(f"the recipient {recipient!r} is not among the tools")
            is_call = channel != "final" and recipient not in _NON_TOOL_RECIPIENTS
            if name and (is_call or recipient.startswith(FUNCTION_PREFIX)):
                functions.append(name)
        if not functions:
            return None, defects
        if len(set(functions)) > 1:
            defects.append(f"a header names several functions: {', '.join(functions)}")
        if channel == "final":
            defects.append("a tool call is on the final channel")
        return next((name for name in functions if name in self._tool_names), functions[0]), defects

    def _resolve_name(self, recipient: str) -> str:
        """Removes the namespace, and fields that follow exactly one tool's name with no space."""
        for name in (recipient.removeprefix(FUNCTION_PREFIX), recipient):
            if name in self._tool_names:
                return name
        name = _NAMESPACE.sub("", recipient)
        candidates = [
            tool_name
            for tool_name in self._tool_names
            if name.startswith(tool_name) and _GLUED_FIELDS.fullmatch(name, len(tool_name))
        ]
        return candidates[0] if len(candidates) == 1 else name


def _get_groups(matches: Sequence[re.Match[str]], group: str) -> list[str]:
    return [match[group] for match in matches if match[group]]


class HarmonyParser(OutputParser):
    """Separates reasoning, answer and tool calls, and keeps special tokens out of all three.

    `prefill` has the tokens of the reply's first message that are already in the prompt.
    """

    def __init__(
        self, vocabulary: Vocabulary, tools: Sequence[Tool], prefill: Sequence[int] = ()
    ) -> None:
        super().__init__(vocabulary)
        self._tools = {tool["name"]: tool for tool in tools}
        self._header_parser = _HeaderParser(self._tools)
        self._special_tokens = {index: name for name, index in vocabulary.special_token_ids.items()}
        self.special_token_ids = self._special_tokens
        self._header_text = ""
        self._header: _Header | None = None  # None until the message's content starts
        self._has_role = False  # the prompt contains the first message's role
        self._arguments: list[str] = []
        self._has_call = False
        # For each output field that has text: whether its next text starts another message.
        self._needs_separator: dict[str, bool] = {}
        for token in prefill:
            self.add_token(token)
        self._needs_separator.clear()

    def add_token(self, token: int) -> DeltaMessage:
        special_token = self._special_tokens.get(token)
        if special_token in (START, END, RETURN, CALL):
            return self._end_message(special_token)
        if self._header is None:
            return self._add_to_header(token, special_token)
        if special_token == CHANNEL:
            return self._end_message(special_token)
        if special_token in (MESSAGE, CONSTRAIN):
            return _make_defect_delta(f"a message's content contains {special_token}")
        return (
            DeltaMessage()
            if special_token
            else self._add_content(self._detokenizer.add_token(token))
        )

    def flush(self) -> DeltaMessage:
        return self._end_message(None)

    def _add_to_header(self, token: int, special_token: str | None) -> DeltaMessage:
        if special_token == MESSAGE:
            return self._start_content(self._header_text + self._detokenizer.flush())
        if special_token in (CHANNEL, CONSTRAIN):
            self._header_text += self._detokenizer.flush() + special_token
        elif special_token is None:
            self._header_text += self._detokenizer.add_token(token)
        return (
            self._recover_content()
            if len(self._header_text) > _MAX_HEADER_LENGTH
            else DeltaMessage()
        )

    def _start_content(self, header_text: str, *, is_reasoning: bool = False) -> DeltaMessage:
        header = self._header_parser.parse_header(header_text, has_role=self._has_role)
        defects = header.defects
        if header.function and not self._tools:
            header = header._replace(function=None)
            defects = ("a function was called, but no tools were offered", *defects)
        self._header = header._replace(is_reasoning=header.is_reasoning or is_reasoning)
        # Stray text may be reasoning, so it stays out of the answer.
        output = self._emit_text("reasoning", header.stray_text)
        self._mark_separators_required()
        return output.append_delta(DeltaMessage(defects=defects))

    def _recover_content(self, *, precedes_start: bool = False) -> DeltaMessage:
        """Starts the content of a message without `<|message|>` after the last header field."""
        header_text, content = self._header_parser.split_content(self._header_text)
        is_between_messages = precedes_start and CHANNEL not in self._header_text
        return (
            _make_defect_delta(f"a message has no {MESSAGE}")
            .append_delta(self._start_content(header_text, is_reasoning=is_between_messages))
            .append_delta(self._add_content(content.replace(CHANNEL, "").replace(CONSTRAIN, "")))
        )

    def _end_message(self, terminator: str | None) -> DeltaMessage:
        """Ends the message at the special token `terminator`, or at the end of the reply."""
        output = DeltaMessage()
        if self._header is None:
            self._header_text += self._detokenizer.flush()
            is_truncated = terminator is None and self._header_parser.is_truncated(
                self._header_text, has_role=self._has_role
            )
            if self._header_text.strip() and not is_truncated:
                output = self._recover_content(precedes_start=terminator == START)
        elif terminator in (START, CHANNEL):
            output = _make_defect_delta(f"a message has no {END}")
        output = output.append_delta(self._add_content(self._detokenizer.flush()))

        header = self._header
        if header and header.function:
            output = output.append_delta(self._emit_call(header.function, terminator))
        elif terminator == CALL:
            output = output.append_delta(_make_defect_delta("a tool call names no function"))
        elif terminator == RETURN and header and header.is_reasoning and not self._has_call:
            output = output.append_delta(_make_defect_delta("the reply ends in its reasoning"))

        self._header = None
        self._header_text = CHANNEL if terminator == CHANNEL else ""
        self._has_role = terminator == START
        self._arguments = []
        self._mark_separators_required()
        return output

    def _add_content(self, text: str) -> DeltaMessage:
        if self._header is None:
            return DeltaMessage()
        if self._header.function:
            self._arguments.append(text)
            return DeltaMessage()
        return self._emit_text("reasoning" if self._header.is_reasoning else "text", text)

    def _emit_text(self, field: str, text: str) -> DeltaMessage:
        if not text:
            return DeltaMessage()
        if self._needs_separator.get(field):
            text = _MESSAGE_SEPARATOR + text
        self._needs_separator[field] = False
        return DeltaMessage(reasoning=text) if field == "reasoning" else DeltaMessage(text)

    def _mark_separators_required(self) -> None:
        self._needs_separator = dict.fromkeys(self._needs_separator, True)

    def _emit_call(self, name: str, terminator: str | None) -> DeltaMessage:
        arguments = "".join(self._arguments)
        defects: tuple[str, ...] = ()
        # A call that is truncated before its arguments must not become a call without arguments.
        if arguments or terminator:
            arguments, defects = parse_arguments(arguments, self._tools.get(name))
        if terminator != CALL:
            ending = f"ends with {terminator} instead of" if terminator else "is truncated before"
            defects += (f"the call of {name} {ending} {CALL}",)
        self._has_call = True
        return DeltaMessage(tool_calls=(ToolCall(name, arguments),), defects=defects)


def _make_defect_delta(description: str) -> DeltaMessage:
    return DeltaMessage(defects=(description,))
