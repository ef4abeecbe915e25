"""Constrained decoding: JSON schemas, required tool calls and strict tools."""

import json

import jsonschema
import pytest

import moejax
from tests.support.chat_cases import UNIT_SCHEMA, USER_MESSAGE, make_object_schema, make_tool
from tests.support.helpers import ROOT, write_byte_tokenizer
from tests.support.template_cases import TOOLS_TEMPLATE, make_template_tokenizer

WORD_SCHEMA = {"type": "string", "maxLength": 5}
SIZES_SCHEMA = {
    "type": "array",
    "items": {"type": "integer", "minimum": 3, "maximum": 70},
    "maxItems": 3,
}
SCHEMA = {
    **make_object_schema(["name", "sizes"], name=WORD_SCHEMA, unit=UNIT_SCHEMA, sizes=SIZES_SCHEMA),
    "additionalProperties": False,
}
TOOLS = [make_tool("clock"), make_tool("measure", "Measures.", SCHEMA)]
SAMPLING = {"temperature": 1.5, "seed": 0, "max_tokens": 300}


def is_reply_allowed(engine, reply, **settings):
    """Returns whether the grammar of a chat request with `settings` accepts the prefix `reply`."""
    _, [sequence] = engine.prepare_request([[USER_MESSAGE]], **settings)._submission
    token_ids = engine.tokenizer.encode(reply)
    return sequence.request.constraint.count_allowed_tokens(token_ids) == len(token_ids)


@pytest.mark.slow
@pytest.mark.parametrize("draft", [None, "lookup"])
def test_random_weights_generate_valid_json_beside_unconstrained_call(tiny_model, tmp_path, draft):
    tokenizer = write_byte_tokenizer(tmp_path)
    engine = moejax.Engine(tiny_model, tokenizer, draft=draft)
    unconstrained_stream = engine.stream("a", ignore_eos=True, **SAMPLING)
    first_piece = next(unconstrained_stream)
    prompt = '{"name": "a", "sizes": [3, 4], "unit": "c"}'
    completions = engine.generate(prompt, n=6, json_schema=SCHEMA, **SAMPLING)
    for completion in completions:
        jsonschema.validate(json.loads(completion.text), SCHEMA)
        assert completion.finish_reason == "stop"
    assert len({completion.text for completion in completions}) > 3
    assert bool(engine.statistics.accepted) == bool(draft)

    reference_engine = moejax.Engine(tiny_model, tokenizer)
    assert completions == reference_engine.generate(prompt, n=6, json_schema=SCHEMA, **SAMPLING)
    expected_pieces = list(reference_engine.stream("a", ignore_eos=True, **SAMPLING))
    assert [first_piece, *unconstrained_stream] == expected_pieces


@pytest.mark.slow
def test_harmony_grammar_allows_reasoning_and_can_require_call():
    engine = moejax.Engine.load(ROOT / "checkpoints/tiny-gpt-oss", mesh="data=1")
    reply = engine.chat([USER_MESSAGE], json_schema=SCHEMA)
    jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert reply.finish_reason == "stop"
    assert reply.defects == []

    reasoning_prefix = (
        "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>"
    )
    assert is_reply_allowed(engine, reasoning_prefix, json_schema=SCHEMA)
    assert not is_reply_allowed(engine, reasoning_prefix + "Hmm", json_schema=SCHEMA)

    reply = engine.chat([USER_MESSAGE], tools=TOOLS, tool_choice="measure")
    [tool_call] = reply.tool_calls
    jsonschema.validate(json.loads(tool_call.arguments), SCHEMA)
    assert tool_call.name == "measure"
    assert reply.text == ""
    assert reply.finish_reason == "tool_calls"


@pytest.mark.slow
@pytest.mark.parametrize("delimiter", ["<|tool_call|>", "<tool_call>"])
def test_template_grammar_can_require_call(tiny_model, tmp_path, delimiter):
    template = TOOLS_TEMPLATE.replace("<|tool_call|>", delimiter)
    engine = moejax.Engine(tiny_model, make_template_tokenizer(tmp_path, template))
    completions = engine.generate(
        [[USER_MESSAGE]], n=4, tools=TOOLS, tool_choice="required", **SAMPLING
    )
    for completion in completions:
        [tool_call] = completion.tool_calls
        schema = SCHEMA if tool_call.name == "measure" else {"const": {}}
        jsonschema.validate(json.loads(tool_call.arguments), schema)
        assert completion.text == ""
        assert completion.finish_reason == "tool_calls"


@pytest.mark.parametrize("opening", ["<|tool_call|>", "So.<|tool_call|>", "So. <tool_call>"])
def test_strict_tool_is_enforced_after_any_opening(tiny_model, tmp_path, opening):
    engine = moejax.Engine(tiny_model, make_template_tokenizer(tmp_path, TOOLS_TEMPLATE))
    tools = [{"name": "f", "parameters": make_object_schema(["a"], a=WORD_SCHEMA), "strict": True}]
    call_prefix = opening + '[{"name": "f", "arguments": {"a": '
    assert is_reply_allowed(engine, call_prefix + '"b"}}]', tools=tools)
    assert not is_reply_allowed(engine, call_prefix + "3", tools=tools)
    assert is_reply_allowed(engine, "1 <tool 2</s>", tools=tools)


def test_unenforceable_schema_is_rejected_only_for_strict_tool(tiny_model, tmp_path):
    engine = moejax.Engine(tiny_model, write_byte_tokenizer(tmp_path))
    parameters = make_object_schema(a={"type": "array", "uniqueItems": True})
    tool = {"name": "tag", "parameters": parameters}
    assert not is_reply_allowed(engine, "<|channel|>final", tools=[tool], tool_choice="required")
    with pytest.raises(moejax.MoejaxError, match="the schema of tag cannot be used.*uniqueItems"):
        engine.chat([USER_MESSAGE], tools=[tool | {"strict": True}])


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"json_schema": {"type": "text"}}, "Invalid type: text"),
        (
            {"json_schema": {"type": "array", "uniqueItems": True}},
            "Unimplemented keys.*uniqueItems",
        ),
        ({"json_schema": {"type": "string", "minLength": 3, "maxLength": 2}}, "Unsatisfiable"),
        ({"json_schema": "object"}, "must be an object"),
        ({"json_schema": {}, "ignore_eos": True}, "ignore_eos must be False with json_schema"),
        ({"tools": [make_tool("f")]}, "the prompt must be messages"),
        ({"logprobs": 21}, "logprobs must be an integer from 0 to 20"),
    ],
)
def test_invalid_settings_are_rejected_before_any_step(
    tiny_model, tmp_path, settings, expected_message
):
    engine = moejax.Engine(tiny_model, write_byte_tokenizer(tmp_path))
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        engine.stream("a", **settings)


def test_schema_requires_stop_token(tmp_path):
    model = moejax.random_model(moejax.GptOssConfig.tiny(), mesh="data=1")
    engine = moejax.Engine(model, write_byte_tokenizer(tmp_path))
    engine.stream("a", json_schema={}, stop_tokens=[260])
    with pytest.raises(moejax.MoejaxError, match="needs a stop token"):
        engine.stream("a", json_schema={})
