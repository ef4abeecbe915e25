"""Parses and validates conversations, from messages and tools in the format of OpenAI's API."""

import base64
import collections
import contextlib
import dataclasses
import datetime
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from moejax.errors import MoejaxError
from moejax.files.io import drop_nulls

Messages = Sequence[Mapping[str, Any]]
Schema = Mapping[str, Any]
Tool = Mapping[str, Any]  # has "name", and optionally "description", "parameters" and "strict"

INSTRUCTION_ROLES = ("system", "developer")
ROLES = (*INSTRUCTION_ROLES, "user", "assistant", "tool")
REASONING_EFFORTS = ("none", "low", "medium", "high")
FUNCTION_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_SPEAKER_NAME = re.compile(FUNCTION_NAME.pattern)  # also allows letters outside ASCII

# Formats and clients use different keys for the same field.
ARGUMENT_KEYS = ("arguments", "parameters", "args")
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's

# Fields of other APIs that would change the prompt, with the field that replaces each.
_UNSUPPORTED_KEYS = {"function_call": "tool_calls", "audio": "content", "images": "content"}
MESSAGE_KEYS = {"role", "content", "refusal", "name", "tool_calls", "tool_call_id"}
MESSAGE_KEYS |= {*_REASONING_KEYS, *_UNSUPPORTED_KEYS}
_IGNORED_KEYS = {"annotations", "parsed"}  # the openai client adds these to a reply
_MAX_JSON_DEPTH = 64


class _MediaPartType(NamedTuple):
    """A type of content part that contains a file."""

    modality: str
    data_key: str
    prefix_pattern: str  # matches what precedes the base64 data


_MEDIA_PART_TYPES = {
    "image_url": _MediaPartType("image", "url", "data:[^,]*;base64,"),
    "input_audio": _MediaPartType("audio", "data", ""),
}


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A function call that the model generated.

    Attributes:
        name: The name of the function.
        arguments: The arguments as JSON text. It is a valid object unless the reply's `defects`
            report otherwise.
        id: A unique identifier, to be passed as `tool_call_id` in the message with the result.
            Equality ignores it.
    """

    name: str
    arguments: str
    id: str = dataclasses.field(
        default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}", compare=False
    )

    def to_dict(self) -> dict[str, Any]:
        """Converts the call to the format of OpenAI's API.

        Returns:
            An element of an assistant message's `tool_calls`.
        """
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class Attachment(NamedTuple):
    """An image or audio input within a message."""

    offset: int  # the index in the message's text
    modality: str  # "image" or "audio"
    source: Any


@dataclasses.dataclass(frozen=True)
class Message:
    """A validated message."""

    role: str
    content: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    name: str | None = None  # of the speaker, or of the function whose result this is
    call_id: str | None = None
    attachments: tuple[Attachment, ...] = ()


@dataclasses.dataclass(frozen=True)
class Conversation:
    """The input to a chat format, and the constraints on the reply.

    Attributes:
        messages: The messages so far.
        tools: The functions that the model is shown.
        required_tools: If not empty, the reply must call one of these.
        reasoning_effort: One of `REASONING_EFFORTS`.
        schema: The JSON schema that the answer must match, if any.
        now: The date or time that the chat format shows as the current one.
        requests_reasoning: Whether the caller passed a `reasoning_effort` other than "none".
    """

    messages: Sequence[Message]
    tools: Sequence[Tool]
    required_tools: Sequence[Tool]
    reasoning_effort: str
    schema: Schema | None
    now: datetime.date
    requests_reasoning: bool = False

    @classmethod
    def from_messages(
        cls,
        messages: Messages,
        *,
        tools: Any = None,
        tool_choice: Any = None,
        reasoning_effort: str | None = None,
        json_schema: Schema | None = None,
        now: datetime.date | None = None,
    ) -> Conversation:
        """Parses arguments in the format of OpenAI's API, or raises `MoejaxError`."""
        if reasoning_effort not in (None, *REASONING_EFFORTS):
            raise MoejaxError(
                f"reasoning_effort must be one of {', '.join(REASONING_EFFORTS)}, "
                f"not {reasoning_effort!r:.80}"
            )
        offered_tools, required_tools = _apply_tool_choice(tool_choice, _parse_tools(tools))
        history = _CallHistory()
        return cls(
            messages=[_parse_message(message, history) for message in messages],
            tools=offered_tools,
            required_tools=required_tools,
            reasoning_effort=reasoning_effort or "medium",
            schema=None if json_schema is None else validate_schema(json_schema),
            now=now or datetime.datetime.now(),
            requests_reasoning=reasoning_effort not in (None, "none"),
        )

    @property
    def attachments(self) -> list[tuple[str, Any]]:
        """The modality and source of every attachment, in order."""
        return [
            (attachment.modality, attachment.source)
            for message in self.messages
            for attachment in message.attachments
        ]

    @property
    def is_constrained(self) -> bool:
        """Whether the reply needs a grammar."""
        has_strict_tool = any(tool.get("strict") for tool in self.tools)
        return self.schema is not None or bool(self.required_tools) or has_strict_tool

    def find_message_indices(self, role: str) -> list[int]:
        """Returns the indices of the messages that have `role`."""
        return [index for index, message in enumerate(self.messages) if message.role == role]

    def with_messages(self, messages: Sequence[Message]) -> Conversation:
        """Returns a copy that has `messages` instead."""
        return dataclasses.replace(self, messages=messages)

    def with_attachments(self, media: Sequence[tuple[str, Any]]) -> Conversation:
        """Returns a copy whose last user message starts with `media`, as (modality, source)."""
        user_indices = self.find_message_indices("user")
        if not user_indices:
            raise MoejaxError("an image or audio input needs a user message, but there is none")
        index = user_indices[-1]
        messages = list(self.messages)
        attachments = tuple(Attachment(0, modality, source) for modality, source in media)
        attachments += messages[index].attachments
        messages[index] = dataclasses.replace(messages[index], attachments=attachments)
        return self.with_messages(messages)


def validate_unicode(text: str) -> str:
    """Returns `text`, or raises `MoejaxError` if it has an unpaired surrogate."""
    try:
        text.encode()
    except UnicodeError as error:
        raise MoejaxError(f"the text is not valid Unicode: {error}") from error
    return text


def validate_schema(schema: Any) -> Schema:
    """Returns a copy of `schema` as parsed JSON, or raises if it is not a JSON object."""
    if not isinstance(schema, Mapping):
        raise MoejaxError(f"a JSON schema must be an object, not {schema!r:.100}")
    return json.loads(serialize_json(dict(schema), "a schema"))


def serialize_json(value: Any, description: str) -> str:
    """Returns `value` as JSON text of limited depth. `description` names it in errors."""
    if list_values_at_depth(value, _MAX_JSON_DEPTH):
        raise MoejaxError(f"{description} must not be nested more than {_MAX_JSON_DEPTH} deep")
    try:
        return validate_unicode(json.dumps(value, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise MoejaxError(f"{description} must be JSON: {error}") from error


def list_values_at_depth(root: Any, depth: int) -> list[Any]:
    """Returns the JSON values that are nested in exactly `depth` containers, without recursion."""
    values = [root]
    for _ in range(depth):
        containers = [value for value in values if isinstance(value, dict | list | tuple)]
        values = []
        for container in containers:
            values += container.values() if isinstance(container, dict) else container
    return values


class _CallHistory:
    """The tool calls of the messages so far, to which results are matched."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # by call id
        self._answered_ids: set[str] = set()
        # The ids in the latest message that has calls: by function name, and all under None.
        self._queues: dict[str | None, collections.deque[str]] = {}

    def add_calls(self, values: Sequence[Any]) -> tuple[ToolCall, ...]:
        if values:
            self._queues = {}
            self._answered_ids = set()
        calls = []
        for value in values:
            # Templates match results to calls by id, so a default id has to be unique.
            call = _parse_call(value, default_id=f"call_{len(self._names)}")
            self._names[call.id] = call.name
            for key in (call.name, None):
                self._queues.setdefault(key, collections.deque()).append(call.id)
            calls.append(call)
        return tuple(calls)

    def match_tool_result(self, name: str | None, call_id: str | None) -> tuple[str, str | None]:
        """Returns the function's name and the call's id. Results without ids are in call order."""
        if call_id is None and (queue := self._queues.get(name)):
            while len(queue) > 1 and queue[0] in self._answered_ids:
                queue.popleft()
            call_id = queue[0]
        if call_id is None and name:
            return name, None
        if call_id is None or call_id not in self._names:
            raise MoejaxError(f"no call before this result has the tool_call_id {call_id!r:.80}")
        self._answered_ids.add(call_id)
        return self._names[call_id], call_id


def _parse_message(value: Any, history: _CallHistory) -> Message:
    fields = drop_nulls(value) if isinstance(value, Mapping) else {}
    role = fields.get("role")
    if role not in ROLES or fields.keys() - MESSAGE_KEYS - _IGNORED_KEYS:
        raise MoejaxError(
            f"a message must have a role ({', '.join(ROLES)}), and otherwise only content, name, "
            f"reasoning, tool_calls or tool_call_id, not {value!r:.100}"
        )
    for key, replacement in _UNSUPPORTED_KEYS.items():
        if fields.get(key):
            raise MoejaxError(f"a message's {key} is not supported; use {replacement} instead")
    reasoning = _validate_string(
        _read_aliased_field(fields, _REASONING_KEYS, default=""), "reasoning"
    )
    calls = history.add_calls(_validate_list(fields.get("tool_calls"), "tool_calls"))
    if role != "assistant" and (calls or reasoning):
        raise MoejaxError(
            f"only assistant messages can have reasoning and tool_calls, but the role is {role!r}"
        )
    if "content" not in fields and role != "assistant":
        raise MoejaxError(f"a message with role {role!r} needs content")
    name = _validate_string(fields.get("name", ""), "name") or None
    call_id = _validate_string(fields.get("tool_call_id", ""), "tool_call_id") or None
    if role == "tool":
        name, call_id = history.match_tool_result(name, call_id)
    if name and not _SPEAKER_NAME.fullmatch(name):
        raise MoejaxError(
            f"name must have at most 128 letters, digits and characters of _.-, not {name!r:.80}"
        )
    text, attachments = _parse_content(fields.get("content", ""))
    if attachments and role != "user":
        raise MoejaxError(
            f"only user messages can contain images and audio, but the role is {role!r}"
        )
    refusal = _validate_string(fields.get("refusal", ""), "refusal")
    if refusal and refusal != text:
        text = f"{text}\n{refusal}" if text else refusal
    return Message(role, text, reasoning, calls, name, call_id, attachments)


def _read_aliased_field(fields: Mapping[str, Any], keys: Sequence[str], default: Any) -> Any:
    """Returns the value of whichever of `keys` is set. Several must have the same value."""
    present = [key for key in keys if fields.get(key, "") != ""]
    for key in present[1:]:
        if fields[key] != fields[present[0]]:
            raise MoejaxError(
                f"{present[0]} and {key} are the same field, but have different values: "
                f"{fields[present[0]]!r:.50} and {fields[key]!r:.50}"
            )
    return fields[present[0]] if present else default


def _parse_content(content: Any) -> tuple[str, tuple[Attachment, ...]]:
    if not isinstance(content, list | tuple):
        return _validate_string(content, "a message's content"), ()
    text = ""
    attachments = []
    for part in content:
        part_type = str(part.get("type")) if isinstance(part, Mapping) else None
        if part_type in ("text", "refusal"):
            text += _validate_string(part.get(part_type), f"a content part's {part_type}")
        elif part_type in _MEDIA_PART_TYPES:
            data = _decode_media_part(part_type, part.get(part_type))
            attachments.append(Attachment(len(text), _MEDIA_PART_TYPES[part_type].modality, data))
        else:
            part_types = ", ".join(["text", *_MEDIA_PART_TYPES])
            raise MoejaxError(
                f'each part of content needs a "type" among {part_types}, not {part_type!r:.80}'
            )
    return text, tuple(attachments)


def _decode_media_part(part_type: str, value: Any) -> bytes:
    """Decodes inline data. Paths and URLs are rejected, since a server's clients send messages."""
    _, data_key, prefix_pattern = _MEDIA_PART_TYPES[part_type]
    data = value.get(data_key) if isinstance(value, Mapping) else value
    if isinstance(data, str) and (prefix := re.match(prefix_pattern, data)):
        with contextlib.suppress(ValueError):
            return base64.b64decode("".join(data[prefix.end() :].split()), validate=True)
    expected = "a data: URL in base64" if prefix_pattern else "base64"
    raise MoejaxError(
        f"{part_type}.{data_key} must be {expected}: messages cannot refer to files or URLs"
    )


def _parse_call(value: Any, default_id: str) -> ToolCall:
    if isinstance(value, ToolCall):
        value = value.to_dict()
    function = _unwrap_function(value, "a tool call")
    arguments = _read_aliased_field(function, ARGUMENT_KEYS, default="")
    if isinstance(arguments, str):
        arguments = validate_unicode(arguments)
    else:
        arguments = serialize_json(arguments, "arguments")
    call_id = _validate_string(value.get("id") or default_id, "a tool call's id")
    return ToolCall(function["name"], arguments, call_id)


def _parse_tools(tools: Any) -> list[Tool]:
    functions: dict[str, Tool] = {}
    for function in map(_parse_tool, _validate_list(tools, "tools")):
        if functions.setdefault(function["name"], function) != function:
            raise MoejaxError(
                f"tools has two different functions named {function['name']!r}; "
                "each name must be unique"
            )
    return list(functions.values())


def _parse_tool(tool: Any) -> Tool:
    function = json.loads(serialize_json(_unwrap_function(tool, "a tool"), "a tool"))
    _validate_string(function.get("description", ""), "a tool's description")
    if not all(isinstance(function.get(key, {}), dict) for key in _SCHEMA_KEYS):
        raise MoejaxError(f"the parameters of {function['name']} must be a JSON schema")
    if tool.get("strict"):  # beside "function" instead of inside it
        function.setdefault("strict", True)
    _read_aliased_field(function, _SCHEMA_KEYS, default=None)  # rejects two different schemas
    return {"parameters" if key in _SCHEMA_KEYS else key: value for key, value in function.items()}


def _unwrap_function(value: Any, description: str) -> dict[str, Any]:
    """Returns the fields of a function, which `{"type": "function", "function": ...}` may wrap."""
    is_function = isinstance(value, Mapping) and value.get("type", "function") == "function"
    function = value.get("function", value) if is_function else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not function or not isinstance(name, str) or not FUNCTION_NAME.fullmatch(name):
        raise MoejaxError(
            f"{description} must be a function, with a name of letters, digits and _.-, "
            f"not {value!r:.100}"
        )
    return {key: field for key, field in drop_nulls(function).items() if key != "type"}


def _apply_tool_choice(tool_choice: Any, tools: list[Tool]) -> tuple[list[Tool], list[Tool]]:
    """Returns the tools that the model is shown, and those of which it must call one."""
    if isinstance(tool_choice, Mapping) and tool_choice.get("type") == "allowed_tools":
        allowed = tool_choice.get("allowed_tools")
        if not isinstance(allowed, Mapping) or allowed.get("mode") not in ("auto", "required"):
            raise MoejaxError('allowed_tools needs tools, and a mode of "auto" or "required"')
        allowed_tools = _validate_list(allowed.get("tools"), "allowed_tools.tools")
        names = {_unwrap_function(tool, "an allowed tool")["name"] for tool in allowed_tools}
        tools = _select_tools(tools, names)
        tool_choice = allowed["mode"]
    if tool_choice == "none":
        return [], []
    if tool_choice in (None, "auto"):
        return tools, []
    if tool_choice == "required" and tools:
        return tools, tools
    if not isinstance(tool_choice, str):
        tool_choice = _unwrap_function(tool_choice, "tool_choice")["name"]
    return tools, _select_tools(tools, {tool_choice})


def _select_tools(tools: list[Tool], names: set[str]) -> list[Tool]:
    if unknown_names := names - {tool["name"] for tool in tools}:
        raise MoejaxError(
            f"tool_choice is {min(unknown_names)!r:.80}, but tools has no such function"
        )
    return [tool for tool in tools if tool["name"] in names]


def _validate_string(value: Any, description: str) -> str:
    if not isinstance(value, str):
        raise MoejaxError(f"{description} must be a string, not {value!r:.100}")
    return validate_unicode(value)


def _validate_list(value: Any, description: str) -> Sequence:
    if not isinstance(value, list | tuple | None):
        raise MoejaxError(f"{description} must be a list, not {value!r:.100}")
    return value or ()
