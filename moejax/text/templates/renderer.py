"""Renders conversations with a checkpoint's Jinja chat template, as transformers does.

The template is untrusted, so it runs in a sandbox. The messages are untrusted too, so special
tokens in them are escaped before rendering, and encoded as plain text afterward.
"""

import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moejax.errors import MoejaxError
from moejax.text.conversation import Conversation, Message, ToolCall, serialize_json
from moejax.text.templates.fallbacks import append_schema, move_omitted_content, sort_tool_results
from moejax.text.templates.transcript import AUDIO_PLACEHOLDER
from moejax.text.tool_calls.formats import CALL_OPENERS, CallFormat, detect_call_format
from moejax.text.vocabulary import Vocabulary


class TemplateRenderer:
    """Renders conversations to escaped text, which `escaper.encode_text` converts to token ids.

    Args:
        source: The Jinja source.
        vocabulary: The tokenizer's vocabulary.
        special_tokens_map: Variables such as `eos_token`.
        pass_default_effort: Whether the template receives `reasoning_effort` even if the caller
            did not request reasoning. If False, the template's own default applies.
    """

    def __init__(
        self,
        source: str,
        vocabulary: Vocabulary,
        special_tokens_map: Mapping[str, str],
        *,
        pass_default_effort: bool = True,
    ) -> None:
        self.source = source
        self.escaper = SpecialTokenEscaper(vocabulary, source)
        self.is_transcription = AUDIO_PLACEHOLDER in source
        self._special_tokens_map = special_tokens_map
        self._pass_default_effort = pass_default_effort
        self._call_format = detect_call_format(source)

    def require_call_format(self) -> CallFormat:
        """Returns the template's syntax for tool calls, or raises if it has no known one."""
        if self._call_format is None:
            raise MoejaxError(
                "the chat template has no tool calls in a supported format: it contains none of "
                f"{', '.join(CALL_OPENERS)}"
            )
        return self._call_format

    def adapt_conversation(self, conversation: Conversation) -> Conversation:
        """Returns `conversation` in a form of which the template omits no instruction or result."""
        if "tool_call_id" not in self.source:
            conversation = sort_tool_results(conversation)
        if not self.is_transcription:
            conversation = append_schema(conversation)
        return move_omitted_content(conversation, self.render_conversation)

    def render_conversation(
        self, conversation: Conversation, *, add_generation_prompt: bool = True
    ) -> str:
        """Returns the escaped text of `conversation`."""
        variables = self.build_variables(conversation)
        return self.render_variables(variables, add_generation_prompt=add_generation_prompt)

    def render_variables(
        self,
        variables: Mapping[str, Any],
        message_count: int | None = None,
        *,
        add_generation_prompt: bool,
    ) -> str:
        """Returns the escaped text of the first `message_count` messages in `variables`, or all."""
        overrides = {
            "messages": variables["messages"][:message_count],
            "add_generation_prompt": add_generation_prompt,
        }
        return render_jinja(self.source, {**variables, **overrides})

    def build_variables(self, conversation: Conversation) -> dict[str, Any]:
        """Returns the variables that transformers passes to a template, with escaped values."""
        tools = [{"type": "function", "function": tool} for tool in conversation.tools]
        variables = {
            **self._special_tokens_map,
            "messages": [self._convert_message(message) for message in conversation.messages],
            "tools": self.escaper.escape_value(tools) or None,
            "documents": None,
            "strftime_now": conversation.now.strftime,
        }
        if conversation.requests_reasoning or self._pass_default_effort:
            variables["reasoning_effort"] = conversation.reasoning_effort
        if conversation.requests_reasoning or conversation.reasoning_effort == "none":
            variables["enable_thinking"] = conversation.requests_reasoning
        return variables

    def _convert_message(self, message: Message) -> dict[str, Any]:
        role = message.role
        if role == "developer" and not re.search("['\"]developer", self.source):
            role = "system"
        functions = list(map(_convert_call, message.calls))
        optional_fields = {
            "name": message.name,
            "tool_call_id": message.call_id,
            "reasoning_content": message.reasoning,
            "thinking": message.reasoning,
            "tool_calls": [
                call.to_dict() | {"function": function}
                for call, function in zip(message.calls, functions, strict=True)
            ],
        }
        fields: dict[str, Any] = {"role": role, "content": _convert_content(message)}
        fields |= {key: value for key, value in optional_fields.items() if value}
        # The tags in an assistant message were generated by the model, so they remain tokens.
        fields = self.escaper.escape_value(fields, escape_tags=message.role != "assistant")
        if functions and "tool_calls" not in self.source:
            # Such a template expects the calls in the content, as the model generated them.
            fields["content"] += self._format_calls(self.escaper.escape_value(functions))
        return fields

    def _format_calls(self, functions: Sequence[Any]) -> str:
        """Returns `functions`, each with a name and arguments, in the model's call format."""
        call_format = self.require_call_format()
        calls = list(map(_to_json, functions))
        if call_format.call_separator is not None:
            calls = [call_format.call_separator.join(calls)]
        return "\n".join(
            call_format.opener + call_format.prefix + call + call_format.suffix + call_format.closer
            for call in calls
        )


def _convert_content(message: Message) -> str | list[dict[str, str]]:
    """Returns the message's text, or a list of content parts if it has attachments."""
    if not message.attachments:
        return message.content
    parts = []
    start = 0
    for attachment in message.attachments:
        parts.append({"type": "text", "text": message.content[start : attachment.offset]})
        parts.append({"type": attachment.modality})
        start = attachment.offset
    parts.append({"type": "text", "text": message.content[start:]})
    return [part for part in parts if part.get("text") != ""]


def _convert_call(call: ToolCall) -> dict[str, Any]:
    """Decodes the arguments if possible, because a template serializes them as JSON again."""
    try:
        arguments = json.loads(call.arguments or "{}")
        serialize_json(arguments, "arguments")
    except ValueError, RecursionError, MoejaxError:
        arguments = call.arguments
    return {"name": call.name, "arguments": arguments}


class SpecialTokenEscaper:
    """Escapes special tokens in a template's inputs, so that only the template's own are encoded.

    An escape sequence starts with a random nonce. A special token becomes the nonce, its text in
    hexadecimal and a semicolon. A tag is an added token that is not special, such as Qwen's
    `<think>`. Even `encode_plain_text` encodes it as one token, so the nonce and a semicolon are
    inserted after its `<`, and the two halves are encoded separately.
    """

    def __init__(self, vocabulary: Vocabulary, template_source: str) -> None:
        self._vocabulary = vocabulary
        self._nonce = secrets.token_hex(16)
        special_tokens = sorted(vocabulary.special_token_ids, key=len, reverse=True)
        self._special_token = re.compile(f"({'|'.join(map(re.escape, special_tokens)) or '(?!)'})")
        literal_tags = set(re.findall(r"<[^<>\s]+>", template_source)) - set(special_tokens)
        tags = [tag for tag in literal_tags if len(vocabulary.encode_plain_text(tag)) == 1]
        # The nonce is escaped too, because a template's error message may reveal it.
        self._always_escaped = re.compile(f"({self._nonce}|{self._special_token.pattern})")
        self._escaped_with_tags = re.compile(
            "|".join([self._always_escaped.pattern, *map(re.escape, tags)])
        )

    def escape_value(self, value: Any, escape_tags: bool = True) -> Any:
        """Returns a copy of the JSON `value` in which every string is escaped."""
        if isinstance(value, dict):
            return {
                self.escape_value(key, escape_tags): self.escape_value(item, escape_tags)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.escape_value(item, escape_tags) for item in value]
        if isinstance(value, str):
            pattern = self._escaped_with_tags if escape_tags else self._always_escaped
            return pattern.sub(self._escape_match, value)
        return value

    def encode_text(self, text: str) -> list[int]:
        """Encodes rendered `text`, in which escaped tokens become plain text."""
        tokens = []
        for index, part in enumerate(self._special_token.split(text)):
            if index % 2:  # the separators that `split` captured
                tokens.append(self._vocabulary.special_token_ids[part])
                continue
            for piece in part.split(f"{self._nonce};"):
                plain_text = re.sub(f"{self._nonce}(.*?);", _unescape_match, piece)
                tokens += self._vocabulary.encode_plain_text(plain_text)
        return tokens

    def _escape_match(self, match: re.Match[str]) -> str:
        if special_token := match[1]:
            return f"{self._nonce}{special_token.encode().hex()};"
        return f"<{self._nonce};{match[0][1:]}"


def _unescape_match(match: re.Match[str]) -> str:
    return bytes.fromhex(match[1]).decode()


def render_jinja(source: str, variables: Mapping[str, Any]) -> str:
    """Renders `source` in a sandbox that has the extensions and filters of transformers."""
    try:
        return _compile_template(source).render(variables)
    except Exception as error:  # a template can raise whatever Python's operators do
        raise MoejaxError(f"the chat template failed: {error}") from error


@functools.lru_cache(maxsize=8)
def _compile_template(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.filters["text"] = _get_message_text
    return environment.from_string(source, {"raise_exception": _raise_template_error})


class _GenerationTag(jinja2.ext.Extension):
    """The `{% generation %}` block that some templates put around a reply. It adds no text."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        parser.stream.skip()
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Serializes `value` without escaping HTML, unlike Jinja's own `tojson` filter."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _get_message_text(message: Mapping[str, Any]) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
