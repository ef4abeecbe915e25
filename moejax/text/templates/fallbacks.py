"""Rewrites a conversation for a chat template that would omit or misattribute a part of it."""

import bisect
import collections
import dataclasses
import itertools
import json
import re
import secrets
from collections.abc import Callable

from moejax.errors import MoejaxError
from moejax.text.conversation import INSTRUCTION_ROLES, Conversation, Message
from moejax.text.grammar.rules import remove_grammar_options

type _Renderer = Callable[[Conversation], str]

_TOOLS_HEADING = "You can call these functions:"
_SCHEMA_HEADING = "Give your final answer as JSON that fits this schema:"


def move_omitted_content(conversation: Conversation, render: _Renderer) -> Conversation:
    """Moves what `render` omits to where it is rendered, or raises `MoejaxError`.

    Omitted tools are listed in the system message. An omitted system message is joined to a
    message of the user.
    """
    if conversation.tools and not _renders_tools(conversation, render):
        conversation = _list_tools_in_system_message(conversation)
    messages = dict(enumerate(conversation.messages))
    user_indices = conversation.find_message_indices("user")
    moved_texts: dict[int, list[str]] = collections.defaultdict(list)  # by the target's index
    for index in _find_omitted_messages(conversation, render):
        message = messages.pop(index)
        if message.role == "tool" or not user_indices:
            raise MoejaxError(
                f"the chat template does not render messages[{index}], whose role is "
                f"{message.role!r}; put its content in a message whose role is 'user'"
            )
        position = min(bisect.bisect(user_indices, index), len(user_indices) - 1)
        moved_texts[user_indices[position]].append(message.content)
    for index, texts in moved_texts.items():
        messages[index] = _prepend_text(messages[index], "\n\n".join(texts))
    return conversation.with_messages(list(messages.values()))


def append_schema(conversation: Conversation) -> Conversation:
    """Shows the answer's schema at the end of the last message that is not the assistant's.

    A model that has not seen it starts its answer in prose, which the grammar masks. The likeliest
    remaining token may then open another tool call, so that an agent never finishes. Granite
    ignores the schema in an earlier message.
    """
    messages = list(conversation.messages)
    indices = [index for index, message in enumerate(messages) if message.role != "assistant"]
    if conversation.schema is None or conversation.required_tools or not indices:
        return conversation
    schema = remove_grammar_options(conversation.schema)
    instruction = f"{_SCHEMA_HEADING} {json.dumps(schema, ensure_ascii=False)}"
    message = messages[indices[-1]]
    content = f"{message.content}\n\n{instruction}" if message.content else instruction
    messages[indices[-1]] = dataclasses.replace(message, content=content)
    return conversation.with_messages(messages)


def sort_tool_results(conversation: Conversation) -> Conversation:
    """Puts consecutive tool results in the order of their calls.

    If a template renders no call ids, the model can match results to calls only by their order.
    """
    messages: list[Message] = []
    positions: dict[str | None, int] = {}
    for role, group in itertools.groupby(conversation.messages, lambda message: message.role):
        run = list(group)
        if role == "assistant":
            calls = (call for message in run for call in message.calls)
            positions = {call.id: position for position, call in enumerate(calls)}
        elif role == "tool" and all(message.call_id in positions for message in run):
            run.sort(key=lambda message: positions[message.call_id])
        messages += run
    return conversation.with_messages(messages)


def _renders_tools(conversation: Conversation, render: _Renderer) -> bool:
    sentinel = secrets.token_hex(16)
    tools = [{**tool, "name": sentinel} for tool in conversation.tools]
    return sentinel in render(dataclasses.replace(conversation, tools=tools))


def _find_omitted_messages(conversation: Conversation, render: _Renderer) -> list[int]:
    """Returns the indices of the instructions and tool results that `render` omits."""
    sentinel = secrets.token_hex(16)
    messages = list(conversation.messages)
    indices = [
        index
        for index, message in enumerate(messages)
        if message.role in (*INSTRUCTION_ROLES, "tool") and message.content
    ]
    if not indices:
        return []
    for index in indices:
        messages[index] = dataclasses.replace(messages[index], content=f"{sentinel}{index};")
    prompt = render(conversation.with_messages(messages))
    rendered = set(map(int, re.findall(f"{sentinel}([0-9]+);", prompt)))
    return [index for index in indices if index not in rendered]


def _list_tools_in_system_message(conversation: Conversation) -> Conversation:
    lines = (json.dumps(tool, ensure_ascii=False) for tool in conversation.tools)
    listing = "\n".join([_TOOLS_HEADING, *lines])
    messages = list(conversation.messages)
    if messages and messages[0].role in INSTRUCTION_ROLES:
        messages[0] = _prepend_text(messages[0], listing)
    else:
        messages.insert(0, Message("system", listing))
    return conversation.with_messages(messages)


def _prepend_text(message: Message, text: str) -> Message:
    prefix = f"{text}\n\n"
    attachments = tuple(
        attachment._replace(offset=attachment.offset + len(prefix))
        for attachment in message.attachments
    )
    return dataclasses.replace(message, content=prefix + message.content, attachments=attachments)
