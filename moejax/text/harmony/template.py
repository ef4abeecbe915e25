"""The chat format of a gpt-oss checkpoint whose Jinja template differs from OpenAI's.

OpenAI's template approximates the format that the model was trained on: it omits `<|constrain|>`,
all but the first call of a message, and the response schema. `HarmonyFormat` replaces it.
"""

import dataclasses
import datetime
import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any

from moejax.errors import MoejaxError
from moejax.text.chat import ChatFormat, MaskedSpans, OutputParser
from moejax.text.conversation import Conversation, Message
from moejax.text.harmony.chat_format import REASONING_REQUIRED_ERROR, HarmonyFormat
from moejax.text.harmony.parser import HarmonyParser
from moejax.text.harmony.tokens import CALL, END, MESSAGE, RETURN, START
from moejax.text.templates.chat_format import TemplateFormat
from moejax.text.templates.renderer import TemplateRenderer, render_jinja
from moejax.text.vocabulary import Vocabulary, count_common_prefix

_SYSTEM_MESSAGE = {"role": "system", "content": "Instructions."}
_USER_MESSAGE = {"role": "user", "content": "Question?"}
_ANSWER = {"role": "assistant", "content": "Answer.", "thinking": "Reasoning."}
_CALL = {"type": "function", "function": {"name": "lookup", "arguments": {"key": "value"}}}
_CALL_MESSAGES = [
    {"role": "assistant", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Result."},
]
_PROPERTIES = {"key": {"type": "string", "description": "Key."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["key"]}
_TOOL = {"name": "lookup", "description": "Description.", "parameters": _PARAMETERS}
# The variables with which a template is compared with `HarmonyFormat`.
_PROBES: tuple[dict[str, Any], ...] = (
    {"messages": [_USER_MESSAGE]},
    {
        "messages": [_SYSTEM_MESSAGE, _USER_MESSAGE, _ANSWER, _USER_MESSAGE],
        "reasoning_effort": "high",
    },
    {
        "messages": [_SYSTEM_MESSAGE, _USER_MESSAGE, *_CALL_MESSAGES],
        "tools": [{"type": "function", "function": _TOOL}],
        "reasoning_effort": "low",
    },
)
_PROBE_TIME = datetime.datetime(2001, 2, 3)
# The ways in which revisions of OpenAI's template, and Unsloth's, differ from `HarmonyFormat`.
_KNOWN_DIFFERENCES = (
    (r"\nCalls to these tools must go to the commentary channel: 'functions'\.", ""),
    (r"\nreasoning: ", "\nReasoning: "),
    (r"<\|channel\|>(?:final|analysis)(?=<\|message\|>Answer\.)", ""),
    (r"<\|constrain\|>", ""),
    (r"<\|call\|>|\n+<\|end\|>", END),
)


def build_harmony_format(
    source: str, vocabulary: Vocabulary, special_tokens_map: Mapping[str, str]
) -> ChatFormat:
    """Returns the format for the Jinja template `source` and a vocabulary with harmony's tokens."""
    if _is_stock_template(source, vocabulary, special_tokens_map):
        return HarmonyFormat(vocabulary)
    if START in source:
        return HarmonyTemplateFormat(source, vocabulary, special_tokens_map)
    return TemplateFormat(
        source, vocabulary, special_tokens_map
    )  # the model was fine-tuned to another format


def _is_stock_template(
    source: str, vocabulary: Vocabulary, special_tokens_map: Mapping[str, str]
) -> bool:
    """Returns whether `source` renders each probe like `HarmonyFormat`, up to known differences."""
    constants = {"add_generation_prompt": True, "strftime_now": _PROBE_TIME.strftime}
    for probe in _PROBES:
        try:
            prompt = render_jinja(
                source, {**special_tokens_map, **constants, "tools": None, **probe}
            )
        except MoejaxError:
            return False
        tokens = HarmonyFormat(vocabulary).render_prompt(
            Conversation.from_messages(**probe, now=_PROBE_TIME)
        )
        prompts = [_normalize_prompt(text) for text in (prompt, vocabulary.decode(tokens))]
        if "tools" in probe:  # revisions punctuate definitions and results differently
            prompts = [" ".join(re.findall(r"\w+", text)) for text in prompts]
        if prompts[0] != prompts[1]:
            return False
    return True


def _normalize_prompt(prompt: str) -> str:
    for pattern, replacement in _KNOWN_DIFFERENCES:
        prompt = re.sub(pattern, replacement, prompt)
    return prompt


def _adapt_conversation_to_stock_template(conversation: Conversation) -> Conversation:
    """Rewrites what templates derived from OpenAI's reject, although an agent loop produces it.

    They need a description for each tool, and accept content or reasoning before a call, but not
    both. They render either one on the analysis channel.
    """
    tools = [{"description": "", **tool} for tool in conversation.tools]
    messages = [
        dataclasses.replace(
            message, content="", reasoning=f"{message.reasoning}\n{message.content}"
        )
        if message.calls and message.content and message.reasoning
        else message
        for message in conversation.messages
    ]
    return dataclasses.replace(conversation, tools=tools, messages=messages)


def _keep_first_call(message: Message) -> Message:
    return dataclasses.replace(message, calls=message.calls[:1])


class HarmonyTemplateFormat:
    """Renders prompts with a Jinja template, and parses and constrains replies as harmony."""

    def __init__(
        self, source: str, vocabulary: Vocabulary, special_tokens_map: Mapping[str, str]
    ) -> None:
        self._vocabulary = vocabulary
        self._renderer = TemplateRenderer(
            source, vocabulary, special_tokens_map, pass_default_effort=False
        )
        self._harmony = HarmonyFormat(vocabulary)
        self._start_token = vocabulary.special_token_ids[START]
        self._terminators = {vocabulary.special_token_ids[name] for name in (END, RETURN, CALL)}
        self._assistant_prefix = [self._start_token, *vocabulary.encode_plain_text("assistant")]
        self.stop_tokens = self._harmony.stop_tokens

    def render_prompt(self, conversation: Conversation) -> list[int]:
        return self._encode_conversation(conversation, add_generation_prompt=True)

    def render_training_spans(self, conversation: Conversation) -> MaskedSpans:
        """Includes in the loss what the model would generate, as `HarmonyFormat` does."""
        tokens = self._encode_conversation(conversation, add_generation_prompt=False)
        *history, reply = conversation.messages
        if reply.reasoning:
            messages = [*history, dataclasses.replace(reply, reasoning="")]
            without_reasoning = conversation.with_messages(messages)
            if tokens == self._encode_conversation(without_reasoning, add_generation_prompt=False):
                raise MoejaxError('the chat template does not render the reply\'s "thinking"')

        mask = self._build_loss_mask(tokens)
        # The first prompt may contain assistant messages that are the template's own.
        first_reply_index = conversation.find_message_indices("assistant")[0]
        prompt = conversation.with_messages(conversation.messages[:first_reply_index])
        prompt_tokens = self._encode_conversation(prompt, add_generation_prompt=True)
        prompt_length = count_common_prefix(prompt_tokens, tokens)
        mask[:prompt_length] = [False] * prompt_length
        runs = itertools.groupby(zip(tokens, mask, strict=True), key=lambda pair: pair[1])
        return [([token for token, _ in run], in_loss) for in_loss, run in runs]

    def build_grammar(self, conversation: Conversation) -> str:
        return self._harmony.build_grammar(conversation, self._get_prefill(conversation))

    def create_parser(self, conversation: Conversation) -> OutputParser:
        return HarmonyParser(self._vocabulary, conversation.tools, self._get_prefill(conversation))

    def _encode_conversation(
        self, conversation: Conversation, *, add_generation_prompt: bool
    ) -> list[int]:
        """Returns the tokens of `conversation`, or raises if the template would omit a call."""
        renderer = self._renderer
        if conversation.reasoning_effort == "none" and "enable_thinking" not in renderer.source:
            raise MoejaxError(REASONING_REQUIRED_ERROR)
        call_count = max((len(message.calls) for message in conversation.messages), default=0)
        if (conversation.tools or call_count) and "tool_calls" not in renderer.source:
            raise MoejaxError("the checkpoint's chat template renders no tools or tool_calls")

        render_text = functools.partial(
            renderer.render_conversation, add_generation_prompt=add_generation_prompt
        )
        try:
            adapted = renderer.adapt_conversation(conversation)
            text = render_text(adapted)
        except MoejaxError:
            adapted = renderer.adapt_conversation(
                _adapt_conversation_to_stock_template(conversation)
            )
            text = render_text(adapted)
        if call_count > 1:
            messages = list(map(_keep_first_call, adapted.messages))
            if text == render_text(adapted.with_messages(messages)):
                raise MoejaxError(
                    f"a message has {call_count} tool_calls, and the checkpoint's chat template "
                    "renders only the first; put each call in a separate message"
                )
        return renderer.escaper.encode_text(text)

    def _get_prefill(self, conversation: Conversation) -> list[int]:
        """Returns what follows the role in the prompt's last message, such as a forced channel."""
        tokens = self._encode_conversation(conversation, add_generation_prompt=True)
        message = self._split_messages(tokens)[-1]
        return message[len(self._assistant_prefix) :] if self._is_assistant_message(message) else []

    def _build_loss_mask(self, tokens: list[int]) -> list[bool]:
        messages = self._split_messages(tokens)
        mask: list[bool] = []
        continues_reply = False  # whether the model generates the next message's role too
        for index, message in enumerate(messages):
            if not self._is_assistant_message(message):
                mask += [False] * len(message)
                continues_reply = False
                continue
            is_terminator = [token in self._terminators for token in message]
            end_index = is_terminator.index(True) if any(is_terminator) else len(message) - 1
            header = self._vocabulary.decode(message).partition(MESSAGE)[0]
            is_call = "to=" in header
            is_answer = not is_call and not re.search("analysis|commentary", header)
            is_last = index == len(messages) - 1
            role_length = len(self._assistant_prefix)
            message_mask = [continues_reply] * role_length + [True] * (len(message) - role_length)
            continues_reply = not is_answer and not is_call
            if not continues_reply:
                # In an earlier answer, <|end|> replaces the <|return|> that the model generated.
                is_replaced = is_answer and message[end_index] not in self.stop_tokens
                stop_index = end_index if is_replaced and not is_last else end_index + 1
                message_mask[stop_index:] = [False] * (len(message) - stop_index)
            mask += message_mask
        return mask

    def _split_messages(self, tokens: list[int]) -> list[list[int]]:
        """Splits `tokens` before each `<|start|>`. The first part is empty if one comes first."""
        starts = [index for index, token in enumerate(tokens) if token == self._start_token]
        return [tokens[start:end] for start, end in itertools.pairwise([0, *starts, len(tokens)])]

    def _is_assistant_message(self, message: list[int]) -> bool:
        return message[: len(self._assistant_prefix)] == self._assistant_prefix
