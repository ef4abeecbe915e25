"""Validates the keys of a training record, so that none that affects training is ignored."""

import json
from collections.abc import Mapping
from typing import Any

from moejax.errors import MoejaxError

type Record = Mapping[str, Any]

MASK_KEYS = ("loss_mask", "completion_mask", "assistant_masks", "mask")
_CHAT_KEYS = ("system", "tools", "reasoning_effort", "chat_template_kwargs")
# The keys that are applied to each type of record, beside the key that identifies the type.
_APPLIED_KEYS = {
    "messages": _CHAT_KEYS,
    "text": ("split_special_tokens",),
    "tokens": ("labels", *MASK_KEYS),
}
_MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")
# Other trainers apply these. Any key that is not listed in this module is metadata.
_UNSUPPORTED_KEYS = {
    **dict.fromkeys(_MEDIA_KEYS, "training takes only text"),
    **dict.fromkeys(("weight", "weights", "sample_weight", "loss_weight"), "it can only be 1"),
    **dict.fromkeys(("system_prompt", "system_message", "developer"), 'use "system"'),
    **dict.fromkeys(("history", "conversations"), 'put all turns in "messages"'),
    **dict.fromkeys(("documents", "response_format"), 'put its text in "messages"'),
    **dict.fromkeys(("input_ids", "attention_mask", "position_ids"), 'use "tokens" and "labels"'),
    "functions": 'use "tools"',
    "tool_choice": 'it can only be "auto"',
    "enable_thinking": 'use "reasoning_effort"',
    "chat_template": "the tokenizer's chat template is used",
    "prompt": 'it goes with "completion"',
}
_NEUTRAL_VALUES = {"tool_choice": "auto", "weight": 1, "sample_weight": 1, "loss_weight": 1}
_KNOWN_KEYS = {
    *_APPLIED_KEYS,
    *(key for keys in _APPLIED_KEYS.values() for key in keys),
    *_UNSUPPORTED_KEYS,
    "completion",
}


def validate_record(record: Any) -> tuple[str, Record]:
    """Returns the record's type ("messages", "text" or "tokens") and its keys that are not null.

    A "prompt" and a "completion" are joined under the key of their type, and "prompt" is kept.
    """
    items = record.items() if isinstance(record, Mapping) else ()
    fields = {key: value for key, value in items if value is not None}
    content_keys = [key for key in (*_APPLIED_KEYS, "completion") if key in fields]
    if len(content_keys) != 1:
        raise MoejaxError(
            'a record is an object with one of "messages", "text", "tokens" and "completion"; '
            f"received {f'the keys {list(fields)}' if fields else repr(record):.200}"
        )
    [record_type] = content_keys
    completion_fields = {}
    if record_type == "completion":
        prompt = fields.pop("prompt", None)
        record_type, fields = _join_prompt_and_completion(prompt, fields)
        completion_fields["prompt"] = prompt
    for key, value in fields.items():
        if key != record_type and key not in _APPLIED_KEYS[record_type]:
            _validate_unused_key(key, value, record_type, fields)
    applied_keys = (record_type, *_APPLIED_KEYS[record_type])
    applied_fields = {key: fields[key] for key in applied_keys if key in fields}
    return record_type, applied_fields | completion_fields


def _join_prompt_and_completion(prompt: Any, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    completion = fields.pop("completion")
    if fields.get("label") is False:
        raise MoejaxError('"label": false marks an undesirable completion, which cannot be trained')
    if isinstance(prompt, str) and isinstance(completion, str):
        return "text", fields | {"text": prompt + completion}
    if isinstance(prompt, list) and isinstance(completion, list):
        return "messages", fields | {"messages": prompt + completion}
    raise MoejaxError(
        '"prompt" and "completion" must both be strings or both be lists of messages; received '
        f"{type(prompt).__name__} and {type(completion).__name__}"
    )


def _validate_unused_key(key: Any, value: Any, record_type: str, fields: Record) -> None:
    """Raises unless the key is metadata, or applying its value would change nothing."""
    name = str(key).strip().lower()
    if name not in _KNOWN_KEYS or _is_redundant_field(name, value, record_type, fields):
        return
    if name != key:
        reason = f'keys are case-sensitive: use "{name}"'
    elif name in _UNSUPPORTED_KEYS:
        reason = _UNSUPPORTED_KEYS[name]
    else:
        expected_type = next(other for other, keys in _APPLIED_KEYS.items() if name in keys)
        reason = f'it applies to "{expected_type}", not to "{record_type}"'
    raise MoejaxError(
        f'"{key}": {value!r:.80} cannot be applied: {reason}. If it is metadata, rename the key'
    )


def _is_redundant_field(name: str, value: Any, record_type: str, fields: Record) -> bool:
    """Returns whether `value` is empty, neutral, or a copy of a part of the record's content."""
    value = value.tolist() if hasattr(value, "tolist") else value
    content = fields[record_type]
    if value in ("", [], {}) or value == _NEUTRAL_VALUES.get(name):
        return True
    if record_type == "tokens":
        is_unpadded = isinstance(value, list) and all(item == 1 for item in value)
        return name == "attention_mask" and is_unpadded
    if name in _MEDIA_KEYS:
        return False
    if isinstance(value, list) and isinstance(content, list):
        return value == content[: len(value)]
    if not isinstance(value, str):
        return False
    if isinstance(content, str):
        return value.strip() in content
    return json.dumps(value.strip())[1:-1] in json.dumps(content, default=str)
