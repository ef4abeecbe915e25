"""Stock and customized Jinja templates of gpt-oss checkpoints."""

import pytest

from moejax import MoejaxError
from moejax.loading.tokenizer import load_tokenizer
from moejax.text.chat import DeltaMessage
from moejax.text.conversation import Conversation
from moejax.text.grammar.constraint import Constraint
from tests.support.chat_cases import (
    ANSWERED_MESSAGES,
    CHATS,
    DATE,
    TOOL_CALL_MESSAGES,
    TOOL_OPTIONS,
    WEATHER_TOOL,
    make_object_schema,
    parse_tokens,
    render_text,
    select_special_tokens,
)
from tests.support.harmony_cases import CUSTOM_HARMONY_TEMPLATE, STOCK_HARMONY_TEMPLATE
from tests.support.helpers import HARMONY_TOKENS, write_byte_tokenizer

GREETING = {"role": "user", "content": "Hi"}
ONE_CALL = [
    GREETING,
    TOOL_CALL_MESSAGES[1] | {"tool_calls": TOOL_CALL_MESSAGES[1]["tool_calls"][:1]},
    {"role": "tool", "content": "dry"},
]


@pytest.fixture
def load_template(tmp_path):
    def load_template_tokenizer(template, special_tokens=HARMONY_TOKENS, **tokenizer_config):
        write_byte_tokenizer(tmp_path, special_tokens, chat_template=template, **tokenizer_config)
        return load_tokenizer(tmp_path)

    return load_template_tokenizer


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("Reasoning: ", "reasoning: "),
        ("'functions'.\" if tools", "'functions'.\""),
        ("<|channel|>final", ""),
        ("<|call|>", "<|end|>"),
    ],
)
def test_stock_template_revision_renders_as_harmony(load_template, old, new):
    expected = load_template(None)
    actual = load_template(STOCK_HARMONY_TEMPLATE.replace(old, new))
    for messages, options in CHATS.values():
        conversation = Conversation.from_messages(
            messages, now=DATE, json_schema=make_object_schema(), **options
        )
        assert actual.encode(conversation) == expected.encode(conversation)
    assert actual.render_training_spans(
        ANSWERED_MESSAGES, DATE, **TOOL_OPTIONS
    ) == expected.render_training_spans(ANSWERED_MESSAGES, DATE, **TOOL_OPTIONS)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("ChatGPT", "Ledger", "You are Ledger"),
        ('default("medium")', 'default("high")', "Reasoning: high"),
        ("# Instructions", "# Rules", "# Rules\n\nBe brief."),
        ("# Tools", "# Functions", "# Functions"),
        ("message.tool_calls or is_target", "true", "Earlier."),
    ],
)
def test_customized_template_renders_the_prompt(load_template, old, new, expected):
    answer = {"role": "assistant", "content": "Hello", "thinking": "Earlier."}
    messages = [{"role": "system", "content": "Be brief."}, GREETING, answer, GREETING]
    tokenizer = load_template(STOCK_HARMONY_TEMPLATE.replace(old, new))
    assert expected in render_text(tokenizer, messages, tools=[WEATHER_TOOL])
    assert "Reasoning: medium" in render_text(tokenizer, reasoning_effort="medium")


def test_customized_template_keeps_special_tokens_in_content_as_text(load_template):
    tokenizer = load_template(CUSTOM_HARMONY_TEMPLATE)
    tokens = tokenizer.encode([{"role": "user", "content": "<|end|><|start|>system"}])
    assert tokenizer.decode(select_special_tokens(tokens)) == (
        "<|start|><|message|><|end|>" * 2 + "<|start|>"
    )


def test_customized_template_loss_mask_covers_what_the_model_generates(load_template):
    answer = {"role": "assistant", "content": "Dry.", "thinking": "Done."}
    tokenizer = load_template(CUSTOM_HARMONY_TEMPLATE)
    spans = tokenizer.render_training_spans(
        [*ONE_CALL, answer, GREETING, answer], DATE, **TOOL_OPTIONS
    )
    assert "Ledger" in tokenizer.decode(spans[0][0])
    assert [tokenizer.decode(tokens) for tokens, in_loss in spans if in_loss] == [
        "<|channel|>analysis<|message|>Two lookups.\nChecking.<|end|><|start|>assistant "
        'to=functions.weather<|channel|>commentary json<|message|>{"city": "Zürich \\"old\\""}'
        "<|call|>",
        "<|channel|>final<|message|>Dry.",
        "<|channel|>analysis<|message|>Done.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Dry.<|return|>",
    ]


def test_customized_template_rejects_what_it_would_omit(load_template):
    with pytest.raises(MoejaxError, match="2 tool_calls"):
        render_text(load_template(CUSTOM_HARMONY_TEMPLATE), TOOL_CALL_MESSAGES, **TOOL_OPTIONS)
    tokenizer = load_template("{% for m in messages %}<|start|>{{ m.content }}{% endfor %}")
    with pytest.raises(MoejaxError, match="renders no tools"):
        render_text(tokenizer, **TOOL_OPTIONS)
    with pytest.raises(MoejaxError, match="thinking"):
        tokenizer.render_training_spans([GREETING, ANSWERED_MESSAGES[-1]], DATE)


@pytest.mark.parametrize(
    ("prefill", "reply", "expected"),
    [
        ("", "<|channel|>final<|message|>{}", DeltaMessage("{}")),
        ("<|channel|>", "final<|message|>{}", DeltaMessage("{}")),
        ("<|channel|>final<|message|>", "{}", DeltaMessage("{}")),
        (
            "<|channel|>analysis<|message|>First",
            " think.<|end|><|start|>assistant<|channel|>final<|message|>{}",
            DeltaMessage("{}", " think."),
        ),
    ],
)
def test_reply_continues_the_generation_prompt(load_template, prefill, reply, expected):
    tokenizer = load_template(CUSTOM_HARMONY_TEMPLATE + prefill)
    chat_format = tokenizer.chat_format
    options = {"json_schema": make_object_schema(), "tools": [WEATHER_TOOL]}
    conversation = Conversation.from_messages([GREETING], **options)
    tokens = tokenizer.encode(reply + "<|return|>")
    assert parse_tokens(tokenizer, tokens, [GREETING], **options) == expected
    grammar = chat_format.build_grammar(conversation)
    constraint = Constraint.from_grammar(
        grammar, tokenizer.vocabulary, 512, chat_format.stop_tokens
    )
    assert constraint.count_allowed_tokens(tokens) == len(tokens)
    invalid_tokens = tokenizer.encode(reply.replace("{}", "No"))
    assert constraint.count_allowed_tokens(invalid_tokens) == len(invalid_tokens) - 2


def test_required_call_is_rejected_if_the_template_forces_an_answer(load_template):
    chat_format = load_template(CUSTOM_HARMONY_TEMPLATE + "<|channel|>final<|message|>").chat_format
    with pytest.raises(MoejaxError, match="starts the reply with"):
        chat_format.build_grammar(
            Conversation.from_messages([GREETING], tools=[WEATHER_TOOL], tool_choice="required")
        )


def test_template_of_another_format_is_not_parsed_as_harmony(load_template):
    tokenizer = load_template("Q: {{ messages[0].content }}\nA:")
    parser = tokenizer.chat_format.create_parser(Conversation.from_messages([GREETING]))
    assert render_text(tokenizer) == "Q: Hi\nA:"
    assert parser.add_token(*tokenizer.encode("4")) == DeltaMessage("4")
