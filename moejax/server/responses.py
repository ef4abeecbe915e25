"""Converts the engine's pieces to the responses of OpenAI's API, complete or in chunks."""

import abc
import collections
import time
import uuid
from collections.abc import Sequence
from typing import Any, ClassVar, override

from moejax.generation.outputs import Completion, Logprob, Piece
from moejax.server.content_logprobs import ContentAligner
from moejax.server.protocol import BaseRequest, ChatCompletionRequest, CompletionRequest
from moejax.text.tokenizer import Tokenizer

type JsonObject = dict[str, Any]


class ResponseBuilder[Request: BaseRequest](abc.ABC):
    """Builds one response, from all of its pieces at once or from each new batch of them.

    Args:
        request: The validated request.
        prompts: The token ids of each prompt. Choice `index` belongs to prompt `index // n`.
        tokenizer: The engine's tokenizer.
        model_name: The value of the response's `model` field.
    """

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]  # the `object` field of a complete response
    chunk_object: ClassVar[str]  # the `object` field of a streamed chunk

    def __init__(
        self, request: Request, prompts: list[list[int]], tokenizer: Tokenizer, model_name: str
    ) -> None:
        self._request = request
        self._prompts = prompts
        self._tokenizer = tokenizer
        self._common_fields = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._started_indices: set[int] = set()  # of the choices that an earlier chunk contained
        self._completion_token_count = 0
        self._cached_token_count = 0

    def build_response(self, pieces: Sequence[Piece]) -> JsonObject:
        """Returns the complete response, for all of its `pieces`."""
        choices = self._build_choices(pieces, is_last=True)
        fields = {"object": self.response_object, "choices": choices, "usage": self._build_usage()}
        return self._common_fields | fields

    def build_chunks(self, pieces: Sequence[Piece], *, is_last: bool) -> list[JsonObject]:
        """Returns a chunk for each choice that has new `pieces`, and at the end the usage."""
        include_usage = self._request.stream_options.include_usage
        fields: JsonObject = self._common_fields | {"object": self.chunk_object}
        if include_usage:
            fields["usage"] = None
        choices = self._build_choices(pieces, is_last=is_last)
        chunks = [fields | {"choices": [choice]} for choice in choices]
        if is_last and include_usage:
            chunks.append(fields | {"choices": [], "usage": self._build_usage()})
        return chunks

    def _build_choices(self, pieces: Sequence[Piece], *, is_last: bool) -> list[JsonObject]:
        pieces_by_index: dict[int, list[Piece]] = {}
        if is_last:  # a choice may have had no pieces at all
            all_indices = set(range(len(self._prompts) * self._request.n))
            pieces_by_index = {index: [] for index in all_indices - self._started_indices}
        for piece in pieces:
            pieces_by_index.setdefault(piece.index, []).append(piece)
        choices = []
        for index, choice_pieces in sorted(pieces_by_index.items()):
            delta = self._join_pieces(choice_pieces)
            finish_reason = choice_pieces[-1].finish_reason if choice_pieces else "length"
            self._completion_token_count += len(delta.tokens)
            if index % self._request.n == 0:  # each prompt is counted once
                self._cached_token_count += delta.reused
            fields = self._build_choice_fields(index, delta)
            choices.append({"index": index, **fields, "finish_reason": finish_reason})
            self._started_indices.add(index)
        return choices

    def _join_pieces(self, pieces: Sequence[Piece]) -> Completion:
        return Completion.from_pieces(pieces)

    @abc.abstractmethod
    def _build_choice_fields(self, index: int, delta: Completion) -> JsonObject:
        """Returns the route's own fields of choice `index`, whose new output is `delta`."""

    def _build_usage(self) -> JsonObject:
        prompt_token_count = sum(map(len, self._prompts))
        return {
            "prompt_tokens": prompt_token_count,
            "completion_tokens": self._completion_token_count,
            "total_tokens": prompt_token_count + self._completion_token_count,
            "prompt_tokens_details": {"cached_tokens": self._cached_token_count},
        }

    def _get_token_bytes(self, token: int) -> bytes:
        token_bytes = self._tokenizer.vocabulary.token_bytes
        # The model's vocabulary may be padded beyond the tokenizer's.
        return token_bytes[token] if token < len(token_bytes) else b""

    def _format_token(self, token: int) -> str:
        token_bytes = self._get_token_bytes(token)
        try:
            return token_bytes.decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


class ChatResponseBuilder(ResponseBuilder[ChatCompletionRequest]):
    """Builds a response of `/v1/chat/completions`."""

    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        request: ChatCompletionRequest,
        prompts: list[list[int]],
        tokenizer: Tokenizer,
        model_name: str,
    ) -> None:
        super().__init__(request, prompts, tokenizer, model_name)
        vocabulary = tokenizer.vocabulary
        special_tokens = set(vocabulary.special_token_ids.values() if request.logprobs else ())
        self._aligners: dict[int, ContentAligner] = collections.defaultdict(
            lambda: ContentAligner(vocabulary, special_tokens)
        )
        self._call_counts: collections.Counter[int] = collections.Counter()  # by choice

    @override
    def _join_pieces(self, pieces: Sequence[Piece]) -> Completion:
        """Joins `pieces`, keeping only the log-probabilities of the content's tokens."""
        delta = Completion.from_pieces(pieces)
        if self._request.logprobs:
            delta.logprobs = [
                logprob
                for piece in pieces
                for logprob in self._aligners[piece.index].select_logprobs(piece)
            ]
        return delta

    @override
    def _build_choice_fields(self, index: int, delta: Completion) -> JsonObject:
        message_key = "delta" if self._request.stream else "message"
        fields: JsonObject = {message_key: self._build_message(index, delta), "logprobs": None}
        if self._request.logprobs:
            entries = list(map(self._build_logprob_entry, delta.logprobs))
            fields["logprobs"] = {"content": entries, "refusal": None}
        if delta.defects:
            fields["defects"] = delta.defects
        if delta.language:
            fields["language"] = delta.language
        return fields

    def _build_message(self, index: int, delta: Completion) -> JsonObject:
        previous_call_count = self._call_counts[index]
        calls = delta.tool_calls
        if not self._request.parallel_tool_calls:
            calls = calls[: 1 - previous_call_count]
        self._call_counts[index] += len(calls)

        is_first = index not in self._started_indices
        message: JsonObject = {"role": "assistant", "refusal": None} if is_first else {}
        if delta.text or is_first:
            message["content"] = delta.text or (None if calls else "")
        if delta.reasoning:  # clients read one key or the other
            message["reasoning"] = delta.reasoning
            message["reasoning_content"] = delta.reasoning
        if calls:
            message["tool_calls"] = [
                call.to_dict() | ({"index": call_index} if self._request.stream else {})
                for call_index, call in enumerate(calls, previous_call_count)
            ]
        return message

    def _build_logprob_entry(self, logprob: Logprob) -> JsonObject:
        top_logprobs = [self._describe_token(token, value) for token, value in logprob.top.items()]
        return self._describe_token(logprob.token, logprob.logprob) | {"top_logprobs": top_logprobs}

    def _describe_token(self, token: int, logprob: float) -> JsonObject:
        token_bytes = list(self._get_token_bytes(token))
        return {"token": self._format_token(token), "logprob": logprob, "bytes": token_bytes}


class CompletionResponseBuilder(ResponseBuilder[CompletionRequest]):
    """Builds a response of `/v1/completions`."""

    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(
        self,
        request: CompletionRequest,
        prompts: list[list[int]],
        tokenizer: Tokenizer,
        model_name: str,
    ) -> None:
        super().__init__(request, prompts, tokenizer, model_name)
        self._text_offsets: collections.Counter[int] = collections.Counter()  # by choice

    @override
    def _build_choice_fields(self, index: int, delta: Completion) -> JsonObject:
        text = delta.text
        unscored_tokens = []
        if self._request.echo and index not in self._started_indices:
            prompt_index = index // self._request.n
            prompt = self._request.prompts[prompt_index]
            token_ids = self._prompts[prompt_index]
            text = (prompt if isinstance(prompt, str) else self._tokenizer.decode(token_ids)) + text
            unscored_tokens = token_ids[:1]  # the first token has no log-probability
        if self._request.logprobs is None:
            return {"text": text, "logprobs": None}
        logprobs = delta.prompt_logprobs + delta.logprobs
        return {"text": text, "logprobs": self._build_logprobs(index, unscored_tokens, logprobs)}

    def _build_logprobs(
        self, index: int, unscored_tokens: list[int], logprobs: list[Logprob]
    ) -> JsonObject:
        tokens = unscored_tokens + [logprob.token for logprob in logprobs]
        text_offsets = []
        for token in tokens:
            text_offsets.append(self._text_offsets[index])
            self._text_offsets[index] += _count_characters(self._get_token_bytes(token))
        nulls = [None] * len(unscored_tokens)
        return {
            "tokens": list(map(self._format_token, tokens)),
            "token_logprobs": nulls + [logprob.logprob for logprob in logprobs],
            "top_logprobs": nulls + list(map(self._build_top_logprobs, logprobs)),
            "text_offset": text_offsets,
        }

    def _build_top_logprobs(self, logprob: Logprob) -> dict[str, float]:
        """Maps token text to log-probability. Of tokens with equal text, the likeliest is kept."""
        top_logprobs: dict[str, float] = {}
        for token, value in (logprob.top | {logprob.token: logprob.logprob}).items():
            top_logprobs.setdefault(self._format_token(token), value)
        return top_logprobs


def _count_characters(utf8: bytes) -> int:
    """Counts the characters that start in `utf8`: all bytes except continuation bytes."""
    return sum(byte >> 6 != 0b10 for byte in utf8)
