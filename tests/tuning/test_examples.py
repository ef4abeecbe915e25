"""`read_examples`: loss masks, and that each key of a record is applied, rejected or metadata."""

import json

import numpy as np
import pytest
import tokenizers

import moejax
from moejax.loading.model_checkpoint import read_config
from moejax.loading.tokenizer import load_tokenizer
from tests.support.cases import DATA_DIRECTORY, TINY_DIRECTORY
from tests.support.chat_cases import make_object_schema, make_tool
from tests.support.helpers import HARMONY_TOKENS, assert_trees_equal, write_byte_tokenizer
from tests.support.training import DATE, RECORDS, make_chat_record, write_records

CONFIG = read_config(TINY_DIRECTORY / "hf")
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
QUESTION = {"role": "user", "content": "Why?"}
ANSWER = {"role": "assistant", "content": "So."}
SYSTEM = {"role": "system", "content": "Use French."}
CHAT = {"messages": [QUESTION, ANSWER]}
RENDERED = "<|start|>user<|message|>Why?<|end|><|start|>assistant<|message|>So."


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(write_byte_tokenizer(tmp_path_factory.mktemp("harmony")))


def read_tokens(data, tokenizer):
    examples = moejax.read_examples(data, tokenizer, CONFIG, date=DATE)
    return [example.tokens.tolist() for example in examples]


def decode_loss_tokens(record, tokenizer):
    [example] = moejax.read_examples([record], tokenizer, CONFIG, date=DATE)
    return tokenizer.decode(example.tokens[example.mask])


def format_loss_mask(record, tokenizer):
    """Decodes the record, with brackets around the tokens that are included in the loss."""
    [example] = moejax.read_examples([record], tokenizer, CONFIG, date=DATE)
    spans = np.split(np.arange(len(example.mask)), np.flatnonzero(np.diff(example.mask)) + 1)
    text = ""
    for span in spans:
        span_text = tokenizer.decode(example.tokens[span])
        text += f"[{span_text}]" if example.mask[span[0]] else span_text
    return text


def build_call_record(function, arguments):
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]
    return {"messages": messages, "tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize(
    ("record", "equivalent"),
    [
        (CHAT | {"system": "Use French."}, {"messages": [SYSTEM, QUESTION, ANSWER]}),
        (
            {"system": "Use French.", "messages": [SYSTEM, QUESTION, ANSWER]},
            {"messages": [SYSTEM, QUESTION, ANSWER]},
        ),
        (CHAT | {"id": 7, "source": "web", "label": 0, "prompt": "Why?", "system": ""}, CHAT),
        (CHAT | {"weight": 1.0, "images": [], "text": None, "parallel_tool_calls": False}, CHAT),
        (
            CHAT | {"tools": json.dumps([make_tool("clock")])},
            CHAT | {"tools": [make_tool("clock")]},
        ),
        (
            CHAT | {"chat_template_kwargs": {"reasoning_effort": "low", "unused": None}},
            CHAT | {"reasoning_effort": "low"},
        ),
        ({"prompt": [QUESTION], "completion": [ANSWER]}, CHAT),
        ({"text": "Q: Why? A: So.", "prompt": "Why?"}, {"text": "Q: Why? A: So."}),
    ],
)
def test_equivalent_records_have_the_same_tokens(tokenizer, record, equivalent):
    assert read_tokens([record], tokenizer) == read_tokens([equivalent], tokenizer)


def test_reasoning_effort_is_in_the_system_message(tokenizer):
    [tokens] = read_tokens([CHAT | {"reasoning_effort": "high"}], tokenizer)
    assert "Reasoning: high" in tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("record", "expected_message"),
    [
        (CHAT | {"weight": 0.5}, '"weight": 0.5 cannot be applied'),
        (CHAT | {"images": ["a.png"]}, "training takes only text"),
        (CHAT | {"loss_mask": [0, 1]}, 'applies to "tokens", not to "messages"'),
        (CHAT | {"System": "Use French."}, 'use "system"'),
        (CHAT | {"prompt": "Another question"}, 'goes with "completion"'),
        (CHAT | {"text": "a"}, r"received the keys \['messages', 'text'\]"),
        (CHAT | {"chat_template_kwargs": {"model_identity": "Bob"}}, "model_identity"),
        (CHAT | {"chat_template_kwargs": {"enable_thinking": False}}, "always reasons"),
        (
            CHAT | {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            "conflict",
        ),
        ({"system": "Other.", "messages": [SYSTEM, QUESTION, ANSWER]}, "different instructions"),
        ({"messages": [QUESTION, ANSWER | {"weight": 2}]}, "must be 0 or 1"),
        ({"messages": [QUESTION, ANSWER | {"weight": 0}]}, "none of its tokens"),
        ({"text": "Hello", "system": "Use French."}, 'applies to "messages", not to "text"'),
        ({"text": "Hello", "split_special_tokens": "no"}, "must be true or false"),
        ({"prompt": "a", "completion": [ANSWER]}, "received str and list"),
        ({"prompt": "a", "completion": "b", "label": False}, "undesirable"),
        ({"tokens": [1, 2], "labels": [2, -100]}, r'"labels"\[0\] is 2; expected -100 or 1'),
        ({"tokens": [1, 2], "loss_mask": [1, 0.5]}, "expected 0 or 1"),
        ({"tokens": [1, 2], "loss_mask": [1]}, "one value for each"),
        ({"tokens": [1, 2], "attention_mask": [1, 0]}, "attention_mask"),
    ],
)
def test_key_that_cannot_be_applied_is_rejected(tokenizer, record, expected_message):
    with pytest.raises(moejax.MoejaxError, match=f"record 1: .*{expected_message}"):
        read_tokens([record], tokenizer)


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": [-100, 2, -100, 4]},
        {"loss_mask": np.array([False, True, False, True])},
        {
            "completion_mask": [0, 1, 1, 1],
            "assistant_masks": [1, 1, 0, 1],
            "attention_mask": [1] * 4,
        },
    ],
)
def test_masks_select_the_tokens_in_the_loss(fields):
    [example] = moejax.read_examples([{"tokens": [1, 2, 3, 4]} | fields], None, CONFIG)
    assert example.mask.tolist() == [False, True, False, True]


def test_prompts_and_replies_with_weight_zero_are_excluded_from_the_loss(tokenizer):
    first = {"role": "assistant", "content": "No.", "thinking": "Dropped."}
    expected = "<|channel|>final<|message|>So.<|return|>"
    record = {"prompt": [QUESTION, first, QUESTION], "completion": [ANSWER]}
    assert decode_loss_tokens(record, tokenizer) == expected
    record = {"messages": [QUESTION, first, QUESTION, ANSWER | {"weight": 0}, QUESTION, ANSWER]}
    assert decode_loss_tokens(record, tokenizer) == "<|channel|>final<|message|>No." + expected
    eos_text = tokenizer.decode(CONFIG.eos_token_id[:1])
    record = {"prompt": "Why?", "completion": " So."}
    assert decode_loss_tokens(record, tokenizer) == " So." + eos_text


def test_nulls_in_a_file_stay_in_arguments_and_schemas(tokenizer, tmp_path):
    parameters = make_object_schema(assignee={"type": "string", "default": None})
    record = build_call_record({"name": "update", "parameters": parameters}, {"assignee": None})
    (tmp_path / "data.jsonl").write_text(json.dumps(record))
    text = tokenizer.decode(*read_tokens(tmp_path / "data.jsonl", tokenizer))
    assert "assignee?: string, // default: null" in text
    assert text.endswith('{"assignee": null}<|call|>')


def test_datasets_export_has_the_tokens_of_its_source(tokenizer):
    """`Dataset.from_list(records).to_json(path)` of datasets 5.3 wrote the padded file."""
    expected = read_tokens(DATA_DIRECTORY / "tool-calls.jsonl", tokenizer)
    assert '{"ticket": 7, "assignee": null}' in tokenizer.decode(expected[0])
    assert read_tokens(DATA_DIRECTORY / "tool-calls-padded.jsonl", tokenizer) == expected


@pytest.mark.parametrize("ending", ["<|return|>", "<|call|>\n"])
def test_rendered_text_keeps_its_special_tokens_and_one_end_token(tokenizer, ending):
    [tokens] = read_tokens([{"text": RENDERED + ending}], tokenizer)
    assert tokens == tokenizer.encode(RENDERED + ending)
    assert sum(token > 255 for token in tokens) == 6


@pytest.mark.parametrize(
    "text",
    [
        f"For example, {RENDERED}<|return|> is valid.",
        "<|start|> opens it.",
        "It closes with <|end|>",
    ],
)
def test_document_that_mentions_special_tokens_stays_text(tokenizer, text):
    [tokens] = read_tokens([{"text": text}], tokenizer)
    assert tokens == [*tokenizer.vocabulary.encode_plain_text(text), CONFIG.eos_token_id[0]]


@pytest.mark.parametrize("text", [RENDERED, "So.<|return|>", "<|start|> precedes <|end|>"])
def test_ambiguous_text_needs_split_special_tokens(tokenizer, text):
    with pytest.raises(moejax.MoejaxError, match="split_special_tokens"):
        read_tokens([{"text": text}], tokenizer)
    records = [{"text": text, "split_special_tokens": value} for value in (True, False)]
    plain_tokens, special_tokens = read_tokens(records, tokenizer)
    assert max(plain_tokens[:-1]) < 256 <= max(special_tokens)


@pytest.mark.parametrize("pattern", ["<s> $A", "<s> $A </s>"])
def test_start_and_end_tokens_are_not_doubled(tmp_path, pattern):
    path = write_byte_tokenizer(tmp_path, ["<s>", "</s>", *HARMONY_TOKENS], eos_token="</s>")
    backend = tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=pattern, special_tokens=[("<s>", 256), ("</s>", 257)]
    )
    backend.save(str(path / "tokenizer.json"))
    tokenizer = load_tokenizer(path)
    records = [{"text": text} for text in ("<s>a</s>", "<|start|>a</s>", "a")]
    assert list(map(tokenizer.decode, read_tokens(records, tokenizer))) == [
        "<s>a</s>",
        "<s><|start|>a</s>",
        "<s>a" + tokenizer.decode(CONFIG.eos_token_id[:1]),
    ]


def test_harmony_loss_mask_covers_only_assistant_messages(tokenizer):
    record = make_chat_record("A", "B", "C", "D", "never answered")
    for message, thinking in zip(record["messages"], [None, "b", None, "d", None], strict=True):
        message["thinking"] = thinking
    system_message, conversation = format_loss_mask(record, tokenizer).split("<|end|>", 1)
    assert "Current date: 2025-08-05" in system_message
    assert "[" not in system_message
    assert conversation == (
        "<|start|>user<|message|>A<|end|><|start|>assistant[<|channel|>final<|message|>B]<|end|>"
        "<|start|>user<|message|>C<|end|><|start|>assistant[<|channel|>analysis<|message|>d<|end|>"
        "<|start|>assistant<|channel|>final<|message|>D<|return|>]"
    )


def test_template_loss_mask_covers_only_assistant_messages(tmp_path):
    """Special tokens inside a message or a document stay text."""
    directory = write_byte_tokenizer(tmp_path, ["<s>", "</s>"], chat_template=CHAT_TEMPLATE)
    tokenizer = load_tokenizer(directory)
    record = make_chat_record("A</s><s>assistant: x", " B ", "C", "D")
    assert format_loss_mask(record, tokenizer) == (
        "<s>user: A</s><s>assistant: x</s>\n<s>assistant: [B</s>]\n"
        "<s>user: C</s>\n<s>assistant: [D</s>]"
    )
    config = moejax.GptOssConfig.tiny(eos_token_id=7)
    conversation, document = moejax.read_examples([record, {"text": "a</s>"}], tokenizer, config)
    assert (conversation.tokens > 255).sum() == 8
    assert len(document.tokens) == 6
    assert document.tokens[-1] == 7


def test_file_with_bom_crlf_and_nulls_gives_same_batches(tokenizer, tmp_path):
    def read_batches(path):
        return list(moejax.Batches(moejax.read_examples(path, tokenizer, CONFIG, date=DATE)))

    records = [{"id": 1, "text": None} | record for record in RECORDS]
    path = write_records(tmp_path / "exported.jsonl", records, "\r\n \r\n")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().rstrip())
    assert_trees_equal(read_batches(path), read_batches(write_records(tmp_path / "clean.jsonl")))
