"""Selects among a checkpoint's chat templates, and between them and its family's template."""

import dataclasses
from collections.abc import Callable

from moejax.errors import MoejaxError
from moejax.text.chat import ChatFormat, MaskedSpans, OutputParser
from moejax.text.conversation import Conversation

type Route = Callable[[Conversation], tuple[ChatFormat, Conversation]]

_USER_MESSAGE = {"role": "user", "content": ""}
_PROBES = ([_USER_MESSAGE], [{"role": "system", "content": "Instructions."}, _USER_MESSAGE])


class RoutedFormat:
    """Delegates to the format that `route` selects, with the conversation that `route` returns."""

    def __init__(self, route: Route, stop_tokens: frozenset[int]) -> None:
        self._route = route
        self.stop_tokens = stop_tokens

    def render_prompt(self, conversation: Conversation) -> list[int]:
        chat_format, conversation = self._route(conversation)
        return chat_format.render_prompt(conversation)

    def render_training_spans(self, conversation: Conversation) -> MaskedSpans:
        chat_format, conversation = self._route(conversation)
        return chat_format.render_training_spans(conversation)

    def build_grammar(self, conversation: Conversation) -> str:
        chat_format, conversation = self._route(conversation)
        return chat_format.build_grammar(conversation)

    def create_parser(self, conversation: Conversation) -> OutputParser:
        chat_format, conversation = self._route(conversation)
        return chat_format.create_parser(conversation)


def build_tool_routed_format(default: ChatFormat | None, tool_use: ChatFormat) -> ChatFormat:
    """Uses `tool_use` for conversations that offer tools, as transformers does."""

    def select_chat_format(conversation: Conversation) -> tuple[ChatFormat, Conversation]:
        chat_format = tool_use if conversation.tools else default
        if chat_format is None:
            raise MoejaxError(
                'the tokenizer has a chat template named "tool_use" but none named "default", '
                "which a conversation without tools needs"
            )
        return chat_format, conversation

    return RoutedFormat(select_chat_format, tool_use.stop_tokens)


def select_format(checkpoint_format: ChatFormat, family_format: ChatFormat) -> ChatFormat:
    """Returns the checkpoint's format, unless the family's extends it or alone can take audio."""
    probes = [Conversation.from_messages(messages) for messages in _PROBES]
    audio_probes = [probe.with_attachments([("audio", b"")]) for probe in probes]
    family_prompts = [family_format.render_prompt(probe) for probe in audio_probes]
    audio_tokens = set(family_prompts[0]) - set(family_format.render_prompt(probes[0]))
    if not audio_tokens:
        # The family's template has no placeholders: its model positions attachments by itself.
        return RoutedFormat(
            lambda conversation: (checkpoint_format, _remove_attachments(conversation)),
            checkpoint_format.stop_tokens,
        )
    try:
        prompts = [checkpoint_format.render_prompt(probe) for probe in audio_probes]
    except MoejaxError:  # a text model's template fails on a list of content parts
        return family_format
    is_customized = prompts != family_prompts and audio_tokens <= set(prompts[0])
    return checkpoint_format if is_customized else family_format


def _remove_attachments(conversation: Conversation) -> Conversation:
    messages = [dataclasses.replace(message, attachments=()) for message in conversation.messages]
    return conversation.with_messages(messages)
