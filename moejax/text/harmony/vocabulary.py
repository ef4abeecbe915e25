"""The `o200k_harmony` vocabulary, for gpt-oss checkpoints that were saved without a tokenizer."""

import functools
import itertools
import re
from collections.abc import Sequence

lazy import openai_harmony  # slow to import

from moejax.errors import MoejaxError
from moejax.text.harmony.tokens import SPECIAL_TOKEN_PATTERN

HARMONY_VOCAB_SIZE = 201088

# The library takes quadratic time on a long run of letters, and crashes on a long run of spaces.
_MAX_RUN_LENGTH = 8192
# Matches a run of letters, or of whitespace and punctuation.
_RUN = re.compile(rf"[^\W\d_]{{1,{_MAX_RUN_LENGTH}}}|[\W_]{{1,{_MAX_RUN_LENGTH}}}")


class HarmonyVocabulary:
    """The vocabulary of the openai-harmony library, which downloads it on first use."""

    def __init__(self) -> None:
        try:
            self._encoding = openai_harmony.load_harmony_encoding("HarmonyGptOss")
        except openai_harmony.HarmonyError as error:
            raise MoejaxError(
                f"the checkpoint has no tokenizer, and gpt-oss's could not be loaded ({error}); "
                "pass tokenizer= (--tokenizer), or set TIKTOKEN_ENCODINGS_BASE to a directory "
                "that contains o200k_base.tiktoken"
            ) from error
        self.special_token_ids = {
            token: self.encode(token)[0] for token in self._encoding.special_tokens_set
        }

    def encode(self, text: str) -> list[int]:
        return self._encode_text_in_chunks(text, set(re.findall(SPECIAL_TOKEN_PATTERN, text)))

    def encode_plain_text(self, text: str) -> list[int]:
        return self._encode_text_in_chunks(text, set())

    def decode(self, tokens: Sequence[int]) -> str:
        return self._encoding.decode(tokens)

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        return [
            self._encoding.decode([token], "surrogateescape").encode(errors="surrogateescape")
            for token in range(HARMONY_VOCAB_SIZE)
        ]

    def _encode_text_in_chunks(self, text: str, special_tokens: set[str]) -> list[int]:
        """Encodes `text` in chunks, none of which has a run longer than `_MAX_RUN_LENGTH`."""
        runs = _RUN.finditer(text) if len(text) > _MAX_RUN_LENGTH else ()
        split_indices = [run.end() for run in runs if len(run[0]) == _MAX_RUN_LENGTH]
        tokens = []
        for start, end in itertools.pairwise([0, *split_indices, len(text)]):
            tokens += self._encoding.encode(
                text[start:end], allowed_special=special_tokens, disallowed_special=()
            )
        return tokens
