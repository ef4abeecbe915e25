"""Converts between text and token ids, for a whole text or one token at a time."""

import collections
import functools
import threading
from collections.abc import Sequence
from typing import Protocol

import llguidance
import tokenizers

from moejax.errors import MoejaxError
from moejax.files.io import decode_text

_REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # what an incomplete character decodes to
_DETOKENIZER_WINDOW = 8  # in tokens; a character has at most 4 bytes


class Vocabulary(Protocol):
    """The mapping between text and token ids."""

    special_token_ids: dict[str, int]  # by the token's text

    def __hash__(self) -> int: ...

    @property
    def token_bytes(self) -> list[bytes]:
        """The bytes of each token, which may be part of a character."""

    def encode(self, text: str) -> list[int]:
        """Encodes a raw prompt: special tokens are recognized, and any BOS token is added."""

    def encode_plain_text(self, text: str) -> list[int]:
        """Encodes `text` without recognizing or adding special tokens."""

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text of `tokens`, including special tokens."""


class JsonVocabulary:
    """A Hugging Face `tokenizer.json`, with the `added_tokens` of its `tokenizer_config.json`."""

    def __init__(
        self, content: bytes, path: str, added_tokens: Sequence[tokenizers.AddedToken] = ()
    ) -> None:
        text = decode_text(content, path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises no narrower type
            raise MoejaxError(f"{path} is not a valid tokenizer: {error}") from error
        self._tokenizer.add_tokens(list(added_tokens))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._lock = threading.Lock()
        self.special_token_ids = {
            token.content: token_id
            for token_id, token in self._tokenizer.get_added_tokens_decoder().items()
            if token.special
        }

    def encode(self, text: str) -> list[int]:
        return self._encode_text(text, is_plain=False)

    def encode_plain_text(self, text: str) -> list[int]:
        return self._encode_text(text, is_plain=True)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        try:
            tokenizer = llguidance.LLTokenizer(self._tokenizer.to_str(), eos_token=0, slices=[])
        except ValueError as error:
            raise MoejaxError(
                f"cannot determine the bytes of the tokenizer's tokens: {error}"
            ) from error
        return [tokenizer.decode_bytes([token]) for token in range(tokenizer.vocab_size)]

    def _encode_text(self, text: str, *, is_plain: bool) -> list[int]:
        with self._lock:  # `encode_special_tokens` is state that all threads share
            self._tokenizer.encode_special_tokens = is_plain
            # Unlike `encode`, this releases the GIL.
            [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=not is_plain)
            return encoding.ids


class Detokenizer:
    """Decodes tokens incrementally, to the same text as one `decode` call on all of them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._decode = vocabulary.decode
        self._recent_tokens: collections.deque[int] = collections.deque(maxlen=_DETOKENIZER_WINDOW)

    def add_token(self, token: int) -> str:
        """Returns the text that `token` completes. An incomplete character is buffered."""
        previous_text = self._decode(list(self._recent_tokens)).removesuffix(_REPLACEMENT_CHARACTER)
        text = self._decode([*self._recent_tokens, token]).removesuffix(_REPLACEMENT_CHARACTER)
        self._recent_tokens.append(token)
        return text[len(previous_text) :]

    def flush(self) -> str:
        """Resets the state, and returns U+FFFD if an incomplete character was buffered."""
        is_incomplete = self._decode(list(self._recent_tokens)).endswith(_REPLACEMENT_CHARACTER)
        self._recent_tokens.clear()
        return _REPLACEMENT_CHARACTER if is_incomplete else ""


def count_common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns the number of leading tokens that `first` and `second` share."""
    pairs = enumerate(zip(first, second, strict=False))
    mismatches = (index for index, (left, right) in pairs if left != right)
    return next(mismatches, min(len(first), len(second)))
