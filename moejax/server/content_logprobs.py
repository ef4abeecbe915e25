"""Selects the log-probabilities of the tokens that make up a chat reply's `content`."""

from collections.abc import Collection
from typing import NamedTuple

from moejax.generation.outputs import Logprob, Piece
from moejax.text.vocabulary import Detokenizer, Vocabulary


class _Token(NamedTuple):
    text: str  # the part that has not been matched to content
    logprobs: list[Logprob]  # several if they form one character; empty once they are selected


class ContentAligner:
    """Matches the text of one choice's pieces to the tokens that produced it.

    A parser delays text and removes delimiters, reasoning and calls, so a piece's text may come
    from any token since the previous text.
    """

    def __init__(self, vocabulary: Vocabulary, special_tokens: Collection[int]) -> None:
        self._detokenizer = Detokenizer(vocabulary)
        self._special_tokens = special_tokens
        self._tokens: list[_Token] = []
        self._incomplete: list[Logprob] = []  # tokens that end inside a character
        self._is_in_content = False

    def select_logprobs(self, piece: Piece) -> list[Logprob]:
        """Returns the log-probabilities of the tokens whose text starts in `piece.text`."""
        is_special = piece.token in self._special_tokens
        if piece.logprob and not is_special:
            self._incomplete.append(piece.logprob)
            self._add_text(self._detokenizer.add_token(piece.logprob.token))
        if piece.finish_reason or is_special:
            self._add_text(self._detokenizer.flush())
        logprobs = self._match_text(piece.text) if piece.text else []
        if is_special or piece.reasoning:
            self._is_in_content = False
        return logprobs

    def _add_text(self, text: str) -> None:
        if text:
            self._tokens.append(_Token(text, self._incomplete))
            self._incomplete = []

    def _match_text(self, text: str) -> list[Logprob]:
        unmatched = "".join(token.text for token in self._tokens)
        continues_content = self._is_in_content and unmatched.startswith(text)
        self._is_in_content = True
        start = 0 if continues_content else unmatched.rfind(text)
        if start < 0:
            return self._match_fragments(text)
        end = start + len(text)
        logprobs = []
        remaining = []
        offset = 0
        for token in self._tokens:
            token_end = offset + len(token.text)
            if offset >= end:
                remaining.append(token)
            elif token_end > start:
                logprobs += token.logprobs
                if token_end > end:
                    remaining.append(_Token(token.text[end - offset :], []))
            offset = token_end
        self._tokens = remaining
        return logprobs

    def _match_fragments(self, text: str) -> list[Logprob]:
        """Matches text that was joined from around calls, or that has a separator before it."""
        logprobs: list[Logprob] = []
        end = len(text)
        for token in reversed(self._tokens):
            if text.endswith(token.text, 0, end):
                logprobs += reversed(token.logprobs)
                end -= len(token.text)
        self._tokens = []
        return logprobs[::-1]
