"""Rendering of harmony prompts and training data, and the grammar of a reply."""

import datetime
import json
import os
import shutil
import socket
import sys

import pytest

from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.loading.tokenizer import load_tokenizer, read_tokenizer
from moejax.text.conversation import Conversation
from moejax.text.grammar.constraint import Constraint
from tests.support.cases import DATA_DIRECTORY
from tests.support.chat_cases import (
    ANSWERED_MESSAGES,
    CHATS,
    DATE,
    TOOL_OPTIONS,
    make_object_schema,
    parse_tokens,
    select_special_tokens,
)
from tests.support.harmony_cases import (
    ANALYSIS_HEADER,
    FINAL_HEADER,
    NEXT_MESSAGE,
    WEATHER_CALL_BODY,
    WEATHER_CALLS,
)
from tests.support.helpers import ROOT, write_byte_tokenizer

GOLDEN = json.loads((DATA_DIRECTORY / "harmony.json").read_text())


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(write_byte_tokenizer(tmp_path_factory.mktemp("harmony")))


@pytest.mark.parametrize("name", CHATS)
def test_prompt_matches_openai_harmony(tokenizer, name):
    messages, options = CHATS[name]
    tokens = tokenizer.encode(Conversation.from_messages(messages, now=DATE, **options))
    assert tokenizer.decode(tokens) == GOLDEN[name]["text"]
    special_tokens = [token for token in GOLDEN[name]["ids"] if token >= 199998]
    assert len(select_special_tokens(tokens)) == len(special_tokens)


@pytest.mark.skipif("TIKTOKEN_ENCODINGS_BASE" not in os.environ, reason="needs o200k_base.tiktoken")
def test_checkpoint_without_tokenizer_uses_harmony_vocabulary():
    tokenizer = read_tokenizer(ModelCheckpoint(ROOT / "checkpoints/gpt-oss-20b"))
    for name, (messages, options) in CHATS.items():
        conversation = Conversation.from_messages(messages, now=DATE, **options)
        assert tokenizer.encode(conversation) == GOLDEN[name]["ids"]
    assert tokenizer.encode(GOLDEN["plain"]["text"]) == GOLDEN["plain"]["ids"]
    assert tokenizer.chat_format.stop_tokens == {200002, 200012}
    assert tokenizer.decode(range(199990, 201088)).endswith("<|reserved_201087|>")
    assert tokenizer.decode(tokenizer.encode(" " * 1_100_000)) == " " * 1_100_000


def test_checkpoint_with_tokenizer_needs_no_download(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai_harmony", None)
    monkeypatch.setattr(socket, "socket", None)
    shutil.copytree(ROOT / "checkpoints/gpt-oss-20b", tmp_path, dirs_exist_ok=True)
    tokenizer = read_tokenizer(ModelCheckpoint(write_byte_tokenizer(tmp_path)))
    messages, _ = CHATS["plain"]
    tokens = tokenizer.encode(Conversation.from_messages(messages, now=DATE))
    assert tokenizer.decode(tokens) == GOLDEN["plain"]["text"]


def test_system_message_has_current_date(tokenizer):
    text = tokenizer.decode(tokenizer.encode([{"role": "user", "content": "Hi"}]))
    assert f"Current date: {datetime.date.today()}\n" in text


def test_loss_mask_covers_reasoning_calls_and_answer(tokenizer):
    spans = tokenizer.render_training_spans(ANSWERED_MESSAGES, DATE, **TOOL_OPTIONS)
    text_in_loss = tokenizer.decode(
        [token for tokens, in_loss in spans if in_loss for token in tokens]
    )
    format_call = (
        " to=functions.{}<|channel|>commentary <|constrain|>json<|message|>{}<|call|>".format
    )
    assert text_in_loss == (
        f"{ANALYSIS_HEADER}Two lookups.{NEXT_MESSAGE}"
        f"<|channel|>commentary<|message|>Checking.{NEXT_MESSAGE}"
        + format_call("weather", '{"city": "Zürich \\"old\\""}')
        + format_call("clock", "{}")
        + f"{ANALYSIS_HEADER}Done.{NEXT_MESSAGE}{FINAL_HEADER}Clear.<|return|>"
    )
    full_text = tokenizer.decode([token for tokens, _ in spans for token in tokens])
    assert full_text.startswith(GOLDEN["between calls"]["text"])


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (
            f"<|channel|>commentary to=functions.weather <|constrain|>json{WEATHER_CALL_BODY}",
            WEATHER_CALLS,
        ),
        (
            f"<|channel|>analysis to=functions.weather <|constrain|>json{WEATHER_CALL_BODY}",
            WEATHER_CALLS,
        ),
        (
            f" to=functions.weather<|channel|>commentary <|constrain|>json{WEATHER_CALL_BODY}",
            WEATHER_CALLS,
        ),
        (FINAL_HEADER + '{"celsius": 25}<|return|>', {"celsius": 25}),
        (FINAL_HEADER + "Warm.<|return|>", None),
        (
            f"<|channel|>commentary<|message|>Wait.{NEXT_MESSAGE}"
            f'{FINAL_HEADER}{{"celsius": 25}}<|return|>',
            None,
        ),
    ],
)
@pytest.mark.parametrize("reasoning", ["", f"{ANALYSIS_HEADER}Hmm.{NEXT_MESSAGE}"])
def test_grammar_with_tools_and_schema_allows_call_or_json(tokenizer, reasoning, reply, expected):
    schema = make_object_schema(["celsius"], celsius={"type": "integer"})
    grammar = tokenizer.chat_format.build_grammar(
        Conversation.from_messages([], json_schema=schema, **TOOL_OPTIONS)
    )
    constraint = Constraint.from_grammar(
        grammar, tokenizer.vocabulary, 512, tokenizer.chat_format.stop_tokens
    )
    tokens = tokenizer.encode(reasoning + reply)
    assert (constraint.count_allowed_tokens(tokens) == len(tokens)) == (expected is not None)
    if expected is not None:
        output = parse_tokens(tokenizer, tokens, **TOOL_OPTIONS)
        assert (output.tool_calls or json.loads(output.text)) == expected
        assert not output.defects
