"""Helpers for tools, schemas and replies, and the conversations of the harmony golden values."""

import datetime
import functools

from moejax.text.chat import DeltaMessage
from moejax.text.conversation import Conversation
from tests.support.cases import CONVERSATION


def make_tool(name, description=None, parameters=None):
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def make_tool_call(call_id, name, arguments):
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def make_object_schema(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def make_wrapper_schema(schema):
    return {"type": "object", "properties": {"next": schema}}


def build_reference_chain(
    length, wrap=make_wrapper_schema, prefix="#/$defs/", build_identifier=lambda name: {}
):
    """Returns a schema with `length` definitions, each of which refers to the next."""
    definitions = {
        f"d{index}": build_identifier(f"d{index}") | wrap({"$ref": f"{prefix}d{index + 1}"})
        for index in range(length)
    }
    definitions[f"d{length}"] = build_identifier(f"d{length}") | {"type": "string"}
    return {"$defs": definitions, "$ref": f"{prefix}d0"}


UNIT_SCHEMA = {"type": "string", "enum": ["c", "f"], "default": "c"}
WEATHER_TOOL = make_tool(
    "weather", "Now.", make_object_schema(["city"], city={"type": "string"}, unit=UNIT_SCHEMA)
)
_VARIANTS = [
    {"type": "string", "description": "By name", "default": "x"},
    make_object_schema(["id"], id={"type": "integer"}) | {"nullable": True, "description": "By id"},
    UNIT_SCHEMA,
]
_COMPLEX_SCHEMA = make_object_schema(
    ["who"],
    who={"oneOf": _VARIANTS, "description": "Whom", "default": None, "examples": ["Zoë", 3]},
    tags={"type": "array", "items": {"oneOf": _VARIANTS}, "title": "Tags", "default": ["a", 1.5]},
    place=make_object_schema(x={"type": ["integer", "null"]}, rest={"type": "array"})
    | {"description": "Where\nexactly"},
    note={"type": "string", "nullable": True, "default": 'say "hi"'},
    either={"anyOf": [{"type": "string"}, {"type": "null"}]},
) | {"description": "All of it"}
USER_MESSAGE = {"role": "user", "content": "Weather in Zürich and Oslo? <|call|>"}
TOOL_CALL_MESSAGES = [
    USER_MESSAGE,
    {
        "role": "assistant",
        "reasoning": "Two lookups.",
        "content": "Checking.",
        "tool_calls": [
            make_tool_call("a", "weather", '{"city": "Zürich \\"old\\""}'),
            make_tool_call("b", "clock", "{}"),
        ],
    },
    {"role": "tool", "tool_call_id": "b", "content": "noon"},
    {"role": "tool", "tool_call_id": "a", "content": '{"sky": "a \\"clear\\"\\none"}'},
]
ANSWERED_MESSAGES = [
    *TOOL_CALL_MESSAGES,
    {"role": "assistant", "reasoning": "Done.", "content": "Clear."},
]
TOOL_OPTIONS = {"tools": [WEATHER_TOOL, make_tool("clock")]}
CHATS = {
    "plain": (CONVERSATION, {}),
    "named": ([{"role": "user", "name": "ann", "content": "Hi"}], {"reasoning_effort": "high"}),
    "schemas": (
        [{"role": "developer", "content": "Be kind."}, USER_MESSAGE],
        {
            "tools": [make_tool("find", "One.\r\nTwo.\n", _COMPLEX_SCHEMA)],
            "reasoning_effort": "low",
        },
    ),
    "between calls": (TOOL_CALL_MESSAGES, TOOL_OPTIONS),
    "after an answer": ([*ANSWERED_MESSAGES, USER_MESSAGE], TOOL_OPTIONS),
    "calls again": ([*ANSWERED_MESSAGES, *TOOL_CALL_MESSAGES], TOOL_OPTIONS),
}
DATE = datetime.date(2025, 8, 5)  # the current date in the golden values


def parse_tokens(tokenizer, tokens, messages=(), **options):
    """Parses `tokens` as the reply to `messages`, and returns the concatenated output."""
    parser = tokenizer.chat_format.create_parser(Conversation.from_messages(messages, **options))
    deltas = [*map(parser.add_token, tokens), parser.flush()]
    return functools.reduce(DeltaMessage.append_delta, deltas)


def parse_text(tokenizer, text, messages=(), **options):
    return parse_tokens(tokenizer, tokenizer.encode(text), messages, **options)


def select_special_tokens(tokens):
    """Returns the tokens that a byte-level test tokenizer has beyond its 256 bytes."""
    return [token for token in tokens if token > 255]


def render_text(tokenizer, messages=({"role": "user", "content": "Hi"},), **options):
    conversation = Conversation.from_messages(messages, now=DATE, **options)
    return tokenizer.decode(tokenizer.encode(conversation))
