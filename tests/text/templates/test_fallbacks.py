"""Messages, tools and options reach the prompt of a Jinja template, or are rejected."""

import datetime
import json

import pytest

from moejax import MoejaxError
from moejax.text.conversation import Conversation
from moejax.text.grammar.rules import make_lenient_schema
from moejax.text.templates.chat_format import TemplateFormat
from tests.support.chat_cases import (
    make_tool_call,
)
from tests.support.template_cases import QUESTION, TEMPLATES, TOOLS, build_tokenizer

DIALOGUE_ONLY = """{# <tool_call> #}{% for m in messages if m.role in ("user", "assistant") %}
{{- m.role }}:{{ m.content }};{% endfor %}{{ "assistant:" if add_generation_prompt }}"""
SYSTEM = {"role": "system", "content": "Be brief."}
TWO_CALLS = {
    "role": "assistant",
    "tool_calls": [make_tool_call("a", "f", "{}"), make_tool_call("b", "g", "{}")],
}


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return build_tokenizer(tmp_path_factory.mktemp("tokenizer"), is_special=False).vocabulary


def render_prompt_text(vocabulary, source, messages, **options):
    template = TemplateFormat(source, vocabulary, {})
    return vocabulary.decode(
        template.render_prompt(Conversation.from_messages(messages, **options))
    )


def test_omitted_system_message_joins_the_next_user_message(vocabulary):
    messages = [SYSTEM, *QUESTION, {"role": "assistant", "content": "Yes"}]
    later = [{"role": "developer", "content": "In French."}, *QUESTION]
    prompt = "user:Be brief.\n\nHi;assistant:"
    expected = prompt + "Yes;user:In French.\n\nHi;assistant:"
    assert render_prompt_text(vocabulary, DIALOGUE_ONLY, messages + later) == expected
    conversation = Conversation.from_messages(messages, now=datetime.date(2026, 1, 1))
    spans = TemplateFormat(DIALOGUE_ONLY, vocabulary, {}).render_training_spans(conversation)
    assert [vocabulary.decode(tokens) for tokens, _ in spans] == [prompt, "Yes;"]


def test_omitted_tools_are_listed_once(vocabulary):
    without_tools = TEMPLATES["qwen"].replace("{{ tools | tojson if tools }}", "")
    for source in (TEMPLATES["qwen"], without_tools, DIALOGUE_ONLY):
        prompt = render_prompt_text(vocabulary, source, [SYSTEM, *QUESTION], tools=TOOLS)
        assert prompt.count('"required": ["city"]') == prompt.count("Be brief.") == 1


def test_omitted_tool_result_is_rejected(vocabulary):
    messages = [*QUESTION, TWO_CALLS, {"role": "tool", "content": "1"}]
    with pytest.raises(MoejaxError, match=r"does not render messages\[2\].*'tool'"):
        render_prompt_text(vocabulary, DIALOGUE_ONLY, messages)


def test_results_follow_call_order_if_the_template_has_no_ids(vocabulary):
    results = [{"role": "tool", "tool_call_id": key, "content": key} for key in "ba"]
    prompt = render_prompt_text(vocabulary, TEMPLATES["granite"], [*QUESTION, TWO_CALLS, *results])
    assert "<s>tool:a</s><s>tool:b</s>" in prompt


@pytest.mark.parametrize(
    ("source", "effort", "expected_ending"),
    [
        (TEMPLATES["qwen"], "none", "assistant:<think></think>"),
        (TEMPLATES["qwen-thinking"], "none", "assistant:<think></think>"),
        (TEMPLATES["deepseek"], "none", "assistant:<think></think>"),
        (TEMPLATES["deepseek"], None, "assistant:"),
        ("{{ '<think>' if enable_thinking else 'off' }}", "low", "<think>"),
        ("{{ '<think>' if enable_thinking else 'off' }}", None, "off"),
    ],
    ids=range(6),
)
def test_reasoning_effort_switches_reasoning(vocabulary, source, effort, expected_ending):
    assert render_prompt_text(vocabulary, source, QUESTION, reasoning_effort=effort).endswith(
        expected_ending
    )


def test_schema_ends_the_last_message(vocabulary):
    schema = {"type": "integer", "description": "In </s> degrees"}
    messages = [*QUESTION, TWO_CALLS, {"role": "tool", "content": "17"}]
    options = {"tools": TOOLS, "json_schema": make_lenient_schema(schema)}
    prompt = render_prompt_text(vocabulary, TEMPLATES["granite"], messages, **options)
    assert prompt.endswith(f"{json.dumps(schema)}</s><s>assistant:")
    assert "<s>tool:17\n\n" in prompt


def test_final_assistant_message_starts_a_transcript(vocabulary):
    messages = [*QUESTION, {"role": "assistant", "content": "language French<asr_text>"}]
    prompt = render_prompt_text(vocabulary, TEMPLATES["asr"] + "assistant:", messages)
    assert prompt == "assistant:language French<asr_text>"
