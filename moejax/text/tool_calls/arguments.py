"""Converts the arguments that a model generated to a JSON object that matches their schema."""

import contextlib
import json
import re
from typing import Any

from moejax.text.conversation import ARGUMENT_KEYS, Tool
from moejax.text.tool_calls.coercion import coerce_value_to_schema
from moejax.text.tool_calls.literals import LiteralError, decode_literal

_OPENING_FENCE = re.compile(r"\s*+(?:```\w*+)?")
_SURPLUS_CLOSERS = re.compile(r"[\s}\]`]*+")
_MAX_DEFECTS = 8


def parse_arguments(text: str, tool: Tool | None) -> tuple[str, tuple[str, ...]]:
    """Returns the arguments in `text` as JSON, and the defects that could not be repaired.

    `text` is returned unchanged if it is valid already, or if it cannot be decoded. `tool` is None
    for an unknown function, for which only the syntax is repaired. Reporting the unknown name is
    left to the caller.
    """
    try:
        value = _decode_arguments(text)
        if isinstance(value, str):  # encoded twice
            value = _decode_arguments(value)
    except LiteralError as error:
        return text, (f"the arguments{_describe_tool(tool)} are not valid JSON: {error}",)
    arguments, defects = serialize_arguments(value, tool)
    with contextlib.suppress(ValueError):
        if json.dumps(json.loads(text), ensure_ascii=False) == arguments:
            return text, defects
    return arguments, defects


def serialize_arguments(value: Any, tool: Tool | None) -> tuple[str, tuple[str, ...]]:
    """Returns decoded arguments as JSON with the types of `tool`'s schema, and their defects."""
    value = {} if value is None else value
    if not isinstance(value, dict):
        defect = f"the arguments{_describe_tool(tool)} are not a JSON object"
        return json.dumps(value, ensure_ascii=False), (defect,)
    schema = tool.get("parameters", {}) if tool else {}
    result = coerce_value_to_schema(value, schema)
    if result.violations and (inner := _unwrap_arguments(value, tool)) is not None:
        unwrapped = coerce_value_to_schema(inner, schema)
        result = result if unwrapped.violations else unwrapped
    defects = []
    for path, problem in result.violations[:_MAX_DEFECTS]:
        subject = f"argument {'.'.join(map(str, path))!r:.100}" if path else "the argument object"
        defects.append(f"{subject}{_describe_tool(tool)} {problem}")
    return json.dumps(result.value, ensure_ascii=False), tuple(defects)


def _decode_arguments(text: str) -> Any:
    """Decodes one literal, ignoring a Markdown code fence and surplus closing brackets."""
    body = _OPENING_FENCE.sub("", text, count=1)
    if not body:
        return {}
    value, end = decode_literal(body)
    if not _SURPLUS_CLOSERS.fullmatch(body, end):
        raise LiteralError("text follows the value", end)
    return value


def _unwrap_arguments(value: dict[str, Any], tool: Tool | None) -> dict[str, Any] | None:
    """Returns the inner object of `{"name": ..., "arguments": {...}}`, or None for other values."""
    members = dict(value)
    if tool and members.get("name") == tool["name"]:
        del members["name"]
    match list(members.items()):
        case [(key, dict() as inner)] if key in ARGUMENT_KEYS:
            return inner
    return None


def _describe_tool(tool: Tool | None) -> str:
    return f" of {tool['name']}" if tool else ""
