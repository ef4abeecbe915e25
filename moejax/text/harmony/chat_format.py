"""Renders conversations in the harmony format, and builds the grammar of a reply."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from moejax.errors import MoejaxError
from moejax.text.chat import MaskedSpans, OutputParser
from moejax.text.conversation import INSTRUCTION_ROLES, Conversation, Message
from moejax.text.grammar.rules import (
    ANY_TEXT,
    build_arguments_rule,
    build_json_rule,
    build_literal,
    format_grammar,
    remove_grammar_options,
)
from moejax.text.harmony.parser import HarmonyParser
from moejax.text.harmony.tokens import (
    CALL,
    CHANNEL,
    CONSTRAIN,
    END,
    FUNCTION_PREFIX,
    MESSAGE,
    RETURN,
    SPECIAL_TOKEN_PATTERN,
    START,
)
from moejax.text.harmony.typescript import format_namespace
from moejax.text.vocabulary import Vocabulary

REASONING_REQUIRED_ERROR = (
    "gpt-oss always reasons: reasoning_effort must be low, medium or high, not 'none'"
)

_SYSTEM_PROMPT = """\
You are ChatGPT, a large language model trained by OpenAI.
Knowledge cutoff: 2024-06
Current date: {date}

Reasoning: {effort}

# Valid channels: analysis, commentary, final. Channel must be included for every message."""
_TOOL_INSTRUCTION = "\nCalls to these tools must go to the commentary channel: 'functions'."
_ANALYSIS_HEADER = f"{CHANNEL}analysis{MESSAGE}"
_FINAL_HEADER = f"{CHANNEL}final{MESSAGE}"
# gpt-oss starts a call in each of these ways. Masking one would steer it into answering instead.
_CALL_HEADERS = (
    f"{CHANNEL}commentary to={FUNCTION_PREFIX}{{name}} {CONSTRAIN}json{MESSAGE}",
    f"{CHANNEL}analysis to={FUNCTION_PREFIX}{{name}} {CONSTRAIN}json{MESSAGE}",
    f" to={FUNCTION_PREFIX}{{name}}{CHANNEL}commentary {CONSTRAIN}json{MESSAGE}",
)


class _HarmonyMessage(NamedTuple):
    """One message of the format. An assistant's `Message` may correspond to several."""

    author: str
    text: str
    channel: str = ""
    recipient: str = ""

    @property
    def is_call(self) -> bool:
        return self.recipient.startswith(FUNCTION_PREFIX)


class HarmonyFormat:
    """The harmony format over any vocabulary, so that a checkpoint's tokenizer works offline."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._special_token_ids = vocabulary.special_token_ids
        # <|end|> only closes one message of a reply.
        self.stop_tokens = frozenset(self._special_token_ids[token] for token in (RETURN, CALL))

    def render_prompt(self, conversation: Conversation) -> list[int]:
        tokens = []
        for message in _convert_conversation(conversation, conversation.messages):
            tokens += self._encode_author(message.author)
            tokens += self._encode_body(message)
            tokens += self._encode_special_token(CALL if message.is_call else END)
        return tokens + self._encode_author("assistant")

    def render_training_spans(self, conversation: Conversation) -> MaskedSpans:
        """Returns the tokens of a training conversation, with the assistant's in the loss.

        The model ends an answer with `<|return|>`, which becomes `<|end|>` in a later prompt. So
        only the last answer's terminator is in the loss. As at inference, only that answer keeps
        its reasoning.
        """
        messages = _convert_conversation(conversation, conversation.messages[:-1])
        spans = []
        continues_reply = False  # whether the model generates the next message's author too
        for message in messages:
            is_assistant = message.author == "assistant"
            is_answer = message.channel == "final"
            is_last_answer = is_answer and message is messages[-1]
            terminator = CALL if message.is_call else END
            if is_last_answer:
                terminator = RETURN
            is_terminator_in_loss = is_last_answer or (is_assistant and not is_answer)
            spans.append((self._encode_author(message.author), continues_reply))
            spans.append((self._encode_body(message), is_assistant))
            spans.append((self._encode_special_token(terminator), is_terminator_in_loss))
            continues_reply = is_assistant and not is_answer and not message.is_call
        return spans

    def build_grammar(self, conversation: Conversation, prefill: Sequence[int] = ()) -> str:
        """Allows unconstrained reasoning, and then either one tool call or the answer.

        `prefill` has the tokens of the reply's first message that are already in the prompt.
        """
        rules = {"reasoning": ANY_TEXT}
        replies = {}  # the rule for the content after each header
        for index, tool in enumerate(conversation.required_tools or conversation.tools):
            rules[f"call_{index}"] = build_arguments_rule(tool)
            for header in _CALL_HEADERS:
                replies[header.format(name=tool["name"])] = f"call_{index}"
        if not conversation.required_tools:
            schema = conversation.schema
            rules["answer"] = ANY_TEXT if schema is None else build_json_rule(schema)
            replies[_FINAL_HEADER] = "answer"
        rules["reply"] = " | ".join(self._build_choices(replies, ""))
        rules["analysis"] = f"reasoning {self._build_literals(f'{END}{START}assistant')} reply"

        prefix = self._vocabulary.decode(prefill)
        if prefix.startswith(_ANALYSIS_HEADER):
            prefix = _ANALYSIS_HEADER
        elif prefix.startswith(_FINAL_HEADER) and conversation.schema is None:
            prefix = _FINAL_HEADER
        choices = self._build_choices({_ANALYSIS_HEADER: "analysis", **replies}, prefix)
        if not choices:
            raise MoejaxError(
                f"the chat template starts the reply with {prefix!r:.100}, after which "
                "tool_choice or json_schema cannot be satisfied"
            )
        rules["start"] = " | ".join(choices)
        return format_grammar(rules)

    def create_parser(self, conversation: Conversation) -> OutputParser:
        return HarmonyParser(self._vocabulary, conversation.tools)

    def _build_choices(self, messages: Mapping[str, str], prefix: str) -> list[str]:
        """Returns the rules that continue `prefix`. `messages` maps headers to content rules."""
        return [
            f"{self._build_literals(header.removeprefix(prefix))} {content}"
            for header, content in messages.items()
            if header.startswith(prefix)
        ]

    def _build_literals(self, text: str) -> str:
        """Returns the grammar's literals for `text`, which may contain special tokens."""
        literals: list[str] = []
        for piece in filter(None, re.split(f"({SPECIAL_TOKEN_PATTERN})", text)):
            if re.fullmatch(SPECIAL_TOKEN_PATTERN, piece):
                literals += map(build_literal, self._encode_special_token(piece))
            else:
                literals.append(build_literal(piece))
        return " ".join(literals)

    def _encode_author(self, author: str) -> list[int]:
        """Returns `<|start|>` and `author`, whose role and `:name` are encoded separately."""
        tokens = self._encode_special_token(START)
        for piece in re.split("(?=:)", author):
            tokens += self._vocabulary.encode_plain_text(piece)
        return tokens

    def _encode_body(self, message: _HarmonyMessage) -> list[int]:
        """Returns the tokens between the author and the terminator of `message`."""
        encode_text = self._vocabulary.encode_plain_text
        header = encode_text(f" to={message.recipient}") if message.recipient else []
        if message.channel:
            header += self._encode_special_token(CHANNEL) + encode_text(message.channel)
        if message.is_call:
            header += encode_text(" ") + self._encode_special_token(CONSTRAIN) + encode_text("json")
        return header + self._encode_special_token(MESSAGE) + encode_text(message.text)

    def _encode_special_token(self, token: str) -> list[int]:
        """Returns the id of `token`, or an empty list: a vocabulary may lack `<|constrain|>`."""
        return [self._special_token_ids[token]] if token in self._special_token_ids else []


def _convert_conversation(
    conversation: Conversation, history: Sequence[Message]
) -> list[_HarmonyMessage]:
    """Returns the system message, the developer message if any, and the converted messages.

    Reasoning is dropped up to the last answer in `history`, which is a prefix of the
    conversation's messages, and is kept across the tool calls after it.
    """
    if conversation.reasoning_effort == "none":
        raise MoejaxError(REASONING_REQUIRED_ERROR)
    answer_indices = (
        index
        for index, message in enumerate(history)
        if message.role == "assistant" and not message.calls
    )
    last_answer_index = max(answer_indices, default=-1)
    messages: list[_HarmonyMessage] = []
    for index, message in enumerate(conversation.messages):
        messages += _convert_message(message, keep_reasoning=index > last_answer_index)

    system_prompt = _SYSTEM_PROMPT.format(
        date=f"{conversation.now:%Y-%m-%d}", effort=conversation.reasoning_effort
    )
    sections = []  # of the first developer message
    if messages and messages[0].author == "developer":
        sections.append(messages.pop(0).text)
    if conversation.tools:
        system_prompt += _TOOL_INSTRUCTION
        sections.append(f"# Tools\n\n## functions\n\n{format_namespace(conversation.tools)}")
    if conversation.schema is not None:
        schema = remove_grammar_options(conversation.schema)
        schema_json = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
        sections.append(f"# Response Formats\n\n## response\n\n{schema_json}")
    if sections:
        messages.insert(0, _HarmonyMessage("developer", "\n\n".join(sections)))
    return [_HarmonyMessage("system", system_prompt), *messages]


def _convert_message(message: Message, *, keep_reasoning: bool) -> Iterator[_HarmonyMessage]:
    if message.role in INSTRUCTION_ROLES:  # harmony's system message has a fixed text
        yield _HarmonyMessage("developer", f"# Instructions\n\n{message.content}")
    elif message.role == "user":
        yield _HarmonyMessage(f"user:{message.name}" if message.name else "user", message.content)
    elif message.role == "tool":
        author = f"{FUNCTION_PREFIX}{message.name}"
        yield _HarmonyMessage(author, message.content, "commentary", "assistant")
    else:
        if keep_reasoning and message.reasoning:
            yield _HarmonyMessage("assistant", message.reasoning, "analysis")
        if message.content or not message.calls:
            channel = "commentary" if message.calls else "final"
            yield _HarmonyMessage("assistant", message.content, channel)
        for call in message.calls:
            recipient = FUNCTION_PREFIX + call.name
            yield _HarmonyMessage("assistant", call.arguments, "commentary", recipient)
