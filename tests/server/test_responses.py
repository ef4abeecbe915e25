"""The log-probabilities in a chat response."""

import pytest

from moejax.server.protocol import ChatCompletionRequest
from moejax.server.responses import ChatResponseBuilder
from tests.support.template_cases import (
    BLOCK,
    JSON_CALL,
    QUESTION,
    TOOLS,
    build_chunk_tokenizer,
    generate_pieces,
)


def build_choices(template_name, chunks, *, stream, **options):
    tokenizer = build_chunk_tokenizer(template_name, chunks)
    pieces = generate_pieces(tokenizer.chat_format, [*range(1, len(chunks) + 1), 0], **options)
    fields = {"messages": QUESTION, "logprobs": True, "stream": stream}
    builder = ChatResponseBuilder(ChatCompletionRequest.from_json(fields), [[]], tokenizer, "model")
    if not stream:
        return builder.build_response(pieces)["choices"]
    return [builder.build_chunks([piece], is_last=False)[0]["choices"][0] for piece in pieces]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("template_name", "chunks", "expected"),
    [
        ("qwen", ["<think>", "t", "</think>", "\n\n", "t", " <", "b"], ["t", " <", "b"]),
        ("qwen", ["<think>", "a", "</think>", "\n\nb", "<", "c"], ["\n\nb", "<", "c"]),
        ("qwen", ["a<", "tool_call>", JSON_CALL, "</tool_call>", "b"], ["a<", "b"]),
        ("qwen", [BLOCK, "a", BLOCK, "b"], ["a", "b"]),
        ("qwen", ["[", "1", "]"], ["[", "1", "]"]),
        ("north", ["a", "<|END_THINKING|>", "<|START_TEXT|>", "b", "<|END_TEXT|>"], ["b"]),
        ("asr", ["language", " English", "<asr_text>", "English"], ["English"]),
    ],
)
def test_logprobs_cover_only_content(template_name, chunks, expected, stream):
    tools = None if template_name == "asr" else TOOLS
    choices = build_choices(template_name, chunks, stream=stream, tools=tools)
    entries = [entry for choice in choices for entry in choice["logprobs"]["content"]]
    assert [entry["token"] for entry in entries] == expected
    languages = [choice["language"] for choice in choices if "language" in choice]
    assert languages == (["English"] if template_name == "asr" else [])
