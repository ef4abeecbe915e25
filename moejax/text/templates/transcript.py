"""Separates the detected language from the transcript in a reply of Qwen3-ASR."""

import re

from moejax.text.chat import DeltaMessage, OutputParser
from moejax.text.vocabulary import Vocabulary

AUDIO_PLACEHOLDER = "<|audio_pad|>"  # identifies the model's chat template
_PREFIX = "language "
_TAG = "<asr_text>"
_MAX_HEADER_LENGTH = 128
_HEADER = re.compile(rf"\s*(?:{_PREFIX}(?P<language>[^<]*))?{_TAG}")
_NO_SPEECH = "None"  # the language of audio that has no speech


class TranscriptParser(OutputParser):
    """Removes the header `language English<asr_text>`, which `prefill` may start or contain."""

    def __init__(self, vocabulary: Vocabulary, prefill: str) -> None:
        super().__init__(vocabulary)
        self.special_token_ids = {
            token for name, token in vocabulary.special_token_ids.items() if name != _TAG
        }
        self._prefill = prefill
        self._header: str | None = prefill  # None once the transcript has started

    def add_token(self, token: int) -> DeltaMessage:
        return (
            DeltaMessage()
            if token in self.special_token_ids
            else self._add_text(self._detokenizer.add_token(token))
        )

    def flush(self) -> DeltaMessage:
        return self._add_text(self._detokenizer.flush()).append_delta(self._abandon_header())

    def _add_text(self, text: str) -> DeltaMessage:
        if self._header is None:
            return DeltaMessage(text)
        self._header += text
        if match := _HEADER.match(self._header, 0, _MAX_HEADER_LENGTH):
            transcript = self._header[max(match.end(), len(self._prefill)) :]
            language = (match["language"] or "").strip()
            self._header = None
            return DeltaMessage(transcript, language="" if language == _NO_SPEECH else language)
        start = self._header.lstrip()
        may_be_header = any(prefix.startswith(start[: len(prefix)]) for prefix in (_PREFIX, _TAG))
        if may_be_header and len(self._header) < _MAX_HEADER_LENGTH:
            return DeltaMessage()
        return self._abandon_header()

    def _abandon_header(self) -> DeltaMessage:
        if self._header is None:
            return DeltaMessage()
        header = self._header
        self._header = None
        is_unterminated = header.lstrip().startswith(_PREFIX)
        defects = (f"the language is not followed by {_TAG}",) if is_unterminated else ()
        return DeltaMessage(header.removeprefix(self._prefill), defects=defects)
