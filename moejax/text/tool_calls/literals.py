"""Decodes the JSON and Python literals that models generate in tool calls."""

import json
import math
import re
from typing import Any, NamedTuple

_MAX_DEPTH = 64
_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')
      | (?P<number>-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?)
      | (?P<word>[^\W\d]\w*+)
      | (?P<punctuation>[][{}:,])
    )""",
    re.VERBOSE | re.DOTALL,
)
_CONSTANTS = {"true": True, "false": False, "null": None}
_CONSTANTS |= {"True": True, "False": False, "None": None}
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"', re.DOTALL)
_JSON_ESCAPES = {"\\'": "'", '"': '\\"'}


class LiteralError(ValueError):
    """The text is not a literal. `index` is the position up to which it was scanned."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message)
        self.index = index


class Literal(NamedTuple):
    value: Any
    end: int  # the index after its last character


def decode_literal(text: str, start: int = 0, *, optional_closers: int = 0) -> Literal:
    """Decodes the literal at index `start` of `text`, in time linear in the literal's length.

    Beyond JSON, it accepts single quotes, `True`, `False` and `None`, unquoted keys, trailing
    commas, and control characters in strings. The outermost `optional_closers` containers may
    lack their closing bracket, if their last item is itself a closed container.
    """
    decoder = _Decoder(text, start, optional_closers)
    value = decoder.read_value(depth=0)
    return Literal(value, decoder.index)


def decode_whole_literal(text: str) -> Any:
    """Decodes `text`, which must contain one literal and otherwise only whitespace."""
    value, end = decode_literal(text)
    if text[end:].strip():
        raise LiteralError("text follows the value", end)
    return value


class _Decoder:
    """A recursive descent parser. The `json` module accepts none of the extensions."""

    def __init__(self, text: str, start: int, optional_closers: int) -> None:
        self._text = text
        self._optional_closers = optional_closers
        self.index = start

    def read_value(self, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise LiteralError(f"it is nested more than {_MAX_DEPTH} deep", self.index)
        if self._accept_punctuation("{"):
            return self._read_object(depth)
        if self._accept_punctuation("["):
            return self._read_array(depth)
        token = self._read_token("a value")
        if token["string"]:
            return self._decode_string(token["string"])
        if token["number"]:
            return self._decode_number(token["number"])
        if token["word"] in _CONSTANTS:
            return _CONSTANTS[token["word"]]
        raise LiteralError("expected a value", token.start())

    def _read_object(self, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        while not self._accept_punctuation("}"):
            token = self._read_token("a key")
            key = self._decode_string(token["string"]) if token["string"] else token["word"]
            if key is None or not self._accept_punctuation(":"):
                raise LiteralError("expected a key and a colon", self.index)
            value = self.read_value(depth + 1)
            if members.setdefault(key, value) != value:
                raise LiteralError(f"the key {key!r:.80} has two values", self.index)
            if not self._accept_punctuation(","):
                self._close_container("}", depth, value)
                break
        return members

    def _read_array(self, depth: int) -> list[Any]:
        items = []
        while not self._accept_punctuation("]"):
            items.append(self.read_value(depth + 1))
            if not self._accept_punctuation(","):
                self._close_container("]", depth, items[-1])
                break
        return items

    def _close_container(self, closer: str, depth: int, last_value: Any) -> None:
        # After a scalar, a missing bracket may mean that the scalar or its siblings are truncated.
        is_optional = depth < self._optional_closers and isinstance(last_value, dict | list)
        if not self._accept_punctuation(closer) and not is_optional:
            raise LiteralError(f"expected a comma or {closer}", self.index)

    def _accept_punctuation(self, punctuation: str) -> bool:
        token = _TOKEN.match(self._text, self.index)
        if token is None or token["punctuation"] != punctuation:
            return False
        self.index = token.end()
        return True

    def _read_token(self, expected: str) -> re.Match[str]:
        token = _TOKEN.match(self._text, self.index)
        if token is None:
            raise LiteralError(f"expected {expected}", self.index)
        self.index = token.end()
        return token

    def _decode_string(self, quoted: str) -> str:
        body = _ESCAPE_OR_QUOTE.sub(
            lambda match: _JSON_ESCAPES.get(match[0], match[0]), quoted[1:-1]
        )
        try:
            value = json.loads(f'"{body}"', strict=False)
            value.encode()  # raises for an unpaired surrogate
        except ValueError as error:
            raise LiteralError("a string has an invalid escape", self.index) from error
        return value

    def _decode_number(self, digits: str) -> int | float:
        try:
            number = json.loads(digits)
        except ValueError as error:
            raise LiteralError("an integer has too many digits", self.index) from error
        if isinstance(number, float) and not math.isfinite(number):
            raise LiteralError("a number is out of range", self.index)
        return number
