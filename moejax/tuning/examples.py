"""Reads training data, and checks every record of it."""

import datetime
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from moejax.errors import MoejaxError
from moejax.files.io import read_json_lines
from moejax.files.paths import Source
from moejax.files.source import parse_path
from moejax.generation.inputs import is_conversation
from moejax.loading.tokenizer import resolve_tokenizer
from moejax.models.config import Config
from moejax.text.chat import MaskedSpans
from moejax.text.conversation import Messages
from moejax.text.tokenizer import Tokenizer
from moejax.text.vocabulary import count_common_prefix
from moejax.tuning.batches import Example
from moejax.tuning.documents import DocumentEncoder
from moejax.tuning.null_padding import remove_null_padding
from moejax.tuning.records import MASK_KEYS, Record, validate_record

Data = Source | Iterable[Mapping[str, Any]]
type LossMask = Bool[np.ndarray, " seq_len"]

_IGNORED_LABEL = -100  # as in transformers


def read_examples(
    data: Data,
    tokenizer: Tokenizer | Source | None,
    config: Config,
    *,
    date: datetime.date | None = None,
) -> list[Example]:
    """Validates and tokenizes training records.

    Args:
        data: The path or URL of a JSON Lines file, or an iterable of records. A record has
            "messages", "text", "tokens", or "prompt" and "completion". Of messages, only the
            assistant's are included in the loss.
        tokenizer: A tokenizer, or its path or Hub id. Records of token ids need none.
        config: The model's config.
        date: The date that a chat format states. The default is today.

    Returns:
        One example per record, in order.

    Raises:
        MoejaxError: If there are no records, or one is invalid. The message gives its line.
    """
    records: Iterable[tuple[str, Any]]
    if isinstance(data, str | os.PathLike):
        records = read_json_lines(parse_path(data))
    elif np.iterable(data) and not isinstance(data, Mapping):
        records = ((f"record {number}", record) for number, record in enumerate(data, 1))
    else:
        raise MoejaxError(f"expected a JSON Lines file or a list of records, not {data!r:.80}")
    tokenizer = resolve_tokenizer(tokenizer, config)
    encoder = _RecordEncoder(tokenizer, config, date or datetime.date.today())
    examples = []
    for source_location, record in records:
        try:
            examples.append(encoder.encode_record(record, source_location))
        except MoejaxError as error:
            raise MoejaxError(f"{source_location}: {error}") from error
        except RecursionError:
            raise MoejaxError(f"{source_location}: the record is nested too deeply") from None
    if not examples:
        raise MoejaxError(
            f"{data if isinstance(data, str | os.PathLike) else 'the data'} has no records"
        )
    return examples


class _RecordEncoder:
    def __init__(self, tokenizer: Tokenizer | None, config: Config, date: datetime.date) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._date = date
        self._documents = DocumentEncoder(tokenizer, config.eos_token_id) if tokenizer else None

    def encode_record(self, record: Any, source_location: str) -> Example:
        record_type, fields = validate_record(record)
        if record_type == "tokens":
            tokens = self._config.validate_tokens(fields["tokens"], ndim=1, allow_any_length=True)
            mask = _build_token_mask(fields, tokens)
        elif self._tokenizer is None or self._documents is None:
            raise MoejaxError("text needs a tokenizer")
        elif record_type == "text":
            tokens, mask = _encode_text(fields, self._documents)
        else:
            tokens, mask = _encode_messages(fields, self._tokenizer, self._date)
        is_splittable = record_type != "messages"
        tokens = self._config.validate_tokens(tokens, ndim=1, allow_any_length=is_splittable)
        if len(tokens) < 2:
            raise MoejaxError("the record has only one token, so there is nothing to predict")
        if not mask[1:].any():
            raise MoejaxError("none of its tokens is included in the loss")
        return Example(tokens, mask, source_location, is_splittable)


def _build_token_mask(fields: Record, tokens: np.ndarray) -> LossMask:
    """Returns the intersection of the record's masks and its labels that are not ignored."""
    mask = np.ones(len(tokens), bool)
    for key in ("labels", *MASK_KEYS):
        if key not in fields:
            continue
        values = np.asarray(fields[key], dtype=object)
        if values.shape != tokens.shape:
            raise MoejaxError(
                f'"{key}" must have one value for each of the {len(tokens)} tokens; received '
                f"{fields[key]!r:.80}"
            )
        is_included = values == (tokens if key == "labels" else 1)
        is_excluded = values == (_IGNORED_LABEL if key == "labels" else 0)
        if (invalid_indices := np.flatnonzero(~(is_included | is_excluded))).size:
            index = invalid_indices[0]
            expected = f"{_IGNORED_LABEL} or {tokens[index]}" if key == "labels" else "0 or 1"
            raise MoejaxError(f'"{key}"[{index}] is {values[index]!r:.80}; expected {expected}')
        mask &= is_included
    return mask


def _encode_text(fields: Record, documents: DocumentEncoder) -> tuple[list[int], LossMask]:
    text = fields["text"]
    if not isinstance(text, str) or not text:
        raise MoejaxError('"text" must be a string that is not empty')
    split_special_tokens = fields.get("split_special_tokens")
    if split_special_tokens is None:
        is_rendered = documents.is_rendered(text)
    elif isinstance(split_special_tokens, bool):
        is_rendered = not split_special_tokens
    else:
        raise MoejaxError(
            f'"split_special_tokens" must be true or false, not {split_special_tokens!r:.80}'
        )
    tokens = documents.encode_document(text, is_rendered=is_rendered)
    mask = np.ones(len(tokens), bool)
    if "prompt" in fields:  # a token that spans the boundary belongs to the completion
        prompt_tokens = documents.encode_prefix(fields["prompt"], is_rendered=is_rendered)
        mask[: count_common_prefix(prompt_tokens, tokens)] = False
    return tokens, mask


def _encode_messages(
    fields: Record, tokenizer: Tokenizer, date: datetime.date
) -> tuple[list[int], LossMask]:
    if not is_conversation(fields["messages"]):
        raise MoejaxError('"messages" must be a list of objects')
    messages, tools = remove_null_padding(fields["messages"], _get_tools(fields))
    messages, weights = _split_weights(messages)
    prompt_length = len(fields.get("prompt", ()))
    system_messages = _build_system_messages(fields.get("system"), messages)
    reasoning_effort = _get_reasoning_effort(fields)

    def encode_prefix(message_count: int) -> tuple[list[int], LossMask]:
        prefix = [*system_messages, *messages[:message_count]]
        return _join_spans(tokenizer.render_training_spans(prefix, date, tools, reasoning_effort))

    tokens, mask = encode_prefix(len(messages))
    # Formats drop earlier reasoning, so a reply is located by counting spans instead of tokens.
    reply_indices = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    excluded_indices = {i for i in reply_indices if i < prompt_length or not weights[i]}
    if excluded_indices:
        span_numbers = _number_spans(mask)
        first_span = 1
        for index in reply_indices:
            last_span = _number_spans(encode_prefix(index + 1)[1])[-1]
            if index in excluded_indices:
                mask[(span_numbers >= first_span) & (span_numbers <= last_span)] = False
            first_span = last_span + 1
    return tokens, mask


def _join_spans(spans: MaskedSpans) -> tuple[list[int], LossMask]:
    tokens = [token for span, _ in spans for token in span]
    mask = np.repeat([in_loss for _, in_loss in spans], [len(span) for span, _ in spans])
    return tokens, mask.astype(bool)


def _number_spans(mask: LossMask) -> np.ndarray:
    """Returns, for each token, how many runs of true values have started up to it."""
    return np.cumsum(mask & ~np.r_[False, mask[:-1]])


def _get_tools(fields: Record) -> Any:
    """Returns the record's tools, which a table may store as a JSON string."""
    tools = fields.get("tools")
    try:
        return json.loads(tools or "null") if isinstance(tools, str) else tools
    except ValueError as error:
        raise MoejaxError(f'"tools" is a string that is not valid JSON: {error}') from error


def _split_weights(messages: Sequence[Any]) -> tuple[list[Any], list[bool]]:
    """Separates each message from its `weight`, with which OpenAI's format excludes a reply."""
    unweighted_messages = []
    weights = []
    for message in messages:
        weight = None
        if isinstance(message, Mapping) and message.get("role") == "assistant":
            message = dict(message)
            weight = message.pop("weight", None)
        if weight not in (None, 0, 1):
            raise MoejaxError(f'a message\'s "weight" must be 0 or 1, not {weight!r:.80}')
        unweighted_messages.append(message)
        weights.append(weight != 0)
    return unweighted_messages, weights


def _build_system_messages(system: Any, messages: Messages) -> list[dict[str, Any]]:
    """Returns the message for the record's `system`, unless `messages` already starts with it."""
    if system in (None, ""):
        return []
    if messages[0].get("role") not in ("system", "developer"):
        return [{"role": "system", "content": system}]
    if messages[0].get("content") != system:
        raise MoejaxError(
            f'"system" is {system!r:.80}, but "messages" starts with the different instructions '
            f"{messages[0].get('content')!r:.80}; remove one of them"
        )
    return []


def _get_reasoning_effort(fields: Record) -> Any:
    """Returns the effort from "reasoning_effort" or from TRL's "chat_template_kwargs"."""
    kwargs = fields.get("chat_template_kwargs", {})
    if not isinstance(kwargs, Mapping):
        raise MoejaxError(f'"chat_template_kwargs" must be an object, not {kwargs!r:.80}')
    kwargs = {name: value for name, value in kwargs.items() if value is not None}
    enable_thinking = kwargs.pop("enable_thinking", None)
    efforts = [fields.get("reasoning_effort"), kwargs.pop("reasoning_effort", None)]
    if kwargs or enable_thinking not in (None, True, False):
        raise MoejaxError(
            '"chat_template_kwargs" can have only reasoning_effort and a boolean enable_thinking; '
            f"received {fields['chat_template_kwargs']!r:.100}"
        )
    efforts = [effort for effort in efforts if effort is not None]
    if enable_thinking is not None and not enable_thinking:
        efforts.append("none")
    if any(effort != efforts[0] for effort in efforts) or (enable_thinking and "none" in efforts):
        raise MoejaxError(
            f'"reasoning_effort": {fields.get("reasoning_effort")!r:.80} and '
            f'"chat_template_kwargs": {fields["chat_template_kwargs"]!r:.100} conflict'
        )
    return efforts[0] if efforts else None
