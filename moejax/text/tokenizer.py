"""The tokenizer of a checkpoint: its vocabulary and its chat format."""

import dataclasses
import datetime
from collections.abc import Iterable, Mapping
from typing import Any, SupportsInt

from moejax.errors import MoejaxError
from moejax.files.paths import Source
from moejax.text import routing
from moejax.text.chat import ChatFormat, MaskedSpans
from moejax.text.conversation import Conversation, Messages, validate_unicode
from moejax.text.conversion import MERGES_TXT, VOCAB_JSON, convert_qwen_tokenizer
from moejax.text.harmony.chat_format import HarmonyFormat
from moejax.text.harmony.template import build_harmony_format
from moejax.text.harmony.tokens import REQUIRED_SPECIAL_TOKENS
from moejax.text.harmony.vocabulary import HARMONY_VOCAB_SIZE, HarmonyVocabulary
from moejax.text.templates.chat_format import TemplateFormat
from moejax.text.tokenizer_config import CONFIG_FILES, TokenizerConfig
from moejax.text.vocabulary import JsonVocabulary, Vocabulary

TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_FILES = (TOKENIZER_JSON, *CONFIG_FILES)
BPE_FILES = (VOCAB_JSON, MERGES_TXT)  # Qwen's checkpoints may have these and no tokenizer.json


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Converts text and conversations to token ids, and token ids to text.

    An engine loads one from its checkpoint and exposes it as `engine.tokenizer`. It is immutable
    and can be shared between threads.

    Attributes:
        vocabulary: The mapping between text and token ids. Its `special_token_ids` maps the text
            of each special token to its id, and its `token_bytes` lists the bytes of each token.
        chat_format: Renders conversations and parses replies, or None if the tokenizer has no chat
            template.
        special_tokens_map: The text of named tokens, such as `{"eos_token": "</s>"}`. A chat
            template receives these as variables.
    """

    vocabulary: Vocabulary
    chat_format: ChatFormat | None
    special_tokens_map: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The id of `eos_token`, or an empty tuple. It applies if the model's config has none."""
        eos_token = self.special_tokens_map.get("eos_token", "")
        token_id = self.vocabulary.special_token_ids.get(eos_token)
        return () if token_id is None else (token_id,)

    def encode(self, prompt: str | Messages | Conversation) -> list[int]:
        """Converts text or a conversation to token ids.

        Args:
            prompt: A string, or a list of messages in the format of OpenAI's API. In a string,
                the text of a special token becomes that token, and the tokenizer adds its BOS
                token if it has one. Messages are rendered in the chat format, followed by the
                start of the assistant's reply, and special tokens in their content remain text.

        Returns:
            The token ids.

        Raises:
            MoejaxError: If the text is not valid Unicode, a message is invalid, or the tokenizer
                has no chat template that can render the messages.
        """
        if isinstance(prompt, str):
            return self.vocabulary.encode(validate_unicode(prompt))
        if not isinstance(prompt, Conversation):
            prompt = Conversation.from_messages(prompt)
        return self.require_chat_format().render_prompt(prompt)

    def decode(self, tokens: Iterable[SupportsInt]) -> str:
        """Converts token ids to text.

        Args:
            tokens: The token ids, such as a list or a one-dimensional array.

        Returns:
            The text, including special tokens. Bytes that are not valid UTF-8 become U+FFFD.
        """
        return self.vocabulary.decode([int(token) for token in tokens])

    def render_training_spans(
        self,
        messages: Messages,
        date: datetime.date,
        tools: Any = None,
        reasoning_effort: str | None = None,
    ) -> MaskedSpans:
        """Tokenizes a conversation for training, up to the end of the last assistant message.

        Args:
            messages: The messages, in the format of OpenAI's API.
            date: The date that the chat format shows as the current one.
            tools: The definitions of the tools that the conversation offers.
            reasoning_effort: `"none"`, `"low"`, `"medium"` or `"high"`. None is the default effort.

        Returns:
            Consecutive spans as `(token_ids, in_loss)`, where `in_loss` is True for the tokens that
            the assistant generates.

        Raises:
            MoejaxError: If the tokenizer has no chat template, a message is invalid or contains an
                image or audio, or no assistant message follows another message.
        """
        if self.chat_format is None:
            raise MoejaxError(
                'the tokenizer has no chat template, so it accepts only "text" and not "messages"'
            )
        conversation = Conversation.from_messages(
            messages, tools=tools, reasoning_effort=reasoning_effort, now=date
        )
        if conversation.attachments:
            raise MoejaxError("training takes only text, but a message contains an image or audio")
        reply_indices = conversation.find_message_indices("assistant")
        if not reply_indices or reply_indices[0] == 0:
            raise MoejaxError(
                "a conversation needs a message followed by an assistant message to train on"
            )
        training_messages = conversation.messages[: reply_indices[-1] + 1]
        return self.chat_format.render_training_spans(conversation.with_messages(training_messages))

    def require_chat_format(self) -> ChatFormat:
        """Returns `chat_format`, for callers that cannot proceed without one.

        Returns:
            The chat format.

        Raises:
            MoejaxError: If the tokenizer has no chat template.
        """
        if self.chat_format is None:
            raise MoejaxError(
                "the tokenizer has no chat template; pass the prompt as a string (--raw)"
            )
        return self.chat_format

    def with_family_template(self, source: str) -> Tokenizer:
        """Applies the chat template of a model family, unless the checkpoint's is customized.

        Args:
            source: The Jinja source of the family's template.

        Returns:
            A copy of this tokenizer with the selected chat format.
        """
        chat_format: ChatFormat = TemplateFormat(source, self.vocabulary, self.special_tokens_map)
        if self.chat_format is not None:
            chat_format = routing.select_format(self.chat_format, chat_format)
        return dataclasses.replace(self, chat_format=chat_format)


def read_tokenizer_files(files: Mapping[str, bytes], source: Source) -> Tokenizer:
    """Builds a tokenizer from the contents of its files.

    Args:
        files: The contents of `tokenizer.json` and any other `TOKENIZER_FILES`, by name.
        source: The location of the files, for error messages.
    """
    config = TokenizerConfig(files, source)
    added_tokens = list(config.added_tokens.values())
    path = f"{TOKENIZER_JSON} of {source}"
    return _build_tokenizer(JsonVocabulary(files[TOKENIZER_JSON], path, added_tokens), config)


def add_tokenizer_json(files: Mapping[str, bytes], source: Source) -> dict[str, bytes]:
    """Returns `files`, with a `tokenizer.json` added if they include Qwen's `BPE_FILES`."""
    config = TokenizerConfig(files, source)
    is_qwen = config.fields.get("tokenizer_class") == "Qwen2Tokenizer"
    if not is_qwen or not all(name in files for name in BPE_FILES):
        return dict(files)
    return {**files, TOKENIZER_JSON: convert_qwen_tokenizer(files, config, source)}


def build_checkpoint_tokenizer(
    files: Mapping[str, bytes], source: Source, text_format: str | None, vocab_size: int
) -> Tokenizer:
    """Returns the tokenizer in `files`, or else the default of the family's `text_format`."""
    if TOKENIZER_JSON in files:
        return read_tokenizer_files(files, source)
    if text_format == "harmony" and vocab_size >= HARMONY_VOCAB_SIZE:
        return _build_tokenizer(HarmonyVocabulary(), TokenizerConfig(files, source))
    raise MoejaxError(
        f"{source} has no {TOKENIZER_JSON}, and its family has no tokenizer of {vocab_size} "
        "tokens; pass one with tokenizer= (--tokenizer)"
    )


def _build_tokenizer(vocabulary: Vocabulary, config: TokenizerConfig) -> Tokenizer:
    special_tokens_map = config.special_tokens_map
    is_harmony = all(token in vocabulary.special_token_ids for token in REQUIRED_SPECIAL_TOKENS)
    build_format = build_harmony_format if is_harmony else TemplateFormat
    formats = {
        name: build_format(template, vocabulary, special_tokens_map)
        for name, template in config.chat_templates.items()
    }
    chat_format = formats.get("default", HarmonyFormat(vocabulary) if is_harmony else None)
    if "tool_use" in formats:
        chat_format = routing.build_tool_routed_format(chat_format, formats["tool_use"])
    return Tokenizer(vocabulary, chat_format, special_tokens_map)
