"""Translates the request fields of OpenAI's API, and other servers' additions, into settings.

The server and prompt files both use it, so that a field means the same in each. A known field
that would change the answer is either applied or rejected. Unknown fields are left to the caller.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from moejax.errors import MoejaxError
from moejax.text.conversation import Schema
from moejax.text.grammar.rules import make_lenient_schema

# Each field that the engine cannot apply, with the values other than null that change nothing.
_UNSUPPORTED_FIELDS: dict[str, tuple] = {
    # OpenAI
    "audio": (),
    "best_of": (1,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "moderation": (),
    "presence_penalty": (0,),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_regex": (),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "min_p": (0,),
    "min_tokens": (0,),
    "mm_processor_kwargs": ({},),
    "prompt_embeds": (),
    "prompt_logprobs": (False,),
    "repetition_penalty": (1,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": (),
    "thinking_token_budget": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    # llama.cpp and SGLang
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "ebnf": (),
    "grammar": ("",),
    "lora": ([],),
    "lora_path": (),
    "mirostat": (0,),
    "n_predict": (),
    "no_stop_trim": (False,),
    "regex": (),
    "repeat_penalty": (1,),
    "stop_regex": ([],),
    "top_a": (0,),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
# Fields of a message that would change the prompt. Other unknown ones are clients' own metadata.
_UNSUPPORTED_MESSAGE_FIELDS = ("function_call", "audio", "prefix", "partial")
_SAME_NAME_SETTINGS = (
    *("max_tokens", "temperature", "top_k", "top_p", "seed", "n", "stop", "stop_tokens"),
    *("ignore_eos", "json_schema", "tools", "tool_choice", "reasoning_effort"),
)
# The setting that each field, or each `field.key` of an object, is another name for.
_SETTING_BY_FIELD = {name: name for name in _SAME_NAME_SETTINGS} | {
    "max_new_tokens": "max_tokens",
    "stop_token_ids": "stop_tokens",
    "guided_json": "json_schema",
    "structured_outputs.json": "json_schema",
    "reasoning.effort": "reasoning_effort",
    "chat_template_kwargs.reasoning_effort": "reasoning_effort",
}
_REASONING_SWITCHES = (
    "enable_thinking",
    "reasoning.enabled",
    "chat_template_kwargs.enable_thinking",
)
# Every key of these objects is applied or rejected, except those with the values given here.
_OBJECT_FIELDS = ("reasoning", "chat_template_kwargs", "structured_outputs", "thinking")
_NEUTRAL_OBJECT_KEYS: dict[str, tuple] = {
    "reasoning.exclude": (False,),
    "reasoning.summary": ("auto", "concise", "detailed"),  # the whole reasoning is returned
    "structured_outputs.disable_additional_properties": (False,),
    "structured_outputs.disable_any_whitespace": (False, True),  # the layout is always compact
    "structured_outputs.disable_fallback": (False, True),
    "structured_outputs.json_object": (False,),
    "thinking.type": ("enabled",),
}
_NEAREST_EFFORT = {"minimal": "low", "xhigh": "high", "max": "high"}
_MIN_TOP_P = 1e-9  # replaces 0, with which clients ask for the most likely token


class UnsupportedFieldError(MoejaxError):
    """A request field whose value cannot be applied."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field


def parse_settings(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the engine settings that `fields` specify, which `SamplingParams` then validates.

    Raises `UnsupportedFieldError` for a field that cannot be applied, or that contradicts another.
    """
    fields = _flatten_nested_fields(fields)
    if fields.get("best_of") == fields.get("n"):  # every candidate is returned
        fields.pop("best_of", None)
    reject_unsupported_fields(fields, _UNSUPPORTED_FIELDS)
    if "max_completion_tokens" in fields:  # OpenAI's replacement for max_tokens takes precedence
        fields["max_tokens"] = fields["max_completion_tokens"]
    settings: dict[str, Any] = {}
    source_fields: dict[str, str] = {}
    for field, name, value in _translate_api_fields(fields):
        if settings.setdefault(name, value) is not value and settings[name] != value:
            message = f"{source_fields[name]} and {field} give different values of {name}"
            raise UnsupportedFieldError(
                f"{message}: {settings[name]!r:.80} and {value!r:.80}", field
            )
        source_fields[name] = field
    if settings.get("reasoning_effort") == "none":
        for field in _REASONING_SWITCHES:
            if fields.get(field):
                message = f"{field}=true contradicts {source_fields['reasoning_effort']}"
                raise UnsupportedFieldError(f"{message}, which turns reasoning off", field)
    return settings


def reject_unsupported_fields(
    fields: Mapping[str, Any], neutral_values: Mapping[str, tuple]
) -> None:
    """Rejects each field in `neutral_values` unless it is null or has one of the listed values."""
    for field, accepted in neutral_values.items():
        value = fields.get(field)
        # Python has 0 == False, but prompt_logprobs=0 asks for something that false does not.
        is_zero_for_false = type(value) is int and any(item is False for item in accepted)
        if value is not None and (value not in accepted or is_zero_for_false):
            alternatives = "".join(f" or set it to {json.dumps(item)}" for item in accepted[:1])
            message = f"{field} is not supported, and is {value!r:.80}: omit it{alternatives}"
            raise UnsupportedFieldError(message, field)


def reject_unsupported_message_fields(message: Mapping[str, Any]) -> None:
    """Rejects the fields of one chat message that would change the prompt if they were applied."""
    for field in _UNSUPPORTED_MESSAGE_FIELDS:
        if message.get(field):
            raise UnsupportedFieldError(
                f"a message's {field} is not supported: omit it", "messages"
            )


def _flatten_nested_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `fields` without nulls, and with `field.key` for each key of `_OBJECT_FIELDS`."""
    flattened = {field: value for field, value in fields.items() if value is not None}
    for field in _OBJECT_FIELDS:
        members = flattened.pop(field, {})
        if not isinstance(members, dict):
            raise UnsupportedFieldError(f"{field} must be an object, not {members!r:.80}", field)
        flattened |= {f"{field}.{key}": item for key, item in members.items() if item is not None}
    return flattened


def _translate_api_fields(fields: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yields the name of each applicable field, the name of its setting, and the value."""
    for field, value in fields.items():
        if name := _SETTING_BY_FIELD.get(field):
            yield field, name, _normalize_value(name, value)
        elif field == "response_format":
            if (schema := _parse_response_format(value)) is not None:
                yield field, "json_schema", schema
        elif field == "structured_outputs.json_object" and value is True:
            yield field, "json_schema", {"type": "object"}
        elif field == "thinking.type" and value == "disabled":
            yield field, "reasoning_effort", "none"
        elif field in _REASONING_SWITCHES:
            if not isinstance(value, bool):
                raise UnsupportedFieldError(
                    f"{field} must be true or false, not {value!r:.80}", field
                )
            if not value:
                yield field, "reasoning_effort", "none"
        elif field.partition(".")[0] in _OBJECT_FIELDS:
            reject_unsupported_fields(fields, {field: _NEUTRAL_OBJECT_KEYS.get(field, ())})


def _normalize_value(name: str, value: Any) -> Any:
    """Converts the spellings that other servers accept for the setting `name` to the engine's."""
    match name, value:
        case "top_k", -1:
            return None
        case "top_p", 0:
            return _MIN_TOP_P
        case "seed", int():
            return value % (1 << 64)
        case "stop", "":
            return []
        case "stop", list():
            return [text for text in value if text != ""]
        case "reasoning_effort", str():
            return _NEAREST_EFFORT.get(value, value)
        case "json_schema", str():
            with contextlib.suppress(ValueError, RecursionError):  # the engine rejects the string
                return json.loads(value)
    return value


def _parse_response_format(response_format: Any) -> Schema | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object", "schema": dict(schema)}:  # llama.cpp's spelling
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": dict(definition)}:
            return _parse_schema_definition(definition)
        case {"type": "json_schema"}:
            raise UnsupportedFieldError("response_format lacks its json_schema", "response_format")
    raise UnsupportedFieldError(
        "response_format.type: expected text, json_object or json_schema, "
        f"in {response_format!r:.80}",
        "response_format.type",
    )


def _parse_schema_definition(definition: Mapping[str, Any]) -> Schema:
    """Returns the schema of `response_format.json_schema`, which is lenient unless `strict`."""
    field_types = {"name": str, "description": str, "schema": dict, "strict": bool}
    for key, field_type in field_types.items():
        if definition.get(key) is not None and not isinstance(definition[key], field_type):
            raise MoejaxError(
                f"response_format.json_schema.{key} must be a {field_type.__name__}, "
                f"not {definition[key]!r:.80}"
            )
    schema = definition.get("schema")
    if schema is None:
        if "type" in definition or "properties" in definition:
            raise MoejaxError('response_format.json_schema must have the schema under "schema"')
        schema = {"type": "object"}
    if description := definition.get("description"):
        schema = {"description": description} | schema
    return schema if definition.get("strict") else make_lenient_schema(schema)
