"""Tokenizes training text, which is a plain document or has a chat template already applied."""

from collections.abc import Sequence

from moejax.errors import MoejaxError
from moejax.text.conversation import validate_unicode
from moejax.text.tokenizer import Tokenizer
from moejax.text.vocabulary import count_common_prefix


class DocumentEncoder:
    """Tokenizes documents, and appends the first of the model's `eos_token_ids` to each."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Sequence[int]) -> None:
        vocabulary = tokenizer.vocabulary
        self._vocabulary = vocabulary
        self._eos_tokens = list(eos_token_ids or tokenizer.eos_token_ids)[:1]
        chat_stop_tokens = tokenizer.chat_format.stop_tokens if tokenizer.chat_format else ()
        self._stop_tokens = {*eos_token_ids, *tokenizer.eos_token_ids, *chat_stop_tokens}
        self._special_tokens = tuple(sorted(vocabulary.special_token_ids, key=len, reverse=True))
        # `encode` may add tokens before a text, after it, or both.
        boundary_tokens = vocabulary.encode("")
        padded_tokens = vocabulary.encode("a")
        self._bos_tokens = padded_tokens[: count_common_prefix(boundary_tokens, padded_tokens)]
        self._suffix_length = len(boundary_tokens) - len(self._bos_tokens)

    def is_rendered(self, text: str) -> bool:
        """Returns whether the special tokens in `text` are markup, or raises if that is ambiguous.

        A rendered conversation starts and ends with special tokens. A document that mentions one
        has it within a sentence.
        """
        text = text.strip()
        if not text.startswith(self._special_tokens) and not text.endswith(self._special_tokens):
            return False
        first = next(filter(text.startswith, self._special_tokens), "")
        last = next(filter(text.endswith, self._special_tokens), "")
        starts_with_markup = bool(first) and not text.removeprefix(first).startswith(" ")
        ends_with_markup = bool(last) and not text.removesuffix(last).endswith(" ")
        if first and last and (starts_with_markup or ends_with_markup):
            return True
        ends_with_stop_token = self._vocabulary.special_token_ids.get(last) in self._stop_tokens
        if starts_with_markup or ends_with_stop_token or (first and last):
            position = f"starts with {first}" if first else f"ends with {last}"
            raise MoejaxError(
                f"the text {position}, which may be a special token or literal text. Add "
                '"split_special_tokens": false to the record to train on special tokens, or true '
                "to train on their characters"
            )
        return False

    def encode_prefix(self, text: str, *, is_rendered: bool) -> list[int]:
        """Returns the tokens of `text` after the tokenizer's BOS token, which is not doubled."""
        if not is_rendered:
            return self._bos_tokens + self._vocabulary.encode_plain_text(validate_unicode(text))
        tokens = self._vocabulary.encode(validate_unicode(text))
        tokens = tokens[len(self._bos_tokens) : len(tokens) - self._suffix_length]
        has_bos_tokens = tokens[: len(self._bos_tokens)] == self._bos_tokens
        return tokens if has_bos_tokens else self._bos_tokens + tokens

    def encode_document(self, text: str, *, is_rendered: bool) -> list[int]:
        """Returns the tokens of `text` and an EOS token, unless it is rendered and has one."""
        tokens = self.encode_prefix(text, is_rendered=is_rendered)
        last = next(filter(text.rstrip().endswith, self._special_tokens), "") if is_rendered else ""
        has_stop_token = self._vocabulary.special_token_ids.get(last) in self._stop_tokens
        return tokens if has_stop_token else tokens + self._eos_tokens
