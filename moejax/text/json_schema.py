"""Reads and traverses JSON schemas, which come from clients and may be malformed."""

import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any

from moejax.text.conversation import Schema

LITERAL_KEYWORDS = ("const", "enum")
# The values of these keywords are instances, and not schemas.
_INSTANCE_KEYWORDS = (*LITERAL_KEYWORDS, "default", "examples")
# The keys of these keywords' objects are names, which may be equal to keywords.
_NAMED_SCHEMA_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


def get_schema_keyword[Value](schema: Any, keyword: str, value_type: type[Value]) -> Value | None:
    """Returns the value of `keyword`, or None if it is absent or not a `value_type`."""
    value = schema.get(keyword) if isinstance(schema, Mapping) else None
    return value if isinstance(value, value_type) else None


def get_array_keyword(schema: Any, keyword: str) -> list[Any]:
    """Returns the array under `keyword`, or an empty list."""
    return get_schema_keyword(schema, keyword, list) or []


def get_properties(schema: Any) -> Mapping[str, Any]:
    """Returns the schema of each declared property, by name."""
    return get_schema_keyword(schema, "properties", dict) or {}


def get_enum_values(schema: Schema) -> list[Any] | None:
    """Returns the values that `const` or `enum` allows, or None if `schema` has neither."""
    return [schema["const"]] if "const" in schema else get_schema_keyword(schema, "enum", list)


def resolve_reference(schema: Schema, root: Schema) -> Any:
    """Returns the part of `root` that the `$ref` of `schema` points to, or None."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for segment in urllib.parse.unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        key = segment.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, Mapping) else None
    return target


def map_subschemas(schema: Any, transform: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Returns a copy of `schema` in which `transform` has replaced every schema object.

    Args:
        schema: Parsed JSON of limited depth. It is not modified.
        transform: Receives a new dictionary for each schema object, innermost first, and returns
            its replacement.
    """
    if isinstance(schema, list):
        return [map_subschemas(subschema, transform) for subschema in schema]
    if not isinstance(schema, Mapping):
        return schema
    mapped = {}
    for keyword, value in schema.items():
        if keyword in _INSTANCE_KEYWORDS:
            mapped[keyword] = value
        elif keyword in _NAMED_SCHEMA_KEYWORDS and isinstance(value, Mapping):
            mapped[keyword] = {name: map_subschemas(value[name], transform) for name in value}
        else:
            mapped[keyword] = map_subschemas(value, transform)
    return transform(mapped)
