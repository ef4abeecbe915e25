"""Narrows a JSON schema's numeric bounds to values that llguidance enforces exactly.

llguidance reads every number as a float64, and builds ranges from signed 64-bit integers. A bound
is only ever moved inward, so a value that fits the narrowed schema also fits the original.
"""

import math
from typing import Any

from moejax.errors import InvalidSchemaError
from moejax.text.conversation import Schema
from moejax.text.json_schema import LITERAL_KEYWORDS, map_subschemas

_MAX_EXACT_INTEGER = 2**53
_MAX_INT64 = 2**63 - 1
_MAX_MAGNITUDE = int(math.nextafter(2.0**63, 0))
_MIN_19_DIGIT_INTEGER = 10**18
_MAX_STRING_LENGTH = 2**31 - 1
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")


def narrow_bounds(schema: Schema) -> Schema:
    """Returns a copy of `schema`, which is parsed JSON of limited depth, with narrowed bounds."""
    return map_subschemas(schema, _narrow_keywords)


def _narrow_keywords(schema: dict[str, Any]) -> dict[str, Any]:
    is_integer = schema.get("type") in ("integer", ["integer", "null"], ["null", "integer"])
    narrowed = dict(schema)
    for keyword, value in schema.items():
        if keyword in LITERAL_KEYWORDS:
            _validate_literal(keyword, value)
        elif keyword in (*_LOWER_BOUNDS, *_UPPER_BOUNDS) and isinstance(value, int | float):
            narrowed[keyword] = _narrow_bound(keyword, value, is_integer=is_integer)
        elif keyword == "maxLength" and isinstance(value, int):
            narrowed[keyword] = min(value, _MAX_STRING_LENGTH)
    return _close_integer_range(narrowed)


def _close_integer_range(schema: dict[str, Any]) -> dict[str, Any]:
    """Closes a range that starts at 19 digits, since llguidance overflows on an open one."""
    for keyword in (*_LOWER_BOUNDS, *_UPPER_BOUNDS):
        bound = schema.get(keyword)
        if isinstance(bound, int) and abs(bound) >= _MIN_19_DIGIT_INTEGER:
            if keyword in _LOWER_BOUNDS and bound > 0:
                return {"maximum": _MAX_MAGNITUDE} | schema
            if keyword in _UPPER_BOUNDS and bound < 0:
                return {"minimum": -_MAX_MAGNITUDE} | schema
    return schema


def _narrow_bound(keyword: str, bound: float, *, is_integer: bool) -> float:
    """Returns a large bound as an int, since llguidance may misround a float's decimal digits."""
    if abs(bound) < _MAX_EXACT_INTEGER:
        return bound
    if keyword == "maximum" and is_integer and bound >= _MAX_INT64:
        return _MAX_INT64  # rounds up to 2**63, which the conversion to int64 saturates back
    sign = 1 if keyword in _UPPER_BOUNDS else -1
    if sign * bound < -_MAX_MAGNITUDE:
        raise InvalidSchemaError(
            f"{keyword}={bound} cannot be enforced: a bounded number must have a magnitude "
            f"below 2**63"
        )
    if sign * bound > _MAX_MAGNITUDE:
        return sign * _MAX_MAGNITUDE
    if is_integer and keyword in ("minimum", "maximum") and float(bound) == bound:
        return int(bound)
    return int(math.nextafter(float(bound), -sign * math.inf))


def _validate_literal(keyword: str, value: Any) -> None:
    """Rejects an integer that would be generated as the nearest float64, which differs from it."""
    if isinstance(value, dict | list):
        for element in value.values() if isinstance(value, dict) else value:
            _validate_literal(keyword, element)
        return
    if not isinstance(value, int) or value == _MAX_INT64:
        return
    if abs(value) > _MAX_MAGNITUDE or float(value) != value:
        raise InvalidSchemaError(
            f"{keyword} has the integer {value}, which cannot be enforced: it must have a "
            "magnitude of at most 2**53, or be a string"
        )
