"""Reads the settings and chat templates that transformers stores beside `tokenizer.json`."""

import functools
from collections.abc import Mapping
from typing import Any

import tokenizers

from moejax.errors import MoejaxError
from moejax.files.io import decode_json, decode_text
from moejax.files.paths import Source

_TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS_MAP = "special_tokens_map.json"
_PROCESSOR_TEMPLATE = "chat_template.json"
# transformers selects no other template unless its caller names one.
_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
CONFIG_FILES = (
    _TOKENIZER_CONFIG,
    _SPECIAL_TOKENS_MAP,
    _PROCESSOR_TEMPLATE,
    *_TEMPLATE_FILES.values(),
)
_ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerConfig:
    """The configuration of a tokenizer.

    Args:
        files: The contents of any of `CONFIG_FILES`, by name.
        source: The location of the files, for error messages.
    """

    def __init__(self, files: Mapping[str, bytes], source: Source) -> None:
        self._files = files
        self._source = source

    @functools.cached_property
    def fields(self) -> dict[str, Any]:
        """The contents of `tokenizer_config.json`."""
        return self._read_json(_TOKENIZER_CONFIG)

    @property
    def special_tokens_map(self) -> dict[str, str]:
        """The text of tokens such as `eos_token`, which a chat template has as variables."""
        fields = dict(self.fields)
        if "added_tokens_decoder" not in fields:  # otherwise transformers ignores the older file
            fields |= self._read_json(_SPECIAL_TOKENS_MAP)
        tokens = {name: token for name, token in fields.items() if name.endswith("_token")}
        if isinstance(extra_tokens := fields.get("extra_special_tokens"), dict):
            tokens |= extra_tokens
        contents = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in tokens.items()
        }
        return {name: content for name, content in contents.items() if isinstance(content, str)}

    @property
    def added_tokens(self) -> dict[int, tokenizers.AddedToken]:
        """The added tokens in the order of their ids. `tokenizer.json` may lack some of them."""
        try:
            tokens = {
                int(token_id): tokenizers.AddedToken(
                    **{name: fields[name] for name in _ADDED_TOKEN_FIELDS if name in fields}
                )
                for token_id, fields in (self.fields.get("added_tokens_decoder") or {}).items()
            }
        except (AttributeError, TypeError, ValueError) as error:
            raise MoejaxError(
                f"added_tokens_decoder in {_TOKENIZER_CONFIG} of {self._source} must map token "
                f"ids to objects with the token's content: {error}"
            ) from error
        return dict(sorted(tokens.items()))

    @property
    def chat_templates(self) -> dict[str, str]:
        """The templates `default` and `tool_use`, if they exist. Jinja files take precedence."""
        stored = self._read_json(_PROCESSOR_TEMPLATE).get("chat_template")
        stored = stored or self.fields.get("chat_template")
        if isinstance(stored, list):
            entries = (entry for entry in stored if isinstance(entry, dict))
            stored = {str(entry.get("name")): entry.get("template") for entry in entries}
        elif not isinstance(stored, dict):
            stored = {"default": stored}
        jinja_templates = {
            name: decode_text(self._files[file_name], f"{file_name} of {self._source}")
            for name, file_name in _TEMPLATE_FILES.items()
            if self._files.get(file_name)
        }
        templates = jinja_templates if "default" in jinja_templates else stored | jinja_templates
        return {
            name: template
            for name, template in templates.items()
            if name in _TEMPLATE_FILES and isinstance(template, str) and template
        }

    def _read_json(self, name: str) -> dict[str, Any]:
        return decode_json(self._files.get(name, b"{}"), f"{name} of {self._source}")
