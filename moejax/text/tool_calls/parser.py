"""Parses the part of a reply that has tool calls, in every syntax that models are known to use.

A call is returned only if all of its text is unambiguous. Any other text is kept, with a defect.
Each scan resumes where the previous one stopped, so the time is linear in the text's length.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from moejax.text.chat import DeltaMessage
from moejax.text.conversation import ARGUMENT_KEYS, FUNCTION_NAME, Tool, ToolCall
from moejax.text.json_schema import get_properties
from moejax.text.tool_calls.arguments import parse_arguments, serialize_arguments
from moejax.text.tool_calls.coercion import UntypedText
from moejax.text.tool_calls.formats import CALL_CLOSERS, CALL_OPENERS, FUNCTION_OPENER
from moejax.text.tool_calls.literals import LiteralError, decode_literal

_OPENER = "|".join(map(re.escape, CALL_OPENERS))
_CLOSER = "|".join(map(re.escape, CALL_CLOSERS))
_NAME = rf"(?a:{FUNCTION_NAME.pattern})"
_NEXT_CALL = re.compile(f"{_OPENER}|{FUNCTION_OPENER}")
_DELIMITERS = re.compile(rf"(?:\s*+(?:(?P<opener>{_OPENER})|(?P<closer>{_CLOSER})))*")
_CALL_PREFIX = re.compile(r"\s*+(?P<fence>```\w*+\s*+)?(?:\[\s*+)?")
_CALL_SUFFIX = re.compile(r"(?:\s*+(?:[\]},;]|</function>))*+")
_CLOSING_FENCE = re.compile(r"\s*+```")
_BLOCK_END = re.compile(rf"\s*+(?:\]|```|{_OPENER}|{_CLOSER}|\Z)")
_STRAY_MARKUP = re.compile(rf"""\A\s*+[{{\["'<]|{_CLOSER}|</?function[=>]|</?parameter[=>]""")

_NAME_KEYS = ("name", "tool_name", "function")
_METADATA_KEYS = ("id", "tool_call_id", "type")
_LEADING_NAME = re.compile(rf"(?P<name>{_NAME})\s*+(?:(?P<parenthesis>\()|(?={{))")
_KEYWORD = re.compile(r"\s*+(?:(?P<end>\))|(?P<key>\w++)\s*+=|(?={))")
_COMMA = re.compile(r"\s*+,?")

_FUNCTION_TAG = re.compile(rf"""{FUNCTION_OPENER}\s*+["']?(?P<name>{_NAME})["']?[ ]*+[>\n]""")
_PARAMETER_OPENER = r"""<\s?parameter\s?=\s?["']?(?P<key>[^<>\n"']{1,256})["']?>"""
_PARAMETER_CLOSER = r"<\s?/\s?parameter\s?>"
_AFTER_FUNCTION = rf"(?:{_CLOSER}|{_OPENER}|{FUNCTION_OPENER}|\Z)"
_PARAMETER_TAG = re.compile(f"{_PARAMETER_OPENER}|{_PARAMETER_CLOSER}")
_NEXT_PARAMETER = re.compile(rf"\s*+{_PARAMETER_OPENER}")
_FUNCTION_END = re.compile(
    rf"(?:\s*+{_PARAMETER_CLOSER})*+\s*+(?:(?P<closer></function>)|(?={_AFTER_FUNCTION}))"
)
# A value may contain tags, so one ends it only if what follows could follow that tag in a call.
_VALUE_END = re.compile(
    rf"(?P<closer>{_PARAMETER_CLOSER}(?:\s*+{_PARAMETER_CLOSER})?)"
    rf"(?=\s*+(?:<\s?parameter|</function>|{_AFTER_FUNCTION}))"
    rf"|{_PARAMETER_OPENER}"
    rf"|(?:</function>|{_CLOSER})(?=\s*+{_AFTER_FUNCTION})"
)


class Segment(NamedTuple):
    """Either one tool call, or text."""

    start: int  # the index in the parsed text, including any delimiters before it
    output: DeltaMessage


class CallTextParser:
    """Parses `text`, which starts at a call. `tools` maps the offered functions' names to them.

    `is_complete` says that the model ended the reply itself, so that a missing closing tag was
    omitted and not truncated.
    """

    def __init__(self, text: str, tools: Mapping[str, Tool], *, is_complete: bool) -> None:
        self._text = text
        self._tools = tools
        self._is_complete = is_complete
        self._index = 0

    def parse_segments(self) -> Iterator[Segment]:
        is_fenced = False
        is_in_block = False
        while self._index < len(self._text):
            start = self._index
            delimiters = self._skip_pattern(_DELIMITERS)
            is_opened = delimiters["opener"] is not None
            if delimiters[0]:
                is_in_block = delimiters.start("opener") > delimiters.start("closer")
            is_fenced |= self._skip_pattern(_CALL_PREFIX)["fence"] is not None
            try:
                call = self._read_call(require_offered=not is_in_block)
            except LiteralError as error:
                is_fenced = False
                is_in_block = False
                yield Segment(start, self._read_text(delimiters, error, is_opened=is_opened))
                continue
            is_in_block &= "]" not in self._skip_pattern(_CALL_SUFFIX)[0]
            if is_fenced and self._accept_pattern(_CLOSING_FENCE):
                is_fenced = False
            yield Segment(start, call)

    def _read_text(
        self, delimiters: re.Match[str], error: LiteralError, *, is_opened: bool
    ) -> DeltaMessage:
        """Returns the text from the end of `delimiters` to the next call."""
        next_call = _NEXT_CALL.search(self._text, max(error.index, delimiters.end() + 1))
        self._index = next_call.start() if next_call else len(self._text)
        text = self._text[delimiters.end() : self._index]
        has_markup = _STRAY_MARKUP.search(text) is not None
        if not is_opened and not has_markup:
            return DeltaMessage(text if text.strip() else "")
        if text.strip() and not has_markup and "<|" not in delimiters[0]:
            text = delimiters[0] + text  # a sentence that mentions the tag
        return DeltaMessage(text, defects=(f"a tool call is malformed or truncated: {error}",))

    def _read_call(self, *, require_offered: bool) -> DeltaMessage:
        if match := self._accept_pattern(_FUNCTION_TAG):
            return self._read_tagged_call(match["name"])
        match = _LEADING_NAME.match(self._text, self._index)
        if match and not require_offered and self._find_tool(match["name"]):
            self._index = match.end()
            arguments = self._read_keywords() if match["parenthesis"] else self._read_literal()
            return self._build_call(match["name"], arguments)
        if not self._text.startswith("{", self._index):
            raise self._build_error("expected a function's name and arguments")
        name, members = self._split_name(self._read_envelope())
        if require_offered and not self._find_tool(name):
            raise self._build_error(f"{name!r} is not an offered function")
        return self._build_call(name, self._extract_arguments(name, members))

    def _read_envelope(self) -> dict[str, Any]:
        """Reads a JSON call, whose own closing brace may be missing after complete arguments."""
        try:
            return self._read_literal()
        except LiteralError:
            with contextlib.suppress(LiteralError):
                envelope, end = decode_literal(self._text, self._index, optional_closers=1)
                if list(envelope)[-1] in ARGUMENT_KEYS and _BLOCK_END.match(self._text, end):
                    self._index = end
                    return envelope
            raise

    def _split_name(self, envelope: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Returns the function's name, and the other members of `envelope`."""
        if isinstance(inner := envelope.get("function"), dict):  # as in OpenAI's API
            envelope = {key: value for key, value in envelope.items() if key != "function"} | inner
        for name_key in _NAME_KEYS:
            name = envelope.get(name_key)
            if isinstance(name, str) and FUNCTION_NAME.fullmatch(name):
                return name, {key: value for key, value in envelope.items() if key != name_key}
        match list(envelope.items()):
            case [(name, dict() as arguments)] if name in self._tools:
                return name, {"arguments": arguments}
        raise self._build_error("it names no function")

    def _extract_arguments(self, name: str, members: dict[str, Any]) -> Any:
        """Returns the arguments, including any that are beside the name instead of nested."""
        declared = self._get_properties(name)
        nested_key = next((key for key in ARGUMENT_KEYS if key in members), None)
        if nested_key is None or (nested_key in declared and not _is_object(members[nested_key])):
            return {
                key: value
                for key, value in members.items()
                if key in declared or key not in _METADATA_KEYS
            }
        arguments = members[nested_key]
        for key, value in members.items():
            if key == nested_key or key in _METADATA_KEYS:
                continue
            if key not in declared or not isinstance(arguments, dict) or key in arguments:
                raise self._build_error(f"the key {key!r:.80} is outside its arguments")
            arguments[key] = value
        return arguments

    def _read_keywords(self) -> dict[str, Any]:
        """Reads the arguments of a Python call, after the opening parenthesis."""
        arguments: dict[str, Any] = {}
        while match := self._accept_pattern(_KEYWORD):
            if match["end"]:
                return arguments
            value = self._read_literal()
            for key, member in ({match["key"]: value} if match["key"] else value).items():
                self._set_argument(arguments, key, member)
            self._skip_pattern(_COMMA)
        raise self._build_error("expected a keyword argument")

    def _read_tagged_call(self, name: str) -> DeltaMessage:
        declared = self._get_properties(name)
        arguments: dict[str, Any] = {}
        defects = []
        while match := self._accept_pattern(_NEXT_PARAMETER):
            key = match["key"].strip()
            value = self._read_tagged_value(declared)
            self._set_argument(arguments, key, value)
            if _PARAMETER_TAG.search(value):
                defects.append(f"argument {key!r:.100} of {name} contains a parameter tag")
        if not arguments and not _FUNCTION_END.match(self._text, self._index):
            arguments = self._read_literal()
        end = self._accept_pattern(_FUNCTION_END)
        if end is None or not (end["closer"] or end.end() < len(self._text) or self._is_complete):
            raise self._build_error("expected <parameter= or </function>")
        return self._build_call(name, arguments).append_delta(DeltaMessage(defects=tuple(defects)))

    def _read_tagged_value(self, declared: Mapping[str, Any]) -> UntypedText:
        start = self._index
        for end in _VALUE_END.finditer(self._text, start):
            if end["key"] is None or end["key"].strip() in declared:
                self._index = end.end() if end["closer"] else end.start()
                value = self._text[start : end.start()]
                return UntypedText(value.removeprefix("\n").removesuffix("\n"))
        raise LiteralError("expected </parameter>", len(self._text))

    def _build_call(self, name: str, arguments: Any) -> DeltaMessage:
        tool = self._find_tool(name)
        if isinstance(arguments, str):
            text, defects = parse_arguments(arguments, tool)
        else:
            text, defects = serialize_arguments(arguments, tool)
        if tool is None:
            defects = (f"{name!r} is not an offered function", *defects)
        return DeltaMessage(
            tool_calls=(ToolCall(tool["name"] if tool else name, text),), defects=defects
        )

    def _find_tool(self, name: str) -> Tool | None:
        """Accepts a `functions.` namespace, and another letter case if only one name matches."""
        if name in self._tools:
            return self._tools[name]
        folded = name.removeprefix("functions.").lower()
        matches = [tool for offered, tool in self._tools.items() if offered.lower() == folded]
        return matches[0] if len(matches) == 1 else None

    def _get_properties(self, name: str) -> Mapping[str, Any]:
        tool = self._find_tool(name)
        return get_properties(tool.get("parameters")) if tool else {}

    def _set_argument(self, arguments: dict[str, Any], key: str, value: Any) -> None:
        if arguments.setdefault(key, value) != value:
            raise self._build_error(f"the argument {key!r:.80} has two values")

    def _read_literal(self) -> Any:
        value, self._index = decode_literal(self._text, self._index)
        return value

    def _accept_pattern(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._index):
            self._index = match.end()
        return match

    def _skip_pattern(self, pattern: re.Pattern[str]) -> re.Match[str]:
        match = self._accept_pattern(pattern)
        assert match is not None, "the pattern must match the empty string"
        return match

    def _build_error(self, message: str) -> LiteralError:
        return LiteralError(message, self._index)


def _is_object(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, str) and value.startswith("{"))
