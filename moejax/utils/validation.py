"""Validates settings against their type annotations, with one-line error messages.

Declare the accepted values of a dataclass in its annotations, and call `validate_fields` from
`__post_init__`. pydantic does the checking, in strict mode: nothing is coerced, except that an
`int` is a valid `float` and numpy scalars count as Python scalars.
"""

import dataclasses
import difflib
import functools
import math
import types
import typing
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Annotated, Any, Literal

lazy import numpy as np
lazy import pydantic

from moejax.errors import MoejaxError

_SCALAR_TYPES = (bool, int, float, str, types.NoneType)
_TYPE_DESCRIPTIONS = {"boolean": "a boolean", "string": "a string", "null": "None"}
_BOUND_OPERATORS = {"exclusiveMinimum": ">", "minimum": ">=", "maximum": "<="}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bounds:
    """The range of a number, for use as in `Annotated[int, Bounds(ge=2, le=64)]`.

    Unlike `pydantic.Field`, creating one does not import pydantic, which takes about 0.1 s.
    """

    ge: float | None = None
    gt: float | None = None
    le: float | None = None

    def __get_pydantic_core_schema__(self, source_type: type, handler: Any) -> dict[str, Any]:
        bounds = {name: bound for name, bound in vars(self).items() if bound is not None}
        return handler(source_type) | bounds


type PositiveInt = Annotated[int, Bounds(ge=1)]
type NonNegativeInt = Annotated[int, Bounds(ge=0)]
type PositiveFloat = Annotated[float, Bounds(gt=0)]
type NonNegativeFloat = Annotated[float, Bounds(ge=0)]
type FiniteFloat = float  # NaN and infinity are rejected for every float


def validate_fields(instance: Any, *, prefix: str = "") -> None:
    """Raises `MoejaxError` unless the fields of a dataclass match their annotations.

    Args:
        instance: The dataclass instance, or None to check nothing.
        prefix: Precedes the field name in the error message.
    """
    if instance is not None:
        for field in dataclasses.fields(instance):
            validate_value(prefix + field.name, getattr(instance, field.name), field.type)


def validate_value(name: str, value: Any, annotation: Any) -> None:
    """Raises `MoejaxError` unless `value` matches `annotation`.

    Scalar types, `Literal`, unions of those and homogeneous sequences are checked. Any other
    annotation accepts every value. A sequence may be a list or a tuple.
    """
    adapter = _build_type_adapter(annotation)
    if adapter is None:
        return
    try:
        adapter.validate_python(_normalize_value(value))
    except pydantic.ValidationError:
        schema = adapter.json_schema()
        accepted = _describe_schema(schema, schema.get("$defs", {}))
        raise _build_value_error(name, value, accepted) from None


def validate_mapping(
    description: str,
    mapping: Any,
    annotations: Mapping[str, Any],
    *,
    required: Collection[str] = (),
) -> None:
    """Raises `MoejaxError` unless `mapping` is a JSON object with the expected keys and values.

    Args:
        description: Names `mapping` in error messages.
        mapping: The value to check.
        annotations: The annotation of each accepted key.
        required: The keys that must be present and not None.
    """
    if not isinstance(mapping, Mapping):
        raise _build_value_error(description, mapping, "an object")
    for key, value in mapping.items():
        if key not in annotations:
            similar_keys = difflib.get_close_matches(str(key), annotations, n=1)
            hint = f"accepted: {', '.join(annotations)}"
            if similar_keys:
                hint = f"did you mean {similar_keys[0]!r}?"
            raise MoejaxError(f"{description} has the unknown key {key!r}; {hint}")
        validate_value(f"{key} in {description}", value, annotations[key])
    if missing_keys := [key for key in required if mapping.get(key) is None]:
        raise MoejaxError(f"{description} is missing the required keys: {', '.join(missing_keys)}")


def validate_integer(name: str, value: Any, *, minimum: int, maximum: float = math.inf) -> int:
    """Returns `value` as an `int`, or raises `MoejaxError` unless it is an integer in the range."""
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        bounds = f">= {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise _build_value_error(name, value, f"an integer {bounds}")
    return int(value)


def validate_positive(name: str, value: Any) -> float:
    """Returns `value` as a `float`, or raises `MoejaxError` unless it is finite and positive."""
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise _build_value_error(name, value, "a number > 0")
    return float(value)


def validate_names(description: str, names: Iterable[str], accepted_names: Sequence[str]) -> None:
    """Raises `MoejaxError` unless all `names` are accepted. `description` says what one is."""
    if unknown_names := set(names) - set(accepted_names):
        raise MoejaxError(
            f"unknown {description} {min(unknown_names)!r}; accepted: {', '.join(accepted_names)}"
        )


def _build_value_error(name: str, value: Any, accepted: str) -> MoejaxError:
    return MoejaxError(f"{name} must be {accepted}, got {value!r:.80}")


@functools.cache
def _build_type_adapter(annotation: Any) -> pydantic.TypeAdapter | None:
    """Returns the validator for `annotation`, or None if values of that type are not checked."""
    if annotation is Any or not _is_checkable_annotation(annotation):
        return None
    config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)
    return pydantic.TypeAdapter(annotation, config=config)


def _is_checkable_annotation(annotation: Any) -> bool:
    if isinstance(annotation, typing.TypeAliasType):
        return _is_checkable_annotation(annotation.__value__)
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Annotated:
        return _is_checkable_annotation(arguments[0])
    if origin is types.UnionType:
        return all(map(_is_checkable_annotation, arguments))
    if origin is Sequence or (origin is tuple and arguments[1:] == (...,)):
        return _is_checkable_annotation(arguments[0])
    return origin is Literal or annotation is Any or annotation in _SCALAR_TYPES


def _normalize_value(value: Any) -> Any:
    """Converts lists to tuples and numpy scalars to Python scalars, as strict mode requires."""
    if isinstance(value, list | tuple):
        return tuple(map(_normalize_value, value))
    return value.item() if isinstance(value, np.generic) else value


def _describe_schema(schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> str:
    """Describes the values that a JSON schema accepts, such as `an integer >= 1 or None`."""
    match schema:
        case {"$ref": reference}:
            return _describe_schema(definitions[reference.rpartition("/")[2]], definitions)
        case {"anyOf": alternatives}:
            return " or ".join(_describe_schema(option, definitions) for option in alternatives)
        case {"const": constant}:
            return repr(constant)
        case {"enum": constants}:
            return " or ".join(map(repr, constants))
        case {"type": "array", "items": item_schema} if item_schema:
            return f"a list in which each item is {_describe_schema(item_schema, definitions)}"
        case {"type": "array"}:
            return "a list"
        case {"type": "integer", "minimum": minimum, "maximum": maximum}:
            return f"an integer from {minimum} to {maximum}"
        case {"type": "integer"}:
            return f"an integer {_describe_bounds(schema)}".rstrip()
        case {"type": "number"}:
            bounds = _describe_bounds(schema)
            return f"a number {bounds}" if bounds else "a finite number"
    return _TYPE_DESCRIPTIONS[schema["type"]]


def _describe_bounds(schema: Mapping[str, Any]) -> str:
    return " and ".join(
        f"{operator} {schema[key]}" for key, operator in _BOUND_OPERATORS.items() if key in schema
    )
