"""The chat format of a checkpoint's Jinja template."""

import dataclasses
import re
from collections.abc import Mapping

from moejax.errors import MoejaxError
from moejax.text.chat import MaskedSpans, OutputParser
from moejax.text.conversation import Conversation
from moejax.text.templates.grammar import GrammarBuilder
from moejax.text.templates.parser import ReasoningParser, ToolCallParser, detect_reasoning_format
from moejax.text.templates.renderer import TemplateRenderer
from moejax.text.templates.transcript import TranscriptParser
from moejax.text.tool_calls.formats import CALL_OPENERS, FUNCTION_OPENER, CallFormat
from moejax.text.vocabulary import Vocabulary


class TemplateFormat:
    """Renders prompts with the Jinja template `source`, and parses replies by its delimiters."""

    def __init__(
        self, source: str, vocabulary: Vocabulary, special_tokens_map: Mapping[str, str]
    ) -> None:
        self._source = source
        self._vocabulary = vocabulary
        self._renderer = TemplateRenderer(source, vocabulary, special_tokens_map)
        self._reasoning_format = detect_reasoning_format(source)
        self._eos_token = special_tokens_map.get("eos_token", "")
        eos_token_id = vocabulary.special_token_ids.get(self._eos_token)
        self.stop_tokens = frozenset(() if eos_token_id is None else [eos_token_id])

    def render_prompt(self, conversation: Conversation) -> list[int]:
        self._resolve_call_format(conversation)
        conversation, prefill = self._split_prefill(conversation)
        prompt = self._render_prompt_text(self._renderer.adapt_conversation(conversation))
        escaper = self._renderer.escaper
        return escaper.encode_text(prompt + escaper.escape_value(prefill, escape_tags=False))

    def render_training_spans(self, conversation: Conversation) -> MaskedSpans:
        """Includes each reply in the loss, from the end of its generation prompt to its own end."""
        has_reasoning = any(message.reasoning for message in conversation.messages)
        if has_reasoning and not re.search(r"""reasoning_content|[.'"]thinking""", self._source):
            raise MoejaxError('the chat template does not render "thinking"')
        self._resolve_call_format(conversation)
        renderer = self._renderer
        conversation = renderer.adapt_conversation(conversation)
        variables = renderer.build_variables(conversation)
        full_text = renderer.render_variables(variables, add_generation_prompt=False)
        spans = []
        span_start = 0
        for index in conversation.find_message_indices("assistant"):
            prompt = renderer.render_variables(variables, index, add_generation_prompt=True)
            prompt_and_reply = renderer.render_variables(
                variables, index + 1, add_generation_prompt=False
            ).rstrip()
            # These templates render the last reply's reasoning differently from earlier ones.
            if self._reasoning_format:
                if not full_text.startswith(prompt):
                    prompt = prompt.rstrip().removesuffix(self._reasoning_format.opener)
                if self._eos_token and not full_text.startswith(prompt_and_reply):
                    reply, eos_token, _ = full_text[len(prompt) :].partition(self._eos_token)
                    prompt_and_reply = prompt + reply + eos_token
            if not (full_text.startswith(prompt_and_reply) and prompt_and_reply.startswith(prompt)):
                raise MoejaxError(
                    "the chat template rewrites earlier turns, so the tokens of the assistant's "
                    "replies cannot be located"
                )
            spans.append((full_text[span_start : len(prompt)], False))
            spans.append((prompt_and_reply[len(prompt) :], True))
            span_start = len(prompt_and_reply)
        return [(renderer.escaper.encode_text(text), in_loss) for text, in_loss in spans]

    def build_grammar(self, conversation: Conversation) -> str:
        call_format = self._resolve_call_format(conversation)
        builder = GrammarBuilder(self._vocabulary, conversation, self._reasoning_format)
        if self._reasoning_format is None:
            return builder.build_grammar(call_format, "answer")
        prompt = self._render_prompt_text(conversation)
        return builder.build_grammar(call_format, self._reasoning_format.get_initial_state(prompt))

    def create_parser(self, conversation: Conversation) -> OutputParser:
        if self._renderer.is_transcription and not conversation.tools:
            _, prefill = self._split_prefill(conversation)
            return TranscriptParser(self._vocabulary, prefill)
        openers = list(CALL_OPENERS) if conversation.tools else []
        # Only the grammar of tagged calls constrains what follows a bare function tag.
        if openers and (FUNCTION_OPENER in self._source or not conversation.is_constrained):
            openers.append(FUNCTION_OPENER)
        parser = ToolCallParser(self._vocabulary, conversation, openers)
        if self._reasoning_format is None:
            return parser
        prompt = self._render_prompt_text(conversation)
        return ReasoningParser(self._vocabulary, parser, self._reasoning_format, prompt)

    def _resolve_call_format(self, conversation: Conversation) -> CallFormat | None:
        """Returns None if no tools are offered. Raises if the template supports no tool calls."""
        return self._renderer.require_call_format() if conversation.tools else None

    def _split_prefill(self, conversation: Conversation) -> tuple[Conversation, str]:
        """Separates the final assistant message that starts a transcript, to force a language."""
        messages = conversation.messages
        if self._renderer.is_transcription and len(messages) > 1:
            *history, last_message = messages
            if last_message.role == "assistant":
                return conversation.with_messages(history), last_message.content
        return conversation, ""

    def _render_prompt_text(self, conversation: Conversation) -> str:
        """Returns the escaped prompt. A constrained reply skips reasoning unless requested."""
        reasoning_format = self._reasoning_format
        skips_reasoning = conversation.reasoning_effort == "none" or (
            conversation.is_constrained and not conversation.requests_reasoning
        )
        if reasoning_format is None or not skips_reasoning:
            return self._renderer.render_conversation(conversation)
        conversation = dataclasses.replace(conversation, reasoning_effort="none")
        prompt = self._renderer.render_conversation(conversation)
        # Some templates ignore `enable_thinking`: they open the reasoning, or their model does.
        if reasoning_format.opener not in self._source:
            prompt += reasoning_format.opener
        if reasoning_format.get_initial_state(prompt) == "reasoning":
            prompt += reasoning_format.closer
        if conversation.schema is not None and not conversation.tools:
            prompt += reasoning_format.answer_opener
        return prompt
