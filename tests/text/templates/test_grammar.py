"""The replies that a Jinja template's grammar allows, in each model's own layout."""

import json
import random

import jsonschema
import numpy as np
import pytest

from moejax import MoejaxError, ToolCall
from moejax.text.conversation import Conversation
from moejax.text.grammar.constraint import Constraint
from tests.support.chat_cases import make_object_schema, make_tool
from tests.support.template_cases import (
    PARAMETERS,
    QUESTION,
    TOOLS,
    build_template,
    build_tokenizer,
    parse_reply,
)

SCHEMA = make_object_schema(["celsius"], celsius={"type": "integer"})
ANSWER = '{"celsius": 17}'
ARGUMENTS = '{"city": "Lima", "days": 2}'
STRICT_TOOLS = [{"name": "weather", "parameters": PARAMETERS, "strict": True}, make_tool("clock")]
NAME_FIRST = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
NAME_LAST = f'{{"arguments": {ARGUMENTS}, "name": "weather"}}'
QWEN = f"<tool_call>\n{NAME_FIRST}\n</tool_call>"
CODER = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nLima\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
NORTH = f'{{"tool_call_id": "12", "tool_name": "weather", "parameters": {ARGUMENTS}}}'
INKLING = f'weather<|content_invoke_tool_json|>{{"name":"weather","args":{ARGUMENTS}}}'
INKLING += "<|end_message|>"
CALLS = [
    ("granite", f"<|tool_call|>[{NAME_FIRST}]", 1),
    ("granite", f"<tool_call>[{NAME_LAST}]", 1),
    ("granite", f"<tool_call>[{NAME_LAST}, {NAME_FIRST}]", 2),
    ("qwen", QWEN, 1),
    ("qwen", f"{QWEN}\n{QWEN}", 2),
    ("coder", CODER, 1),
    ("coder", CODER.removeprefix("<tool_call>\n"), 1),
    ("coder", f"{CODER}\n{CODER}", 2),
    ("north", f"<|START_ACTION|>[\n    {NORTH}\n]<|END_ACTION|>", 1),
    ("north", f"<|START_ACTION|>[\n    {NORTH},\n    {NORTH}\n]<|END_ACTION|>", 2),
    ("inkling", INKLING, 1),
    ("inkling", f"{INKLING}<|message_model|>{INKLING}", 2),
]
CONSTRAINTS = {
    "schema": {"tools": TOOLS, "json_schema": SCHEMA},
    "strict": {"tools": STRICT_TOOLS},
    "required": {"tools": TOOLS, "tool_choice": "required"},
}


@pytest.fixture(scope="module", params=[False, True], ids=["added", "special"])
def tokenizer(request, tmp_path_factory):
    return build_tokenizer(tmp_path_factory.mktemp("tokenizer"), is_special=request.param)


def build_constraint(tokenizer, template_name, **options):
    chat_format = build_template(tokenizer.vocabulary, template_name)
    grammar = chat_format.build_grammar(Conversation.from_messages(QUESTION, **options))
    return Constraint.from_grammar(grammar, tokenizer.vocabulary, 300, chat_format.stop_tokens)


def is_reply_allowed(tokenizer, template_name, reply, **options):
    tokens = tokenizer.encode(reply + "</s>")
    return build_constraint(tokenizer, template_name, **options).count_allowed_tokens(
        tokens
    ) == len(tokens)


@pytest.mark.parametrize("constraint", CONSTRAINTS)
@pytest.mark.parametrize(("template_name", "reply", "call_count"), CALLS, ids=range(len(CALLS)))
def test_grammar_allows_only_valid_calls(tokenizer, template_name, reply, call_count, constraint):
    options = CONSTRAINTS[constraint]
    is_allowed = constraint != "required" or call_count == 1
    assert is_reply_allowed(tokenizer, template_name, reply, **options) == is_allowed
    invalid_reply = "x".join(reply.rsplit("2", 1))
    assert not is_reply_allowed(tokenizer, template_name, invalid_reply, **options)
    parsed = parse_reply(tokenizer, template_name, reply + "</s>", **options)
    assert parsed.tool_calls == [ToolCall("weather", ARGUMENTS)] * call_count
    assert (parsed.text, parsed.defects) == ("", [])


@pytest.mark.parametrize(
    ("template_name", "opener"),
    [
        ("granite", ""),
        ("qwen", ""),
        ("coder", ""),
        ("north", "<|START_TEXT|>"),
        ("inkling", "<|content_text|>"),
    ],
)
def test_grammar_allows_the_answer_beside_tools(tokenizer, template_name, opener):
    options = CONSTRAINTS["schema"]
    assert is_reply_allowed(tokenizer, template_name, opener + ANSWER, **options)
    assert not is_reply_allowed(tokenizer, template_name, opener + '{"celsius": "17"}', **options)
    assert parse_reply(tokenizer, template_name, opener + ANSWER, **options).text == ANSWER
    assert is_reply_allowed(
        tokenizer, template_name, opener + "It is dry.", **CONSTRAINTS["strict"]
    )


@pytest.mark.parametrize(
    ("template_name", "before", "after"),
    [
        ("qwen", "<think>", "</think>\n\n"),
        ("qwen-thinking", "", "</think>\n\n"),
        ("north", "", "<|END_THINKING|><|START_TEXT|>"),
        ("inkling", "<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    ],
)
def test_reasoning_effort_applies_with_a_schema(tokenizer, template_name, before, after):
    reasoning = "It is {mild}."
    reply = before + reasoning + after
    options = CONSTRAINTS["schema"] | {"reasoning_effort": "high"}
    assert is_reply_allowed(tokenizer, template_name, reply + ANSWER, **options)
    assert not is_reply_allowed(tokenizer, template_name, reply + "17 degrees", **options)
    assert not is_reply_allowed(tokenizer, template_name, reply + ANSWER, **CONSTRAINTS["schema"])
    parsed = parse_reply(tokenizer, template_name, reply + ANSWER + "</s>", **options)
    assert (parsed.reasoning, parsed.text, parsed.defects) == (reasoning, ANSWER, [])


def test_sampled_tagged_calls_fit_their_schema(tokenizer):
    digit = {"type": "integer", "minimum": 0, "maximum": 9}
    parameters = make_object_schema(
        ["code", "version", "limit"],
        code={"type": "string", "minLength": 1, "maxLength": 3},
        version={"$ref": "#/$defs/Version"},
        limit={"anyOf": [digit, {"type": "null"}]},
        flag={"type": ["boolean", "null"]},
        sizes={"type": "array", "items": {"$ref": "#/$defs/Digit"}, "maxItems": 2},
    ) | {"$defs": {"Version": {"type": "string", "enum": ["1.1", "1.10"]}, "Digit": digit}}
    tools = [{"name": "find", "parameters": parameters, "strict": True}]
    options = {"tools": tools, "tool_choice": "find"}
    initial_constraint = build_constraint(tokenizer, "coder", **options)
    generator = random.Random(0)
    for _ in range(20):
        constraint = initial_constraint.copy()
        tokens = []
        while tokens[-1:] != tokenizer.encode("</s>"):
            mask = np.unpackbits(constraint.compute_bitmasks(())[0], bitorder="little")
            tokens.append(int(generator.choice(np.flatnonzero(mask))))
            constraint.accept_token(tokens[-1])
        reply = parse_reply(tokenizer, "coder", tokenizer.decode(tokens), **options)
        [call] = reply.tool_calls
        jsonschema.validate(json.loads(call.arguments), parameters)
        assert (reply.text, reply.defects) == ("", [])


def test_tagged_call_allows_undeclared_and_recursive_arguments(tokenizer):
    def is_call_allowed(parameters, reply):
        tools = [make_tool("weather", parameters=parameters)]
        return is_reply_allowed(tokenizer, "coder", reply, tools=tools, tool_choice="required")

    assert is_call_allowed({"allOf": [PARAMETERS]}, CODER)
    days = {"type": "array", "items": {"$ref": "#"}}
    recursive = make_object_schema(["city"], city={"type": "string"}, days=days)
    assert is_call_allowed(recursive, CODER.replace("2", '[{"city": "Oslo"}]'))
    assert not is_call_allowed(recursive, CODER.replace("2", "[[]]"))


def test_strict_tagged_call_rejects_unenforceable_keyword(tokenizer):
    function = {
        "name": "f",
        "parameters": make_object_schema(a={"type": "string", "pattern": "^a$"}),
    }
    build_constraint(tokenizer, "coder", tools=[function], tool_choice="required")
    with pytest.raises(MoejaxError, match="'pattern' cannot be enforced"):
        build_constraint(tokenizer, "coder", tools=[function | {"strict": True}])


def test_tagged_call_keeps_ref_key_in_constant(tokenizer):
    days = {"type": "array", "items": {"const": {"$ref": "#"}}}
    parameters = make_object_schema(["city"], city={"type": "string"}, days=days)
    tools = [make_tool("weather", parameters=parameters)]
    reply = CODER.replace("2", '[{"$ref": "#"}]')
    assert is_reply_allowed(tokenizer, "coder", reply, tools=tools, tool_choice="required")
