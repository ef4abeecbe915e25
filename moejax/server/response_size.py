"""Estimates the host memory that a response takes until it has been sent."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from moejax.server.protocol import BaseRequest, ChatCompletionRequest, CompletionRequest
from moejax.text.tokenizer import Tokenizer

# Peak bytes of the Python objects and their JSON, measured with tracemalloc and rounded up.
_TOKEN_BYTES = 300
_LOGPROB_BYTES = 700
_COMPLETION_ALTERNATIVE_BYTES = 200
_CHAT_ALTERNATIVE_BYTES = 550  # the chat format lists the bytes of each alternative
_TOKEN_ID_BYTES = 4  # each completion has its own copy of the prompt
_ECHO_COPY_COUNT = 4  # the text, its JSON, the encoded body and the socket's buffer


@dataclasses.dataclass(frozen=True)
class ResponseSize:
    """The estimated memory of one response, over all of its completions."""

    prompt_bytes: int  # known before any work: copies of the prompts, and their echo
    bytes_per_token: int  # of each generated token that has not been sent
    max_bytes: int  # if every completion reaches the max_tokens that the client set


def estimate_response_size(
    request: BaseRequest,
    sampling_options: Mapping[str, Any],
    prompts: Sequence[Sequence[int]],
    tokenizer: Tokenizer,
    max_model_len: int,
) -> ResponseSize:
    """Estimates the response to `request`, whose `prompts` have been tokenized."""
    bytes_per_token = _TOKEN_BYTES
    if (alternative_count := sampling_options["logprobs"]) is not None:
        is_chat = isinstance(request, ChatCompletionRequest)
        alternative_bytes = _CHAT_ALTERNATIVE_BYTES if is_chat else _COMPLETION_ALTERNATIVE_BYTES
        bytes_per_token += _LOGPROB_BYTES + alternative_count * alternative_bytes

    prompt_token_count = sum(map(len, prompts))
    prompt_bytes = prompt_token_count * _TOKEN_ID_BYTES
    if isinstance(request, CompletionRequest) and request.echo:
        text_length = sum(len(json.dumps(tokenizer.decode(prompt))) for prompt in prompts)
        prompt_bytes += text_length * _ECHO_COPY_COUNT
        if alternative_count is not None:
            prompt_bytes += prompt_token_count * bytes_per_token

    # A stream sends its tokens as they come, and an answer with no max_tokens seldom fills the
    # context. The worker limits both while they run.
    new_token_count = 0
    if request.has_max_tokens and not request.stream:
        max_tokens = sampling_options["max_tokens"]
        new_token_count = sum(min(max_tokens, max_model_len - len(prompt)) for prompt in prompts)
    max_bytes = prompt_bytes + new_token_count * bytes_per_token
    return ResponseSize(request.n * prompt_bytes, bytes_per_token, request.n * max_bytes)
