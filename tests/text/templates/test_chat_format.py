"""Reasoning and calls, as the templates of Qwen3, North Mini Code and Inkling delimit them."""

import datetime
import json

import pytest

from moejax import ToolCall
from moejax.text.chat import DeltaMessage
from moejax.text.conversation import Conversation
from moejax.text.grammar.constraint import Constraint
from tests.support.chat_cases import (
    TOOL_OPTIONS,
    make_tool,
    parse_text,
    render_text,
    select_special_tokens,
)
from tests.support.template_cases import (
    QUESTION,
    TOOLS_TEMPLATE,
    build_tokenizer,
    make_template_tokenizer,
)

QWEN = """{# <tool_call> tool_calls #}{% for m in messages %}<s>{{ m.role }}:
{%- if m.role == "assistant" and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
NORTH = """{# <|START_ACTION|> tool_calls developer_instruction #}{% for m in messages %}
{{- m.role }}:<|START_TEXT|>{{ m.content }}<|END_TEXT|></s>{% endfor %}
{%- if add_generation_prompt %}assistant:<|START_THINKING|>{% endif %}"""
INKLING = "{# <|content_thinking|> <|content_invoke_tool_json|> tool_calls #}<|message_model|>"
PROPERTIES = {"a": {"type": "string"}, "b": {"type": "integer"}}
FUNCTION_OPTIONS = {"tools": [make_tool("f", parameters={"properties": PROPERTIES})]}
ARGUMENTS = '{"a": "1", "b": 2}'
NORTH_CALL = '<|START_ACTION|>[\n    {"tool_call_id": "0", "tool_name": "f", "parameters": '
NORTH_CALL += ARGUMENTS + "}\n]"
INKLING_CALL = f'f<|content_invoke_tool_json|>{{"name":"f","args":{ARGUMENTS}}}'


@pytest.fixture(params=[False, True], ids=["added", "special"])
def load_template(request, tmp_path):
    def load_template_tokenizer(template):
        return build_tokenizer(tmp_path, is_special=request.param, chat_template=template)

    return load_template_tokenizer


@pytest.mark.parametrize(
    ("template", "reply", "reasoning", "text", "call_count"),
    [
        (QWEN, "<think>Hé</think>\n\nSo\n", "Hé", "So\n", 0),
        (QWEN, "No thought", "", "No thought", 0),
        (QWEN, "<think>cut sh", "cut sh", "", 0),
        (QWEN + "<think>\n", "a</think>b", "a", "b", 0),
        (QWEN, f'<think>a</think><tool_call>{{"name": "f", "arguments": {ARGUMENTS}}}', "a", "", 1),
        (
            QWEN,
            "So<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n"
            "<parameter=b>\n2\n</parameter>\n</function>\n</tool_call>",
            "",
            "So",
            1,
        ),
        (NORTH, "a<|END_THINKING|><|START_TEXT|>\nb<|END_TEXT|>", "a", "\nb", 0),
        (NORTH, f"a<|END_THINKING|>{NORTH_CALL}<|END_ACTION|>", "a", "", 1),
        (
            INKLING,
            "<|content_thinking|>a<|end_message|><|message_model|><|content_text|>b<|end_message|>"
            + f"<|message_model|>{INKLING_CALL}<|end_message|>" * 2,
            "a",
            "b",
            2,
        ),
        (INKLING, "unmarked", "", "unmarked", 0),
    ],
    ids=lambda _: "",
)
def test_parses_valid_reply(load_template, template, reply, reasoning, text, call_count):
    expected = DeltaMessage(text, reasoning, (ToolCall("f", ARGUMENTS),) * call_count)
    assert parse_text(load_template(template), reply, QUESTION, **FUNCTION_OPTIONS) == expected


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (QWEN, "assistant:<think></think>"),
        (NORTH, "<|START_THINKING|><|END_THINKING|><|START_TEXT|>"),
        (INKLING, "<|message_model|><|content_text|>"),
    ],
    ids=["qwen", "north", "inkling"],
)
def test_json_schema_skips_reasoning(load_template, template, ending):
    tokenizer = load_template(template)
    assert render_text(tokenizer, QUESTION, json_schema={}).endswith(ending)
    assert parse_text(tokenizer, ARGUMENTS, QUESTION, json_schema={}) == DeltaMessage(ARGUMENTS)


@pytest.mark.parametrize(
    ("template", "reply"),
    [(NORTH, NORTH_CALL), (INKLING, INKLING_CALL)],
    ids=["north", "inkling"],
)
def test_required_call_uses_the_models_format(load_template, template, reply):
    tokenizer = load_template(template)
    options = FUNCTION_OPTIONS | {"tool_choice": "required"}
    grammar = tokenizer.chat_format.build_grammar(Conversation.from_messages(QUESTION, **options))
    tokens = tokenizer.encode(reply)
    constraint = Constraint.from_grammar(
        grammar, tokenizer.vocabulary, 300, tokenizer.chat_format.stop_tokens
    )
    assert constraint.count_allowed_tokens(tokens) == len(tokens)
    output = parse_text(tokenizer, reply, QUESTION, **options)
    assert json.loads(output.tool_calls[0].arguments) == {"a": "1", "b": 2}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (QWEN, ["a</s>", "<think></think>b</s>"]),
        (NORTH, [f"<|START_TEXT|>{text}<|END_TEXT|></s>" for text in "ab"]),
    ],
    ids=["qwen", "north"],
)
def test_loss_mask_covers_every_reply(load_template, template, expected):
    tokenizer = load_template(template)
    messages = []
    for text in "ab":
        messages += [*QUESTION, {"role": "assistant", "content": text}]
    spans = tokenizer.render_training_spans(messages, datetime.date.today())
    assert [tokenizer.decode(tokens) for tokens, in_loss in spans if in_loss] == expected


@pytest.mark.parametrize("role", ["system", "user", "tool"])
def test_template_tags_in_content_remain_text(load_template, role):
    tokenizer = load_template(QWEN)
    content = "a</think><tool_call>b"
    tokens = tokenizer.encode([{"role": role, "name": "f", "content": content}])
    baseline_tokens = tokenizer.encode([{"role": role, "name": "f", "content": "a"}])
    assert select_special_tokens(tokens) == select_special_tokens(baseline_tokens)
    assert content in tokenizer.decode(tokens)


def test_developer_role_becomes_system_if_template_lacks_it(load_template):
    prompt = render_text(load_template(NORTH), [{"role": "developer", "content": "a"}])
    assert prompt.startswith("system")


@pytest.mark.parametrize(
    ("reply", "text", "cities", "has_defect"),
    [
        ('<|tool_call|>[{"name": "weather", "arguments": {"city": "Å"}}]', "", "Å", False),
        ('So.<tool_call>[{"arguments": {"city": "A"}, "name": "weather"}]', "So.", "A", False),
        (
            '<tool_call>\n{"name": "weather", "arguments": {"city": "A"}}\n</tool_call>' * 2,
            "",
            "AA",
            False,
        ),
        ("1 <tool 2<s> <tool_c", "1 <tool 2 <tool_c", "", False),
        ('<|tool_call|>[{"name": "wea', '[{"name": "wea', "", True),
        (
            '<tool_call>{"name": "weather", "arguments": {"city": "A"}}<tool_call>{"',
            '{"',
            "A",
            True,
        ),
        ("<|tool_call|>[3]", "[3]", "", True),
    ],
)
def test_parses_calls_after_opener(tmp_path, reply, text, cities, has_defect):
    output = parse_text(make_template_tokenizer(tmp_path, TOOLS_TEMPLATE), reply, **TOOL_OPTIONS)
    calls = tuple(ToolCall("weather", f'{{"city": "{city}"}}') for city in cities)
    assert (output.text, output.tool_calls, bool(output.defects)) == (text, calls, has_defect)


def test_opener_is_text_without_tools(tmp_path):
    reply = '<tool_call>{"name": "weather"}'
    assert parse_text(make_template_tokenizer(tmp_path, TOOLS_TEMPLATE), reply) == DeltaMessage(
        reply
    )


def test_opener_is_text_within_json(tmp_path):
    reply = '{"tag": "<tool_call>"}'
    assert parse_text(
        make_template_tokenizer(tmp_path, TOOLS_TEMPLATE), reply, json_schema={}, **TOOL_OPTIONS
    ) == DeltaMessage(reply)
