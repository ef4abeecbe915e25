"""Constrains a reply to a grammar, one token at a time."""

import functools
from collections.abc import Sequence

import llguidance
import numpy as np
from jaxtyping import UInt8

from moejax.errors import MoejaxError
from moejax.text.grammar.validation import build_schema_error, validate_grammar
from moejax.text.vocabulary import Vocabulary
from moejax.utils.math import ceil_div

_SPECIAL_TOKEN_PREFIX = b"\xff"  # marks a token as special for llguidance


class Constraint:
    """The state of one sequence in a grammar. After a complete match it allows only stop tokens."""

    def __init__(self, matcher: llguidance.LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._is_shared = False

    @classmethod
    def from_grammar(
        cls, grammar: str, vocabulary: Vocabulary, vocab_size: int, stop_tokens: frozenset[int]
    ) -> Constraint:
        """Compiles a grammar.

        Args:
            grammar: The grammar, in llguidance's Lark.
            vocabulary: The tokenizer's vocabulary.
            vocab_size: The size of the model's vocabulary, which may be padded.
            stop_tokens: The ids that may follow a complete match.
        """
        # Schemas that each compile within the limits may still exceed them together.
        validate_grammar(grammar, "the JSON schema")
        stop_tokens = frozenset(token for token in stop_tokens if token < vocab_size)
        tokenizer = _build_llguidance_tokenizer(vocabulary, vocab_size, stop_tokens)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        constraint = cls(matcher, vocab_size)
        constraint.compute_bitmasks(())
        constraint._raise_if_failed("the JSON schema cannot be used")
        return constraint

    def copy(self) -> Constraint:
        """Returns a copy-on-write copy, so that a queued sequence holds no matcher of its own."""
        duplicate = Constraint(self._matcher, self._vocab_size)
        duplicate._is_shared = True
        self._is_shared = True
        return duplicate

    def count_allowed_tokens(self, tokens: Sequence[int]) -> int:
        """Returns the length of the longest prefix of `tokens` that the grammar allows next."""
        return self._matcher.validate_tokens(list(tokens))

    def compute_bitmasks(
        self, draft_tokens: Sequence[int]
    ) -> UInt8[np.ndarray, "num_draft_tokens+1 mask_bytes"]:
        """Returns the allowed tokens, one bit each, now and after each of `draft_tokens`."""
        bitmasks = [self._matcher.compute_bitmask()]
        matcher = self._matcher.deep_copy() if draft_tokens else self._matcher
        for token in draft_tokens:
            matcher.consume_token(token)
            bitmasks.append(matcher.compute_bitmask())
        mask_bytes = ceil_div(self._vocab_size, 8)
        return np.stack([np.frombuffer(bitmask, np.uint8)[:mask_bytes] for bitmask in bitmasks])

    def accept_token(self, token: int) -> None:
        """Advances the state by `token`."""
        if self._is_shared:
            self._matcher = self._matcher.deep_copy()
            self._is_shared = False
        self._matcher.consume_token(token)
        self._raise_if_failed("the JSON schema could not be enforced")

    def _raise_if_failed(self, summary: str) -> None:
        if self._matcher.is_error():
            raise build_schema_error(summary, self._matcher.get_error())


@functools.lru_cache(maxsize=4)
def _build_llguidance_tokenizer(
    vocabulary: Vocabulary, vocab_size: int, stop_tokens: frozenset[int]
) -> llguidance.LLTokenizer:
    if not stop_tokens:
        raise MoejaxError(
            "json_schema needs a stop token, and the model has none; pass one in stop_tokens"
        )
    token_bytes = list(vocabulary.token_bytes)
    token_bytes += [b""] * (vocab_size - len(token_bytes))
    for token in {*vocabulary.special_token_ids.values(), *stop_tokens}:
        token_bytes[token] = _SPECIAL_TOKEN_PREFIX + token_bytes[token]
    adapter = _VocabularyAdapter(token_bytes, vocabulary, min(stop_tokens))
    wrapper = llguidance.TokenizerWrapper(adapter)
    return llguidance.LLTokenizer(wrapper, eos_token=sorted(stop_tokens))


class _VocabularyAdapter:
    """The interface that `llguidance.TokenizerWrapper` expects."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], vocabulary: Vocabulary, eos_token_id: int) -> None:
        self.tokens = tokens
        self.eos_token_id = eos_token_id
        self._vocabulary = vocabulary

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.encode_plain_text(text.decode())
