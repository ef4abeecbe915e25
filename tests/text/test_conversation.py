"""Parsing and validation of messages and tools."""

import json

import pytest

from moejax import MoejaxError, ToolCall
from moejax.text.conversation import Conversation
from tests.support.chat_cases import make_tool, make_tool_call
from tests.support.template_cases import PARAMETERS, make_template_tokenizer


@pytest.mark.parametrize(
    ("message", "options", "expected_message"),
    [
        ({"content": [{"type": "image_url"}]}, {}, "must be a data: URL"),
        ({"content": None}, {}, "needs content"),
        ({"content": 3}, {}, "content must be a string"),
        ({"role": "tool", "tool_call_id": "x"}, {}, "no call before this result"),
        ({"tool_calls": [make_tool_call("a", "f", "{}")]}, {}, "only assistant messages can have"),
        ({"name": "a to=b"}, {}, "name must have at most 128 letters"),
        ({}, {"tools": [make_tool("two words")]}, "a tool must be a function"),
        ({}, {"tools": [{"type": "web_search"}]}, "a tool must be a function"),
        ({}, {"tools": [make_tool("f", parameters=[])]}, "must be a JSON schema"),
        ({}, {"tools": [make_tool("f", parameters={"a": {1, 2}})]}, "a tool must be JSON"),
        (
            {},
            {"tools": [make_tool("f", "", json.loads('{"a":' * 99 + "1" + "}" * 99))]},
            "nested more",
        ),
        ({}, {"tools": [make_tool("f")], "tool_choice": "g"}, "tools has no such function"),
        ({}, {"tool_choice": "required"}, "tools has no such function"),
        ({}, {"tool_choice": {"type": "allowed_tools"}}, "allowed_tools needs tools, and a mode"),
        ({}, {"tools": [make_tool("f")]}, "the chat template has no tool calls"),
        ({}, {"json_schema": {"const": "\ud800"}}, "not valid Unicode"),
        ({}, {"json_schema": dict}, "a JSON schema must be an object"),
        ({}, {"reasoning_effort": "max"}, "must be one of none, low, medium, high"),
    ],
)
def test_encode_rejects_invalid_messages_and_tools(tmp_path, message, options, expected_message):
    with pytest.raises(MoejaxError, match=expected_message):
        messages = [{"role": "user", "content": "Hi"} | message]
        make_template_tokenizer(tmp_path).encode(Conversation.from_messages(messages, **options))


@pytest.mark.parametrize(("mode", "required"), [("auto", []), ("required", ["g"])])
def test_allowed_tools_restricts_offered_tools(mode, required):
    allowed_tools = {"mode": mode, "tools": [make_tool("g")]}
    conversation = Conversation.from_messages(
        [],
        tools=[make_tool("f"), make_tool("g")],
        tool_choice={"type": "allowed_tools", "allowed_tools": allowed_tools},
    )
    assert [tool["name"] for tool in conversation.tools] == ["g"]
    assert [tool["name"] for tool in conversation.required_tools] == required


@pytest.mark.parametrize(
    "fields", [{"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}]
)
def test_refusal_becomes_assistant_content(fields):
    assert (
        Conversation.from_messages([{"role": "assistant", **fields}]).messages[0].content == "No."
    )


def test_results_without_ids_match_calls_in_order():
    calls = {"role": "assistant", "tool_calls": [{"name": "f"}, {"name": "g"}]}
    result = {"role": "tool", "content": "1"}
    messages = Conversation.from_messages([calls, result, result] * 2).messages
    expected = [(call.name, call.id) for message in messages for call in message.calls]
    results = [(message.name, message.call_id) for message in messages if message.role == "tool"]
    assert results == expected
    assert len(set(results)) == 4


def test_synonyms_of_fields_are_applied():
    tools = [{"function": {"name": "f", "input_schema": PARAMETERS}, "strict": True}]
    calls = [{"name": "f", "args": {"city": "Lima"}}]
    message = {"role": "assistant", "content": "", "refusal": "No.", "tool_calls": calls}
    conversation = Conversation.from_messages([message], tools=tools)
    assert conversation.tools == [{"name": "f", "parameters": PARAMETERS, "strict": True}]
    assert conversation.messages[0].content == "No."
    assert conversation.messages[0].calls == (ToolCall("f", '{"city": "Lima"}'),)


@pytest.mark.parametrize(
    ("fields", "tools", "expected_message"),
    [
        ({"function_call": {"name": "f"}}, None, "function_call is not supported; use tool_calls"),
        ({"reasoning": "a", "thinking": "b"}, None, "reasoning and thinking are the same field"),
        ({}, [make_tool("f"), make_tool("f", "Other.")], "two different functions named 'f'"),
    ],
)
def test_unsupported_or_conflicting_fields_are_rejected(fields, tools, expected_message):
    with pytest.raises(MoejaxError, match=expected_message):
        Conversation.from_messages([{"role": "assistant", "content": "a"} | fields], tools=tools)
