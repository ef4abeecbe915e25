"""Reads a JSON Lines file of prompts, each with any settings of its own."""

import dataclasses
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moejax.errors import MoejaxError
from moejax.files.io import drop_nulls, read_json_lines
from moejax.generation import request_fields
from moejax.generation.inputs import Prompt, is_conversation
from moejax.generation.sampling_params import SamplingParams
from moejax.tuning.null_padding import remove_null_padding

# Keys that a record cannot apply, with the values other than null that change nothing.
_UNSUPPORTED_KEYS: dict[str, tuple] = {
    "adapter": (),
    "add_special_tokens": (),
    "echo": (False,),
    "n": (1,),
    "parallel_tool_calls": (True,),
    "skip_special_tokens": (),
}
_MEDIA_KEYS = ("image", "images", "audio", "audios")
_INTEGER_KEYS = (
    *("max_tokens", "max_completion_tokens", "max_new_tokens", "top_k", "seed"),
    *("logprobs", "top_logprobs", "prompt_logprobs"),
)
_KEY_BY_LETTERS = {
    key.replace("_", ""): key
    for key in (
        *(field.name for field in dataclasses.fields(SamplingParams) if field.name != "n"),
        *("system", "system_prompt", "response_format", "max_completion_tokens", "max_new_tokens"),
    )
}


@dataclasses.dataclass(frozen=True)
class Record:
    """One line of a prompt file.

    Attributes:
        id: The record's "id", or its index.
        prompt: The text, token ids or messages, before any chat template is applied.
        source_location: The file and the line, for error messages.
        system: The record's system prompt, which overrides `--system`.
        raw: The record's "raw", which overrides `--raw`.
        settings: The record's own sampling parameters, by field name.
    """

    id: str | int
    prompt: Prompt
    source_location: str = ""
    system: str | None = None
    raw: bool | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def resolve_sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        """Returns the record's own settings, with `defaults` for the others."""
        resolved = SamplingParams.from_dict({**defaults, **self.settings})
        if resolved.max_tokens == 0 and resolved.prompt_logprobs is None:
            raise MoejaxError("max_tokens=0 gives no result unless prompt_logprobs is set")
        return resolved

    def derive_seed(self, run_seed: int) -> int:
        """Returns the record's own seed, or one that depends on its id and not on its index."""
        id_hash = zlib.crc32(json.dumps(self.id).encode())
        return self.settings.get("seed", run_seed << 32 | id_hash)


def read_prompts(path: Path) -> list[Record]:
    """Returns the validated records of `path`, in order."""
    records: dict[str | int, Record] = {}
    for source_location, line in read_json_lines(path):
        fields = drop_nulls(line) if isinstance(line, dict) else {}
        if ("prompt" in fields) == ("messages" in fields):
            raise MoejaxError(
                f'{source_location} must be an object with either "prompt" or "messages"'
            )
        try:
            record = _parse_record({"id": len(records)} | fields, source_location)
        except MoejaxError as error:
            raise MoejaxError(f"{source_location}: {error}") from error
        if records.setdefault(record.id, record) is not record:
            raise MoejaxError(f"{source_location} repeats the id {record.id!r}")
    if not records:
        raise MoejaxError(f"{path} has no prompts")
    return list(records.values())


def _reject_misspelled_keys(fields: Mapping[str, Any]) -> None:
    """Rejects a setting in another letter case, which would otherwise count as metadata."""
    for key in fields.keys() - _KEY_BY_LETTERS.values():
        if expected := _KEY_BY_LETTERS.get(re.sub(r"[\s_-]", "", key).lower()):
            raise MoejaxError(f'"{key}" must be spelled "{expected}"')


def _parse_record(fields: dict[str, Any], source_location: str) -> Record:
    _reject_misspelled_keys(fields)
    prompt = fields.get("prompt", fields.get("messages"))
    if "messages" in fields and not is_conversation(prompt):
        raise MoejaxError('"messages" must be a list of objects')
    if not isinstance(prompt, str | list):
        raise MoejaxError('"prompt" must be a string or a list of token ids')
    if not isinstance(fields["id"], str | int):
        raise MoejaxError('"id" must be a string or an integer')
    system = fields.get("system", fields.get("system_prompt"))
    if fields.get("system_prompt", system) != system:
        raise MoejaxError('"system" and "system_prompt" differ: give one of them')
    if not isinstance(system, str | None):
        raise MoejaxError(f'"system" must be a string, not {system!r:.80}')
    raw = fields.get("raw")
    if not isinstance(raw, bool | None):
        raise MoejaxError(f'"raw" must be true or false, not {raw!r:.80}')
    if raw and is_conversation(prompt):
        raise MoejaxError('"raw" takes a "prompt", since "messages" need the chat format')
    settings = _parse_settings(fields)
    if is_conversation(prompt):
        prompt, tools = remove_null_padding(prompt, settings.get("tools"))
    else:
        _, tools = remove_null_padding([{"role": "user", "content": prompt}], settings.get("tools"))
    if tools is not None:
        settings["tools"] = tools
    return Record(fields["id"], prompt, source_location, system or None, raw, settings)


def _parse_settings(fields: dict[str, Any]) -> dict[str, Any]:
    fields = dict(fields)
    for key in _MEDIA_KEYS:
        if fields.pop(key, None):
            raise MoejaxError(
                f'"{key}" is not supported: put the file in "messages", as an image_url or '
                "input_audio part"
            )
    for key in ("reasoning", "thinking"):
        if isinstance(fields.get(key), str):  # a data set's reference solution, not a setting
            del fields[key]
    for key in _INTEGER_KEYS:  # pandas exports a column of integers that has nulls as floats
        if isinstance(fields.get(key), float) and fields[key].is_integer():
            fields[key] = int(fields[key])
    request_fields.reject_unsupported_fields(fields, _UNSUPPORTED_KEYS)
    logprob_settings = _pop_logprob_settings(fields)
    return request_fields.parse_settings(fields) | logprob_settings


def _pop_logprob_settings(fields: dict[str, Any]) -> dict[str, Any]:
    """Accepts the engine's counts of top logprobs, and the chat API's `logprobs: true`."""
    logprobs = fields.pop("logprobs", None)
    top_logprobs = fields.pop("top_logprobs", 0)
    if logprobs is True:
        logprobs = top_logprobs
    elif top_logprobs:
        raise MoejaxError(f"top_logprobs={top_logprobs!r:.80} needs logprobs to be true")
    prompt_logprobs = fields.pop("prompt_logprobs", None)
    return drop_nulls({"logprobs": logprobs, "prompt_logprobs": prompt_logprobs})
