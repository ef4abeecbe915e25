"""Parsing of valid and malformed harmony replies."""

import hypothesis
import pytest
from hypothesis import strategies

from moejax import ToolCall
from moejax.generation.outputs import Completion, OutputProcessor
from moejax.loading.tokenizer import load_tokenizer
from moejax.text.chat import DeltaMessage
from moejax.text.conversation import Conversation
from tests.support.chat_cases import TOOL_OPTIONS, make_tool, parse_text, parse_tokens
from tests.support.harmony_cases import (
    ANALYSIS_HEADER,
    FINAL_HEADER,
    NEXT_MESSAGE,
    WEATHER_CALL_BODY,
    WEATHER_CALLS,
)
from tests.support.helpers import HARMONY_TOKENS, write_byte_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(write_byte_tokenizer(tmp_path_factory.mktemp("harmony")))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (
            f"{ANALYSIS_HEADER}Hmm é{NEXT_MESSAGE}{FINAL_HEADER}Four 🙂<|return|>",
            DeltaMessage("Four 🙂", "Hmm é"),
        ),
        (f"{ANALYSIS_HEADER}Cut{NEXT_MESSAGE}<|channel|>fi", DeltaMessage("", "Cut")),
        (f"{ANALYSIS_HEADER}Cut<|end|><|start|>assis", DeltaMessage("", "Cut")),
        (
            f"{ANALYSIS_HEADER}Cut{NEXT_MESSAGE}<|channel|>commentary to=functions.wea",
            DeltaMessage("", "Cut"),
        ),
        (
            f"<|channel|>commentary<|message|>Wait.{NEXT_MESSAGE}{FINAL_HEADER}Done.",
            DeltaMessage("Wait.\nDone."),
        ),
        (
            f"{ANALYSIS_HEADER}a{NEXT_MESSAGE}"
            f"{ANALYSIS_HEADER}{NEXT_MESSAGE}{ANALYSIS_HEADER}b{NEXT_MESSAGE}{FINAL_HEADER}c",
            DeltaMessage("c", "a\nb"),
        ),
        (f"{ANALYSIS_HEADER}a<|end|>\n<|start|>assistant{FINAL_HEADER}b", DeltaMessage("b", "a")),
        ("<|channel|>final <|constrain|>json<|message|>{}<|return|>", DeltaMessage("{}")),
        (
            f"<|channel|>analysis to=functions.weather code{WEATHER_CALL_BODY}",
            DeltaMessage(tool_calls=WEATHER_CALLS),
        ),
        (
            "<|channel|>commentary to=functions.weather<|message|>{'city': 'é'}<|call|>",
            DeltaMessage(tool_calls=WEATHER_CALLS),
        ),
        (
            f"<|channel|>commentary to=functions.weather <|constrain|>json{WEATHER_CALL_BODY}",
            DeltaMessage(tool_calls=WEATHER_CALLS),
        ),
        (
            f" to=functions.weather<|channel|>commentary json{WEATHER_CALL_BODY}",
            DeltaMessage(tool_calls=WEATHER_CALLS),
        ),
        (
            f"{ANALYSIS_HEADER}a{NEXT_MESSAGE}"
            f" to=functions.weather<|channel|>analysis{WEATHER_CALL_BODY}",
            DeltaMessage("", "a", WEATHER_CALLS),
        ),
    ],
)
def test_parses_valid_reply(tokenizer, reply, expected):
    assert parse_text(tokenizer, reply, **TOOL_OPTIONS) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"{ANALYSIS_HEADER}a{FINAL_HEADER}b", DeltaMessage("b", "a")),
        (f"<|channel|>{ANALYSIS_HEADER}a{NEXT_MESSAGE}{FINAL_HEADER}b", DeltaMessage("b", "a")),
        (f"analysis<|message|> a{NEXT_MESSAGE}{FINAL_HEADER}b", DeltaMessage("b", " a")),
        (
            f"{ANALYSIS_HEADER}a<|end|> more<|start|>assistant{FINAL_HEADER}b",
            DeltaMessage("b", "a\n more"),
        ),
        ("No header.", DeltaMessage("No header.")),
        ("No header, and on and on. " * 30, DeltaMessage("No header, and on and on. " * 30)),
        ("<|channel|>finalNo mark.<|return|>", DeltaMessage("No mark.")),
        (
            f"<|channel|>analysisWe think.{NEXT_MESSAGE}{FINAL_HEADER}b",
            DeltaMessage("b", "We think."),
        ),
        (f"We think.{FINAL_HEADER}b", DeltaMessage("b", "We think.")),
        (f"<|channel|>analysis{FINAL_HEADER}a", DeltaMessage("", "a")),
        (
            f"<|channel|>commentary to=functions.weather<|channel|>commentary{WEATHER_CALL_BODY}",
            DeltaMessage(tool_calls=WEATHER_CALLS),
        ),
        (
            '<|channel|>commentary to=functions.weather{"city": "é"}<|call|>',
            DeltaMessage(tool_calls=WEATHER_CALLS),
        ),
        (
            f" to=assistant<|channel|>commentary to=functions.weather x{WEATHER_CALL_BODY}",
            DeltaMessage("", "x", WEATHER_CALLS),
        ),
        ("<|channel|>final to=user<|message|>b", DeltaMessage("b")),
        ("<|channel|>commentary to=assistant<|message|>b", DeltaMessage("b")),
        (
            "<|channel|>analysis to=python code<|message|>1<|call|>",
            DeltaMessage(tool_calls=(ToolCall("python", "1"),)),
        ),
        ("<|channel|>commentary<|message|>{}<|call|>", DeltaMessage("{}")),
        (f"{ANALYSIS_HEADER}a<|end|><|start|>final<|message|>b", DeltaMessage("b", "a")),
        ("<|channel|>Analysis?<|message|>a<|end|>", DeltaMessage("", "?\na")),
        (f"{ANALYSIS_HEADER}a<|return|>", DeltaMessage("", "a")),
        (f"{FINAL_HEADER}a<|message|>b<|return|>", DeltaMessage("ab")),
        ("<|channel|>final weather<|message|>b", DeltaMessage("b", "weather")),
        ("<|channel|>finalok", DeltaMessage("ok")),
        (f"{FINAL_HEADER}b<|end|><|start|>user<|message|>More?", DeltaMessage("b", "More?")),
    ],
)
def test_malformed_reply_keeps_text_and_reports_defect(tokenizer, reply, expected):
    output = parse_text(tokenizer, reply, **TOOL_OPTIONS)
    assert output.defects
    assert output._replace(defects=()) == expected


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.weatherjson",
        "<|channel|>commentary to=functions.weather.json",
        " to=functions.weathercommentary json",
        "<|channel|>commentary to=functions.weather.",
        "<|channel|>commentary to=weather <|constrain|>json",
        "<|channel|>commentary to=function.weather",
        "<|channel|>commentary to=functions/weather",
        "<|channel|>commentary to=functions.functions.weather",
        "<|channel|>commentary <|constrain|>functions.weather",
        "<|channel|>commentary functions.weather json",
        "<|channel|>weather<|channel|>commentary",
        "<|channel|>functions.weather",
        "<|channel|>final to=weather",
        "<|channel|>final to=functions.weather",
        " to=functions.weather<|constrain|>commentary",
        " to=functions.weather<|channel|>commentary to=functions.clock",
    ],
)
@pytest.mark.parametrize("message_token", ["<|message|>", ""])
def test_parser_recovers_call_with_malformed_header(tokenizer, header, message_token):
    reply = header + WEATHER_CALL_BODY.replace("<|message|>", message_token)
    output = parse_text(tokenizer, reply, **TOOL_OPTIONS)
    assert output.defects
    assert output._replace(defects=()) == DeltaMessage(tool_calls=WEATHER_CALLS)


@pytest.mark.parametrize(
    ("tool_names", "recipient", "expected_name", "expected_defects"),
    [
        (["to", "tojson"], "tojson", "tojson", 0),
        (["to", "to_json"], "to_jsonjson", "to_jsonjson", 1),  # either could be meant
        (["find"], "find_order", "find_order", 1),
        (["final_answer"], "final_answer", "final_answer", 0),
    ],
)
def test_parser_does_not_guess_function_name(
    tokenizer, tool_names, recipient, expected_name, expected_defects
):
    reply = f"<|channel|>commentary to=functions.{recipient}<|message|>{{}}<|call|>"
    output = parse_text(tokenizer, reply, tools=list(map(make_tool, tool_names)))
    assert output.tool_calls == (ToolCall(expected_name, "{}"),)
    assert len(output.defects) == expected_defects


@pytest.mark.parametrize(
    ("ending", "expected_arguments", "expected_defect"),
    [
        ('{"city": "a"}<|end|>', '{"city": "a"}', "ends with <|end|>"),
        ('{"city": "a"}<|return|>', '{"city": "a"}', "ends with <|return|>"),
        ('{"city": "a', '{"city": "a', "truncated"),
        ("", "", "truncated"),
        ("Oslo, please<|call|>", "Oslo, please", "not valid JSON"),
        ("{}<|call|>", "{}", "required"),
    ],
)
def test_parser_reports_incomplete_call(tokenizer, ending, expected_arguments, expected_defect):
    reply = f"<|channel|>commentary to=functions.weather<|message|>{ending}"
    output = parse_text(tokenizer, reply, **TOOL_OPTIONS)
    assert output.tool_calls == (ToolCall("weather", expected_arguments),)
    assert expected_defect in output.defects[-1]


def test_call_without_offered_tools_becomes_reasoning(tokenizer):
    reply = tokenizer.encode(f"<|channel|>commentary to=functions.weather{WEATHER_CALL_BODY}")
    output = parse_tokens(tokenizer, reply, tools=None)
    assert output[:3] == ("", WEATHER_CALLS[0].arguments, ())
    assert "no tools" in output.defects[0]


def test_invalid_utf8_is_replaced_within_its_message(tokenizer):
    first, second = tokenizer.encode("é")
    tokens = [
        *tokenizer.encode(ANALYSIS_HEADER),
        first,
        *tokenizer.encode(NEXT_MESSAGE + FINAL_HEADER),
        second,
        first,
        second,
    ]
    assert parse_tokens(tokenizer, tokens, **TOOL_OPTIONS) == DeltaMessage("\ufffdé", "\ufffd")


def test_call_token_ends_completion_and_end_token_does_not(tokenizer):
    chat_format = tokenizer.chat_format
    assert chat_format.stop_tokens == set(tokenizer.encode("<|return|><|call|>"))
    parser = chat_format.create_parser(Conversation.from_messages([], **TOOL_OPTIONS))
    processor = OutputProcessor(0, parser, 999, chat_format.stop_tokens, ())
    reply = (
        f"{ANALYSIS_HEADER}a{NEXT_MESSAGE}"
        f"<|channel|>commentary to=functions.weather{WEATHER_CALL_BODY}"
    )
    pieces = list(map(processor.process_token, tokenizer.encode(reply)))
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["tool_calls"]
    [call] = Completion.from_pieces(pieces).message["tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": '{"city": "é"}'}
    assert call["id"]


HEADER_WORDS = [
    "assistant",
    "user",
    "analysis",
    "commentary",
    "final",
    " to=",
    "functions.",
    "json",
    " ",
]
HEADER_WORDS += ["weather", "{"]


@hypothesis.settings(max_examples=1000)
@hypothesis.given(
    strategies.lists(
        strategies.sampled_from([*HARMONY_TOKENS, *HEADER_WORDS, "三", "é" * 300])
        | strategies.integers(0, 400)
    )
)
@hypothesis.example(["<|channel|>", "三"])
def test_parser_accepts_any_token_sequence(tokenizer, parts):
    tokens = []
    for part in parts:
        tokens += tokenizer.encode(part) if isinstance(part, str) else [part]
    output = parse_tokens(tokenizer, tokens, **TOOL_OPTIONS)
    all_text = (
        output.text + output.reasoning + "".join(call.arguments for call in output.tool_calls)
    )
    assert not any(token in all_text for token in HARMONY_TOKENS)
    assert all_text.count("三") == tokenizer.decode(tokens).count("三")
    Conversation.from_messages(
        [Completion(text=output.text, tool_calls=list(output.tool_calls)).message]
    )


@hypothesis.given(strategies.lists(strategies.tuples(strategies.booleans(), strategies.text())))
def test_special_tokens_in_content_do_not_switch_channel(tokenizer, messages):
    tokens = []
    for is_reasoning, text in [*messages, (True, FINAL_HEADER + "secret")]:
        tokens += tokenizer.encode(ANALYSIS_HEADER if is_reasoning else FINAL_HEADER)
        tokens += tokenizer.vocabulary.encode_plain_text(text) + tokenizer.encode(NEXT_MESSAGE)
    text = "\n".join(content for is_reasoning, content in messages if content and not is_reasoning)
    reasoning = [content for is_reasoning, content in messages if content and is_reasoning]
    assert parse_tokens(tokenizer, tokens, **TOOL_OPTIONS) == DeltaMessage(
        text, "\n".join([*reasoning, FINAL_HEADER + "secret"])
    )
