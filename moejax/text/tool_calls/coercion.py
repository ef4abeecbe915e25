"""Converts a tool call's values to the types of the tool's JSON schema, and lists what differs."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from moejax.text.conversation import Schema
from moejax.text.json_schema import (
    get_array_keyword,
    get_enum_values,
    get_properties,
    resolve_reference,
)
from moejax.text.tool_calls.literals import LiteralError, decode_whole_literal

_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}


class UntypedText(str):
    """A value in a syntax without quotes, where only the schema distinguishes "1" from 1."""


class Violation(NamedTuple):
    path: tuple[str | int, ...]  # keys and indices from the root value
    problem: str


class Coerced(NamedTuple):
    value: Any  # the same object as the input if nothing was converted
    violations: tuple[Violation, ...] = ()


def coerce_value_to_schema(value: Any, schema: Schema) -> Coerced:
    """Converts the parts of `value` for which `schema` leaves one valid interpretation.

    It checks `type`, `nullable`, `enum`, `const`, `properties`, `required`, `additionalProperties`,
    `items`, `$ref`, `allOf`, `anyOf` and `oneOf`. Other keywords do not affect a value's type.
    """
    try:
        return _Coercer(schema).coerce_value(value, schema)
    except RecursionError:
        return _reject_value(value, "cannot be checked, because the schema is nested too deeply")


class _Coercer:
    def __init__(self, root: Schema) -> None:
        self._root = root
        # References can make the number of paths through a schema exponential, or infinite.
        # Each entry holds its input value, so that the value's id is not reused.
        self._cache: dict[tuple[int, int], tuple[Any, Coerced]] = {}

    def coerce_value(self, value: Any, schema: Any) -> Coerced:
        if schema is False:
            return _reject_value(value, "is not allowed")
        if not isinstance(schema, Mapping):
            return Coerced(value)
        key = id(value), id(schema)
        if key not in self._cache:
            self._cache[key] = value, Coerced(value)
            coerce = (
                self._coerce_untyped_value
                if isinstance(value, UntypedText)
                else self._coerce_typed_value
            )
            self._cache[key] = value, coerce(value, schema)
        return self._cache[key][1]

    def _coerce_untyped_value(self, text: UntypedText, schema: Schema) -> Coerced:
        """Prefers the literal that `text` contains if the schema accepts it, as vLLM does."""
        with contextlib.suppress(LiteralError):
            literal = decode_whole_literal(text)
            result = self.coerce_value(literal, schema)
            if not result.violations and not isinstance(result.value, str):
                return result
        return self.coerce_value(str(text), schema)

    def _coerce_typed_value(self, value: Any, schema: Schema) -> Coerced:
        if value is None and schema.get("nullable") is True:
            return Coerced(value)
        steps = (
            self._apply_type,
            self._apply_enum,
            self._apply_properties,
            self._apply_items,
            self._apply_intersection,
            self._apply_union,
        )
        violations: dict[Violation, None] = {}
        for step in steps:
            value, step_violations = step(value, schema)
            violations |= dict.fromkeys(step_violations)
        return Coerced(value, tuple(violations))

    def _apply_type(self, value: Any, schema: Schema) -> Coerced:
        declared = schema.get("type")
        names = [str(name) for name in (declared if isinstance(declared, list) else [declared])]
        if not names or not set(names) <= _PYTHON_TYPES.keys():
            return Coerced(value)

        def has_type(candidate: Any) -> bool:
            if "integer" in names and isinstance(candidate, float) and candidate.is_integer():
                return True
            return any(type(candidate) in _PYTHON_TYPES[name] for name in names)

        return _convert_value(value, has_type, f"is not of type {' or '.join(names)}")

    def _apply_enum(self, value: Any, schema: Schema) -> Coerced:
        options = get_enum_values(schema)
        if options is None:
            return Coerced(value)

        def matches_enum_value(candidate: Any) -> bool:
            is_boolean = isinstance(candidate, bool)  # in Python, True == 1
            return any(
                candidate == option and is_boolean == isinstance(option, bool) for option in options
            )

        return _convert_value(value, matches_enum_value, f"is not one of {options!r:.200}")

    def _apply_properties(self, value: Any, schema: Schema) -> Coerced:
        if not isinstance(value, dict):
            return Coerced(value)
        properties = get_properties(schema)
        default = None if "patternProperties" in schema else schema.get("additionalProperties")
        results = {
            key: self.coerce_value(member, properties.get(key, default))
            for key, member in value.items()
        }
        missing = tuple(
            Violation((key,), "is required and missing")
            for key in get_array_keyword(schema, "required")
            if isinstance(key, str) and key not in value
        )
        if any(results[key].value is not member for key, member in value.items()):
            value = {key: result.value for key, result in results.items()}
        return Coerced(value, _prefix_violations(results) + missing)

    def _apply_items(self, value: Any, schema: Schema) -> Coerced:
        if not isinstance(value, list) or "prefixItems" in schema:
            return Coerced(value)
        results = {
            index: self.coerce_value(item, schema.get("items")) for index, item in enumerate(value)
        }
        if any(results[index].value is not item for index, item in enumerate(value)):
            value = [result.value for result in results.values()]
        return Coerced(value, _prefix_violations(results))

    def _apply_intersection(self, value: Any, schema: Schema) -> Coerced:
        violations: tuple[Violation, ...] = ()
        for subschema in [
            resolve_reference(schema, self._root),
            *get_array_keyword(schema, "allOf"),
        ]:
            value, subschema_violations = self.coerce_value(value, subschema)
            violations += subschema_violations
        return Coerced(value, violations)

    def _apply_union(self, value: Any, schema: Schema) -> Coerced:
        branches = get_array_keyword(schema, "anyOf") or get_array_keyword(schema, "oneOf")
        results = [self.coerce_value(value, branch) for branch in branches]
        valid_values = [result.value for result in results if not result.violations]
        if not branches or any(candidate is value for candidate in valid_values):
            return Coerced(value)
        if valid_values and all(candidate == valid_values[0] for candidate in valid_values):
            return Coerced(valid_values[0])
        return _reject_value(value, "matches none of the schema's alternatives")


def _convert_value(value: Any, is_valid: Callable[[Any], bool], problem: str) -> Coerced:
    """Tries `value`, then the literal inside a string, or the digits of an integer."""
    candidates = [value]
    if isinstance(value, str):
        with contextlib.suppress(LiteralError):
            candidates.append(decode_whole_literal(value))
    elif type(value) is int:
        candidates.append(str(value))
    for candidate in candidates:
        if is_valid(candidate):
            return Coerced(candidate)
    return _reject_value(value, problem)


def _reject_value(value: Any, problem: str) -> Coerced:
    return Coerced(value, (Violation((), problem),))


def _prefix_violations[Key: str | int](results: Mapping[Key, Coerced]) -> tuple[Violation, ...]:
    return tuple(
        Violation((key, *violation.path), violation.problem)
        for key, result in results.items()
        for violation in result.violations
    )
