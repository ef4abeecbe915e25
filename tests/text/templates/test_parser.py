"""Malformed tool calls and reasoning, as reported in the trackers of vLLM and llama.cpp."""

import json
import sys

import hypothesis
import jsonschema
import pytest
from hypothesis import strategies

from moejax.generation.outputs import Completion
from tests.support.chat_cases import make_object_schema, make_tool
from tests.support.template_cases import (
    BLOCK,
    DELIMITERS,
    JSON_CALL,
    QUESTION,
    TOOLS,
    build_chunk_tokenizer,
    build_tokenizer,
    generate_pieces,
    parse_reply,
    split_text_randomly,
)

LIMA = ("weather", {"city": "Lima"})
LIMA_2 = ("weather", {"city": "Lima", "days": 2})
CLOCK = ("clock", {})
FUNCTION = "<function=weather>\n"
CITY = "<parameter=city>\nLima\n"
DAYS = "<parameter=days>\n2\n"
CLOSE = "</parameter>\n"
END = "</function>\n</tool_call>"
TAGGED_BLOCK = f"<tool_call>\n{FUNCTION}{CITY}{CLOSE}{END}"


@pytest.fixture(scope="module", params=[False, True], ids=["added", "special"])
def tokenizer(request, tmp_path_factory):
    return build_tokenizer(tmp_path_factory.mktemp("tokenizer"), is_special=request.param)


def parse_chunks(template_name, chunks, **options):
    chat_format = build_chunk_tokenizer(template_name, chunks).chat_format
    tokens = [*range(1, len(chunks) + 1), 0]
    return Completion.from_pieces(generate_pieces(chat_format, tokens, **options))


def summarize_reply(reply):
    return reply.text, reply.reasoning, reply.tool_calls, reply.defects, reply.language


def parse_in_all_splits(tokenizer, template_name, text, **options):
    """Parses a reply that the model ended, and checks that its tokenization does not matter."""
    options = {"tools": TOOLS} | options
    reply = parse_reply(tokenizer, template_name, text + "</s>", **options)
    for chunks in [[text], list(text), *(split_text_randomly(text, seed) for seed in range(3))]:
        assert summarize_reply(parse_chunks(template_name, chunks, **options)) == summarize_reply(
            reply
        )
    return reply


def get_calls(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<tool_call>{JSON_CALL}", [LIMA]),
        (f"<tool_call>\n<tool_call>{JSON_CALL}</tool_call></tool_call>", [LIMA]),
        (f"<tool_call>{JSON_CALL}\n{JSON_CALL}</tool_call>", [LIMA, LIMA]),
        (f'<|tool_call|>[{JSON_CALL}, {{"name": "clock"}},]', [LIMA, CLOCK]),
        (f"<|tool_call|>[{JSON_CALL}", [LIMA]),
        (f"<tool_call>{JSON_CALL[:-1]}\n</tool_call>{BLOCK}", [LIMA, LIMA]),
        (f"<tool_call>{JSON_CALL}}}</tool_call>", [LIMA]),
        (f"<tool_call>\n```json\n{JSON_CALL}\n```\n</tool_call>", [LIMA]),
        (f"{JSON_CALL}\n</tool_call>", [LIMA]),
        (f"```json\n[{JSON_CALL}]\n```", [LIMA]),
        ("<tool_call>{'name': 'weather', 'parameters': {'city': 'Lima',}}", [LIMA]),
        ('<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"Lima\\"}"}', [LIMA]),
        ('<tool_call>{"name": "weather", "arguments": {"city": "Lima", "days": "2"}}', [LIMA_2]),
        ('<tool_call>{"name": "weather", "arguments": {"city": "Lima"}, "days": 2}', [LIMA_2]),
        ('<tool_call>{"name": "weather", "city": "Lima"}', [LIMA]),
        ('<tool_call>{"name": "clock", "arguments": null}', [CLOCK]),
        (f'<tool_call>{{"type": "function", "function": {JSON_CALL}}}', [LIMA]),
        ('<tool_call>{"weather": {"city": "Lima"}}', [LIMA]),
        (f"<tool_call>{JSON_CALL.replace('weather', 'functions.Weather')}", [LIMA]),
        ('<tool_call>weather\n{"city": "Lima"}</tool_call>', [LIMA]),
        ("<|tool_call|>[weather(city='Lima', days=2), clock()]", [LIMA_2, CLOCK]),
        (f"<tool_call>\n{FUNCTION}{CITY}{DAYS}{END}", [LIMA_2]),
        (f"<tool_call>\n{FUNCTION}{DAYS}{CLOSE}{CLOSE}{CITY}{END}", [LIMA_2]),
        (f"<tool_call>\n{FUNCTION}{CITY}</tool_call>\n{TAGGED_BLOCK}", [LIMA, LIMA]),
        (f"<tool_call>\n{FUNCTION}{CITY}{CLOSE}<function=clock>\n{END}", [LIMA, CLOCK]),
        (f"<tool_call>\n{FUNCTION}{CITY}{CLOSE}", [LIMA]),
        (f"{FUNCTION}{CITY}{CLOSE}{END}", [LIMA]),
        ('<function=weather><parameter="city">Lima</parameter></function>', [LIMA]),
        ('<function=weather>{"city": "Lima"}</function>', [LIMA]),
    ],
)
def test_unambiguous_call_is_recovered(tokenizer, text, expected):
    reply = parse_in_all_splits(tokenizer, "qwen", text)
    assert get_calls(reply) == expected
    assert (reply.text, reply.defects, reply.finish_reason) == ("", [], "tool_calls")


@pytest.mark.parametrize(
    "value", ["a</function>b", "\n x \n", "a</tool_call>b", "<think></think>", "007", '"a"', ""]
)
def test_string_argument_is_unchanged(tokenizer, value):
    json_block = BLOCK.replace('"Lima"', json.dumps(value))
    for text in (json_block, TAGGED_BLOCK.replace("Lima", value)):
        reply = parse_in_all_splits(tokenizer, "qwen", text)
        assert (get_calls(reply), reply.defects) == ([("weather", {"city": value})], [])


@pytest.mark.parametrize(
    ("text", "expected_calls", "expected_text", "expected_defect"),
    [
        ('<tool_call>{"name": "news"}', [("news", {})], "", "'news' is not an offered function"),
        ('<tool_call>{"name": "weather"}', [("weather", {})], "", "'city' of weather is required"),
        (
            TAGGED_BLOCK.replace(END, f"<parameter=days>two{CLOSE}{END}"),
            [("weather", {"city": "Lima", "days": "two"})],
            "",
            "'days' of weather is not of type integer",
        ),
        (
            TAGGED_BLOCK.replace("Lima", "Lima\n<parameter=unit>\nc"),
            [("weather", {"city": "Lima\n<parameter=unit>\nc"})],
            "",
            "contains a parameter tag",
        ),
        (f"{FUNCTION}{CITY}{CLOSE}{CITY}x{CLOSE}</function>", [], None, "has two values"),
        (
            f"{FUNCTION}{CITY}{CLOSE}Lima</function>",
            [("weather", {"city": f"Lima\n{CLOSE}Lima"})],
            "",
            "parameter tag",
        ),
        (f"{FUNCTION}Lima</function>", [], None, "malformed"),
        (f"{FUNCTION}{CITY}", [], None, "expected </parameter>"),
        (f'<tool_call>{{"name": 1}}</tool_call>{BLOCK}', [LIMA], '{"name": 1}</tool_call>', "name"),
        (f'<|tool_call|>[{JSON_CALL}, {{"na', [LIMA], '{"na', "truncated"),
        (f'<tool_call>{JSON_CALL[:-1]}, "x": 1}}', [], JSON_CALL[:-1] + ', "x": 1}', "outside"),
        ("Write <tool_call> first.", [], None, "malformed"),
        ("<tool_call></tool_call>", [], "", "malformed"),
        (f"{JSON_CALL} is an example.", [], None, "resembles a tool call"),
    ],
)
def test_ambiguous_call_is_reported(
    tokenizer, text, expected_calls, expected_text, expected_defect
):
    reply = parse_in_all_splits(tokenizer, "qwen", text)
    assert get_calls(reply) == expected_calls
    assert reply.text == (text if expected_text is None else expected_text)
    assert any(expected_defect in defect for defect in reply.defects)


@pytest.mark.parametrize(
    ("text", "expected_text", "call_count"),
    [
        (f"First.\n{BLOCK}\nNext.\n{BLOCK}\nDone.", "First.\n\nNext.\n\nDone.", 2),
        (f"{BLOCK}\nDone.", "Done.", 1),
        ('{"name": "Ann", "arguments": 3}', '{"name": "Ann", "arguments": 3}', 0),
        ('{"name": "clock"}', '{"name": "clock"}', 0),
        ("```python\nweather(city='Lima')\n```", "```python\nweather(city='Lima')\n```", 0),
    ],
)
def test_text_around_calls_is_kept(tokenizer, text, expected_text, call_count):
    reply = parse_in_all_splits(tokenizer, "qwen", text)
    assert (reply.text, get_calls(reply)) == (expected_text, [LIMA] * call_count)


@pytest.mark.parametrize("block", [BLOCK, TAGGED_BLOCK.replace(END, DAYS + CLOSE + END)])
def test_truncated_call_is_complete_or_reported(tokenizer, block):
    [complete] = parse_reply(tokenizer, "coder", block, tools=TOOLS).tool_calls
    for length in range(len("<tool_call>"), len(block)):
        reply = parse_reply(tokenizer, "coder", block[:length], tools=TOOLS)
        if reply.tool_calls:
            assert reply.tool_calls == [complete]
        else:
            assert reply.defects
            assert block[len("<tool_call>") : length].strip() in reply.text


STRING = {"type": "string"}
NULL = {"type": "null"}
DEFINITIONS = {"Version": {"enum": ["1.1", "1.10"]}, "Loop": {"$ref": "#/$defs/Loop"}}


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"anyOf": [STRING, NULL]}, "90210", "90210"),
        ({"anyOf": [STRING, NULL]}, '{"a":1}', '{"a":1}'),
        ({"anyOf": [STRING, NULL]}, "None", None),
        ({"type": ["null", "string"]}, "true", "true"),
        (STRING, "null", "null"),
        ({"$ref": "#/$defs/Version"}, "1.10", "1.10"),
        ({"allOf": [{"$ref": "#/$defs/Version"}]}, "1.1", "1.1"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"oneOf": [{"type": "integer"}, NULL]}, " 5 ", 5),
        ({"type": ["string", "integer"]}, "5", 5),
        ({"type": ["string", "integer"]}, "5.50", "5.50"),
        ({"type": "boolean"}, "False", False),
        ({"type": "number"}, "-1e3", -1000.0),
        ({"type": "array", "items": {"type": "integer"}}, "[1, '2']", [1, 2]),
        ({"type": "object"}, "{'a': True, 'b': 'it\\'s \"x\"'}", {"a": True, "b": 'it\'s "x"'}),
    ],
)
def test_tagged_value_has_the_type_of_its_schema(tokenizer, schema, text, expected):
    tools = [
        make_tool("weather", parameters=make_object_schema(city=schema) | {"$defs": DEFINITIONS})
    ]
    reply = parse_reply(tokenizer, "coder", TAGGED_BLOCK.replace("Lima", text), tools=tools)
    assert reply.tool_calls[0].arguments == json.dumps({"city": expected})
    assert reply.defects == []
    jsonschema.validate({"city": expected}, tools[0]["function"]["parameters"])


@pytest.mark.parametrize(
    ("template_name", "text", "reasoning", "answer", "calls", "has_defect"),
    [
        ("deepseek", "<think>a</think>\n\nb", "a", "b", [], False),
        ("qwen", " <think><think>a</think></think>\n\n b", "a", " b", [], False),
        ("qwen-thinking", "<think>a <think></think>b", "a <think>", "b", [], False),
        ("qwen", "Use <think> and </think>.", "", "Use <think> and </think>.", [], False),
        ("qwen", "a</think>b", "", "a</think>b", [], True),
        ("qwen", "<think>a", "a", "", [], True),
        ("qwen", f"<think>a\n{BLOCK}\n{BLOCK}", "a\n", "", [LIMA, LIMA], False),
        ("qwen-thinking", f"a{TAGGED_BLOCK}\n</think>\n\n", "a", "", [LIMA], False),
        ("qwen", f"<think>{BLOCK}No.</think>b", f"{BLOCK}No.", "b", [], False),
        ("qwen", f"<think>{BLOCK}</think>{BLOCK}", BLOCK, "", [LIMA], False),
        ("qwen", f"<think>{BLOCK}No.{BLOCK}", f"{BLOCK}No.", "", [LIMA], False),
        ("qwen", f"<think>{BLOCK}No.</think>", f"{BLOCK}No.", "", [], True),
        ("north", f"a<|START_ACTION|>[{JSON_CALL}]<|END_ACTION|>", "a", "", [LIMA], False),
        ("north", "a<|START_TEXT|>b", "a", "b", [], False),
        ("north", "a<|END_THINKING|>b<|END_TEXT|>", "a", "b", [], False),
        ("inkling", f"Oh, so<|content_invoke_tool_json|>{JSON_CALL}", "", "Oh, so", [LIMA], False),
    ],
)
def test_parser_recovers_from_misplaced_reasoning_delimiters(
    tokenizer, template_name, text, reasoning, answer, calls, has_defect
):
    tools = None if template_name == "deepseek" else TOOLS
    reply = parse_in_all_splits(tokenizer, template_name, text, tools=tools)
    assert (reply.reasoning, reply.text, get_calls(reply)) == (reasoning, answer, calls)
    assert bool(reply.defects) == has_defect


def test_call_in_truncated_reasoning_is_not_executed(tokenizer):
    reply = parse_reply(tokenizer, "qwen", f"<think>a{BLOCK}", tools=TOOLS)
    assert (reply.reasoning, reply.tool_calls) == (f"a{BLOCK}", [])


FRAGMENTS = [*DELIMITERS, JSON_CALL, FUNCTION, CITY, DAYS, CLOSE, "</function>", "weather(", "```"]
FRAGMENTS += [*"{}[]\"',\n <", "§", "§"]


@hypothesis.settings(max_examples=300)
@hypothesis.given(
    strategies.sampled_from(["granite", "qwen", "qwen-thinking", "north", "inkling"]),
    strategies.lists(strategies.sampled_from(FRAGMENTS), min_size=1, max_size=14),
)
def test_any_reply_keeps_its_text_in_any_tokenization(template_name, fragments):
    text = "".join(fragments)
    reply = parse_chunks(template_name, fragments, tools=TOOLS)
    for chunks in (list(text), [text]):
        assert summarize_reply(parse_chunks(template_name, chunks, tools=TOOLS)) == summarize_reply(
            reply
        )
    kept = [reply.text, reply.reasoning, *(call.arguments for call in reply.tool_calls)]
    assert "".join(kept).count("§") == text.count("§")


@pytest.mark.parametrize(
    "unit", [BLOCK, "<tool_call>{", "<tool_call>['", FUNCTION + CITY, f"<think>{BLOCK}</think>"]
)
def test_parser_call_count_is_linear_in_reply_length(unit):
    def count_calls(repetitions):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            parse_chunks("qwen", [unit] * repetitions, tools=TOOLS)
        finally:
            sys.setprofile(None)
        return len(events)

    assert count_calls(400) < 5 * count_calls(100)


@pytest.mark.parametrize(
    ("prefill", "text", "transcript", "language", "has_defect"),
    [
        (None, "language English<asr_text>Hello.", "Hello.", "English", False),
        (None, "language None<asr_text>", "", "", False),
        (None, "lang is short.", "lang is short.", "", False),
        (None, "language Eng", "language Eng", "", True),
        ("language French<asr_text>", "language courant", "language courant", "French", False),
        ("language French", "<asr_text>Oui.", "Oui.", "French", False),
        ("language French<asr_text>Oui", ", merci.", ", merci.", "French", False),
    ],
)
def test_transcript_excludes_its_language(
    tokenizer, prefill, text, transcript, language, has_defect
):
    messages = [*QUESTION, {"role": "assistant", "content": prefill}] if prefill else QUESTION
    reply = parse_in_all_splits(tokenizer, "asr", text, messages=messages, tools=None)
    assert (reply.text, reply.language, bool(reply.defects)) == (transcript, language, has_defect)
    assert reply.to_dict().get("language", "") == language
